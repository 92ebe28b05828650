"""Held-out loss during training, and stopping when it no longer falls."""

import math
from collections.abc import Sequence

from cogexp import console
from cogexp.config.callbacks import EarlyStoppingConfig
from cogexp.data.examples import Example
from cogexp.errors import TrainingError
from cogexp.training import processes
from cogexp.training.checkpoints import read_state
from cogexp.training.loop import Callback, Loop, Metrics, perplexity
from cogexp.training.losses.sft import SFT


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
