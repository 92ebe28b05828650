"""`data.KEY=VALUE` overrides, for the tools that read a data file."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from cogexp.core.config.data import DataConfig
from cogexp.core.errors import ConfigError, first_line, suggest


def data_config(path: str, overrides: Sequence[str]) -> DataConfig:
    if not overrides:
        return DataConfig(path=path)
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    from cogexp.launch.overrides import quoted

    keys = [f"data.{item.name}" for item in fields(DataConfig)]
    cfg = OmegaConf.structured(DataConfig)
    for text in overrides:
        if "=" not in text:
            raise ConfigError(f"{text} is not data.KEY=VALUE. For several files, quote a glob.")
        try:
            override = OverridesParser.create().parse_override(quoted(text))
            key = ".".join(override.key_or_group.split(".")[:2])
            if key not in keys:
                raise ConfigError(f"{key} is not known. {suggest(key, keys)}")
            name = override.key_or_group.removeprefix("data.")
            OmegaConf.update(cfg, name, override.value(), force_add=True)
        except (HydraException, OmegaConfBaseException) as error:
            raise ConfigError(f"{text}: {first_line(error)}.") from error
    values: Any = OmegaConf.to_container(cfg)
    return DataConfig(**values | {"path": path})
