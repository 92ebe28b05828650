"""The loop's figures: held-out loss and early stopping, the bar, and metrics.jsonl."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from cogexp.core import console
from cogexp.core.config.training import EarlyStoppingConfig
from cogexp.core.errors import TrainingError
from cogexp.core.files import folder_bytes, write_text
from cogexp.core.loggers import Logger, current_logger
from cogexp.core.results import METRICS_FILE, json_line
from cogexp.data.examples import Example
from cogexp.training import processes
from cogexp.training.checkpoints import Checkpoints, read_state
from cogexp.training.loop import Callback, Loop, Metrics, perplexity
from cogexp.training.losses import SFT

_BAR = "{desc} {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}"


class HeldOutLoss(Callback):
    """Before the first step, every `every` steps, and after the last."""

    def __init__(self, examples: Sequence[Example], every: int) -> None:
        self.examples = examples
        self.every = every

    def on_train_begin(self, loop: Loop) -> None:
        if not loop.progress.history:
            loop.progress.history.append({"step": 0, **self._measure(loop)})

    def on_step_end(self, loop: Loop, metrics: Metrics) -> None:
        if loop.is_over or (self.every and loop.progress.step % self.every == 0):
            metrics.update(self._measure(loop))

    def _measure(self, loop: Loop) -> Metrics:
        loss = loop.learner.mean_loss(self.examples)
        if not math.isfinite(loss):
            raise TrainingError(
                f"The held-out loss is not finite at step {loop.progress.step}. "
                "Lower optimizer.lr, or use precision=fp32."
            )
        if (loop.learner.loss.held_out or loop.learner.loss) is not SFT:
            return {"eval/loss": loss}
        return {"eval/loss": loss, "eval/perplexity": perplexity(loss)}


class EarlyStopping(Callback):
    """Stops after `patience` held-out losses without gain, and ends on the best weights."""

    def __init__(self, cfg: EarlyStoppingConfig) -> None:
        self.cfg = cfg

    def on_step_end(self, loop: Loop, metrics: Metrics) -> None:
        if "eval/loss" not in metrics:
            return
        losses = [line["eval/loss"] for line in _measured(loop)]
        loop.wants_checkpoint |= metrics["eval/loss"] <= min(losses)
        best, waited = math.inf, 0
        for loss in losses:
            best, waited = (loss, 0) if loss < best - self.cfg.min_delta else (best, waited + 1)
        loop.progress.stopped |= waited >= self.cfg.patience

    def on_train_end(self, loop: Loop) -> None:
        best = processes.from_first(loop.checkpoints.best())
        if best is not None and best.step != loop.progress.step:
            loop.learner.load_weights(read_state(best.path))
            loop.progress.kept_step = best.step
            console.say(
                f"Training ended at step {loop.progress.step}. Keeping step {best.step}, "
                f"whose held-out loss of {best.eval_loss:.4f} was the lowest."
            )


def _measured(loop: Loop) -> list[Metrics]:
    return [line for line in loop.progress.history if line["step"] and "eval/loss" in line]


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


class DistillationCurve(Callback):
    """The loss of a training that follows the run's own, under a key of its own."""

    def __init__(self, name: str) -> None:
        self.logger = current_logger()
        self.key = self.logger.new_curve(f"distill/{name}")

    def log(self, history: Sequence[Metrics]) -> None:
        for metrics in history:
            self.logger.metrics({self.key: metrics["train/loss"]}, int(metrics["step"]))

    def on_train_begin(self, loop: Loop) -> None:
        self.log(loop.progress.history)

    def on_step_end(self, loop: Loop, metrics: Metrics) -> None:
        self.log([metrics])


class ProgressBar(Callback):
    def __init__(self) -> None:
        self.bar: tqdm | None = None

    def on_train_begin(self, loop: Loop) -> None:
        self.bar = console.progress(
            "Training", loop.steps, "step", initial=loop.progress.step, bar_format=_BAR
        )

    def on_step_end(self, loop: Loop, metrics: Metrics) -> None:
        assert self.bar is not None
        watched = "reward" if "train/reward" in metrics else "loss"
        self.bar.set_postfix_str(
            f"{watched} {metrics[f'train/{watched}']:.3f}, "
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
