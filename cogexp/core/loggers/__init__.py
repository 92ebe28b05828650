"""Experiment tracking: wandb, MLflow or nothing, started and finished as the config says."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.loggers.logger import Backend, Logger, RunInfo, flatten, warn_of_outage
from cogexp.core.loggers.privacy import shareable, spells_out
from cogexp.core.loggers.to_mlflow import MlflowBackend, import_mlflow
from cogexp.core.loggers.to_wandb import WandbBackend

__all__ = ["Logger", "check_logger", "current_logger", "open_logger"]

_BACKENDS: dict[str, Callable[[LoggerConfig, RunInfo], Backend]] = {
    "wandb": WandbBackend,
    "mlflow": MlflowBackend,
}
_current = ContextVar[Logger | None]("logger", default=None)


def current_logger() -> Logger:
    """The open one, for a training that happens deep inside another stage."""
    return _current.get() or Logger()


def check_logger(cfg: LoggerConfig) -> None:
    """Refuse a logger that is not installed. Unlike an outage, that will not pass."""
    if cfg.name == "mlflow":
        import_mlflow()


@contextmanager
def open_logger(
    cfg: LoggerConfig,
    folder: Path,
    config: Mapping[str, Any],
    name: str | None = None,
    group: str | None = None,
    job_type: str = "train",
    announce: bool = True,
) -> Iterator[Logger]:
    """A logger that is finished however the block ends, so that no later job writes into it.

    With `announce`, it ends by saying where to see the run, and any others under `folder`.
    """
    check_logger(cfg)
    folder, config = folder.absolute(), _as_written(config, folder)
    shown = shareable(config, cfg.upload_examples)

    def allowed(text: str | None) -> str | None:
        return None if text and spells_out(text, config, shown) else text

    name = allowed(name) or (f"job {folder.name}" if folder.name.isdecimal() else None)
    group = cfg.group or allowed(group)
    run = RunInfo(folder, allowed(str(folder)), shown, name, group, job_type)
    logger = _start(cfg, run, announce)
    before = _current.set(logger)
    try:
        yield logger
    except BaseException:
        logger.mark_failed()
        raise
    finally:
        _current.reset(before)
        logger.finish()


def _as_written(config: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """With the interpolations back that may have read the environment, from Hydra's own copy."""
    flat, saved = flatten(config), folder / ".hydra" / "config.yaml"
    written: Any = OmegaConf.to_container(OmegaConf.load(saved)) if saved.is_file() else {}
    for key, text in flatten(written).items():
        # A plain reference to another key's number, such as ${data.max_length}, stays resolved.
        is_harmless = ":" not in str(text) and isinstance(flat.get(key), int | float)
        if "${" in str(text) and not is_harmless:
            flat = {x: text if f"{x}.".startswith(f"{key}.") else flat[x] for x in flat}
    return flat


def _start(cfg: LoggerConfig, run: RunInfo, concludes: bool) -> Logger:
    if cfg.name == "none":
        return Logger()
    wanted = {
        "checkpoint": cfg.upload_checkpoints,
        "gguf": cfg.upload_gguf,
        "examples": cfg.upload_examples,
    }
    try:
        backend = _BACKENDS[cfg.name](cfg, run)
    except Exception as error:
        warn_of_outage(cfg.name, error)
        return Logger()
    return Logger(backend, cfg.name, [kind for kind, asked in wanted.items() if asked], concludes)
