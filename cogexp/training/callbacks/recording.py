"""Showing and keeping the loop's figures: the bar, metrics.jsonl and the logger."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from cogexp import console
from cogexp.files import folder_bytes, write_text
from cogexp.loggers import Logger
from cogexp.results import METRICS_FILE, json_line
from cogexp.training.checkpoints import Checkpoints
from cogexp.training.loop import Callback, Loop, Metrics

_BAR = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


def record(history: Sequence[Metrics], folder: Path, logger: Logger) -> None:
    """Start the run's metrics over from `history`, so that each step stands there once."""
    write_text(folder / METRICS_FILE, "".join(map(json_line, history)))
    for metrics in history:
        _log(metrics, logger)


def _log(metrics: Metrics, logger: Logger) -> None:
    values = {name: value for name, value in metrics.items() if name != "step"}
    logger.metrics(values, int(metrics["step"]))


class Recorder(Callback):
    """Goes last, after the callbacks that add metrics."""

    def __init__(self, folder: Path, logger: Logger) -> None:
        self.folder = folder
        self.logger = logger

    def on_train_begin(self, loop: Loop) -> None:
        record(loop.progress.history, self.folder, self.logger)

    def on_step_end(self, loop: Loop, metrics: Metrics) -> None:
        with (self.folder / METRICS_FILE).open("a", encoding="utf-8") as file:
            file.write(json_line(metrics))
        _log(metrics, self.logger)


class ProgressBar(Callback):
    def __init__(self) -> None:
        self.bar: tqdm | None = None

    def on_train_begin(self, loop: Loop) -> None:
        self.bar = console.progress(
            "Training", loop.steps, "step", initial=loop.progress.step, bar_format=_BAR
        )

    def on_step_end(self, loop: Loop, metrics: Metrics) -> None:
        assert self.bar is not None
        self.bar.set_postfix_str(
            f"loss {metrics['train/loss']:.3f}, "
            f"lr {metrics['train/lr']:.1e}, {metrics['train/tokens_per_s']:.0f} tokens/s",
            refresh=False,
        )
        self.bar.update()

    def on_train_end(self, loop: Loop) -> None:
        self.close()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class EpochLoss(Callback):
    """The mean of an epoch's step losses, on its last step."""

    def on_step_end(self, loop: Loop, metrics: Metrics) -> None:
        length = loop.batches.steps_per_epoch
        into = loop.progress.step % length
        if into == 0 or loop.is_over:
            lines = loop.progress.history[-(into or length) :]
            metrics["train/epoch_loss"] = fmean(line["train/loss"] for line in lines)


def log_checkpoints(checkpoints: Checkpoints, logger: Logger) -> None:
    best = checkpoints.best()
    rows = [
        [
            item.path.name,
            item.step,
            item.loss,
            item.eval_loss,
            folder_bytes(item.path),
            item == best,
        ]
        for item in checkpoints.listed()
    ]
    if rows:
        logger.table("checkpoints", ["name", "step", "loss", "eval_loss", "bytes", "best"], rows)


class CheckpointTable(Callback):
    def __init__(self, logger: Logger) -> None:
        self.logger = logger

    def on_checkpoint(self, loop: Loop) -> None:
        log_checkpoints(loop.checkpoints, self.logger)
