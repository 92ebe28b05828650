"""Experiment tracking: wandb, MLflow or nothing, started and finished as the config says."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.loggers.logger import Backend, Logger, RunInfo, warn_of_outage
from cogexp.core.loggers.to_mlflow import MlflowBackend, import_mlflow
from cogexp.core.loggers.to_wandb import WandbBackend

__all__ = ["Logger", "check_logger", "open_logger"]

_BACKENDS: dict[str, Callable[[LoggerConfig, RunInfo], Backend]] = {
    "wandb": WandbBackend,
    "mlflow": MlflowBackend,
}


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
    logger = _start(cfg, RunInfo(folder.absolute(), config, name, cfg.group or group, job_type))
    try:
        yield logger
    except BaseException:
        logger.mark_failed()
        raise
    finally:
        logger.finish(announce)


def _start(cfg: LoggerConfig, run: RunInfo) -> Logger:
    if cfg.name == "none":
        return Logger()
    wanted = {"checkpoint": cfg.upload_checkpoints, "gguf": cfg.upload_gguf}
    try:
        backend = _BACKENDS[cfg.name](cfg, run)
    except Exception as error:
        warn_of_outage(cfg.name, error)
        return Logger()
    return Logger(backend, cfg.name, [kind for kind, asked in wanted.items() if asked])
