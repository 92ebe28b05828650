"""Training's overrides, for the tools that read a data file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from cogexp.core.config.data import DataConfig
from cogexp.core.errors import ConfigError, first_line, suggest


def data_config(
    path: str | None, overrides: Sequence[str], usual: dict[str, Any] | None = None
) -> DataConfig:
    """`data.KEY=VALUE` overrides, with or without a plus, over the `usual` values."""
    if path is not None and not (overrides or usual):  # Hydra takes a while to load
        return DataConfig(path=path)
    from omegaconf import OmegaConf

    keys, cfg = [f"data.{item.name}" for item in fields(DataConfig)], OmegaConf.create(usual or {})
    for text in overrides:
        with _naming(text):
            override = _parsed(text)
            key = ".".join(override.key_or_group.split(".")[:2])
            if key not in keys:
                raise ConfigError(f"{key} is not known. {suggest(key, keys)}")
            if override.is_sweep_override():
                raise ConfigError(f"{text} has several values. Give one.")
            OmegaConf.update(cfg, override.key_or_group.removeprefix("data."), override.value())
    with _naming("data"):
        values: Any = OmegaConf.to_container(cfg, resolve=True)
    return DataConfig(**values | ({} if path is None else {"path": path}))


def training_data(path: str | None, overrides: Sequence[str]) -> tuple[DataConfig, str]:
    """The data and the objective's name, as any overrides of a training command make them."""
    of_data = [text for text in overrides if text.lstrip("+").startswith("data.")]
    others = [text for text in overrides if text not in of_data]
    if not others:
        return data_config(path, of_data), "sft"
    from hydra import compose, initialize_config_dir
    from hydra.errors import HydraException
    from omegaconf import OmegaConf

    from cogexp.launch.overrides import explain
    from cogexp.launch.start import CONF, register_defaults

    register_defaults("preview")
    try:
        single = [x.input_line for x in map(_parsed, others) if not x.is_sweep_override()]
        with initialize_config_dir(str(CONF), version_base="1.3"):
            cfg = compose("config", single)
    except HydraException as error:
        raise explain(error, CONF) from error
    usual: Any = OmegaConf.to_container(cfg.data)
    return data_config(path, of_data, usual), cfg.objective.name


def _parsed(text: str) -> Any:
    from hydra.core.override_parser.overrides_parser import OverridesParser

    from cogexp.launch.overrides import quoted

    if "=" not in text and not text.startswith("~"):
        raise ConfigError(f"{text} is not KEY=VALUE. For several files, quote a glob.")
    return OverridesParser.create().parse_override(quoted(text))


@contextmanager
def _naming(text: str) -> Iterator[None]:
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise ConfigError(f"{text}: {first_line(error)}.") from error
