"""Experiment tracking: wandb, MLflow or nothing, behind one interface."""

from cogexp.loggers.logger import Logger
from cogexp.loggers.opening import check_logger, open_logger

__all__ = ["Logger", "check_logger", "open_logger"]
