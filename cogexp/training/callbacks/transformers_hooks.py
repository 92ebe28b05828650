"""Running a callback that was written for transformers' `Trainer`."""

import math
from dataclasses import MISSING, fields
from types import SimpleNamespace
from typing import Any

from transformers import IntervalStrategy, TrainerControl, TrainerState, TrainingArguments

from cogexp.training import processes
from cogexp.training.loop import Callback, Loop, Metrics

_NAMES = {
    "train/loss": "loss",
    "train/lr": "learning_rate",
    "train/grad_norm": "grad_norm",
    "train/epoch": "epoch",
    "eval/loss": "eval_loss",
}


class TransformersCallback(Callback):
    """Calls whichever of transformers' hooks the object has, be it a subclass or not.

    `settings` go into their `args`, over what the loop knows and transformers' defaults.
    `control.should_training_stop` and `should_save` are obeyed.
    """

    def __init__(self, inner: Any, settings: dict[str, Any], tokenizer: Any) -> None:
        self.inner = inner
        self.settings = settings
        self.args = SimpleNamespace()
        self.tokenizer = tokenizer
        self.state = TrainerState(logging_steps=settings["logging_steps"])
        self.control = TrainerControl()

    def on_train_begin(self, loop: Loop) -> None:
        state = self.state
        state.max_steps = loop.steps
        state.num_train_epochs = math.ceil(loop.steps / loop.batches.steps_per_epoch)
        state.is_local_process_zero = state.is_world_process_zero = processes.rank() == 0
        state.log_history = [_renamed(line) for line in loop.progress.history]
        self.args = SimpleNamespace(**_arguments(loop) | self.settings)
        self._call("on_train_begin", loop)
        self._begin_step(loop)

    def on_step_end(self, loop: Loop, metrics: Metrics) -> None:
        self._call("on_step_end", loop)
        if loop.progress.step % self.state.logging_steps == 0 or loop.is_over:
            self.state.log_history.append(_renamed(metrics))
            self._call("on_log", loop, logs=_renamed(metrics))
        if "eval/loss" in metrics:
            self._call("on_evaluate", loop, metrics=_renamed(metrics))
            best = self.state.best_metric
            self.state.best_metric = min(metrics["eval/loss"], math.inf if best is None else best)
        if loop.progress.step % loop.batches.steps_per_epoch == 0 or loop.is_over:
            self._call("on_epoch_end", loop)
        self._begin_step(loop)

    def on_checkpoint(self, loop: Loop) -> None:
        self._call("on_save", loop)

    def on_train_end(self, loop: Loop) -> None:
        self._call("on_train_end", loop)

    def _begin_step(self, loop: Loop) -> None:
        if not loop.is_over:
            if loop.progress.step % loop.batches.steps_per_epoch == 0:
                self._call("on_epoch_begin", loop)
            self._call("on_step_begin", loop)

    def _call(self, event: str, loop: Loop, **extra: Any) -> None:
        hook = getattr(self.inner, event, None)
        if hook is None:
            return
        self.state.global_step = loop.progress.step
        self.state.epoch = loop.progress.step / loop.batches.steps_per_epoch
        returned = hook(
            self.args,
            self.state,
            self.control,
            model=loop.learner.model,
            processing_class=self.tokenizer,
            optimizer=loop.learner.optimizer,
            lr_scheduler=loop.learner.schedule,
            **extra,
        )
        self.control = self.control if returned is None else returned
        loop.progress.stopped |= self.control.should_training_stop
        loop.wants_checkpoint |= self.control.should_save
        self.control.should_save = False


def _arguments(loop: Loop) -> dict[str, Any]:
    """The fields of `TrainingArguments`. A real one would set up accelerate's global state."""
    cfg, hardware = loop.learner.cfg, loop.learner.hardware
    usual = {item.name: item.default for item in fields(TrainingArguments)}
    return {name: value for name, value in usual.items() if value is not MISSING} | {
        "max_steps": loop.steps,
        "num_train_epochs": loop.steps / loop.batches.steps_per_epoch,
        "max_grad_norm": cfg.max_grad_norm,
        "save_steps": cfg.save_steps,
        "seed": loop.progress.seed,
        "device": hardware.device,
        "bf16": hardware.precision == "bf16",
        "fp16": hardware.precision == "fp16",
        "eval_strategy": IntervalStrategy.STEPS,
        "metric_for_best_model": "eval_loss",
        "greater_is_better": False,
    }


def _renamed(metrics: Metrics) -> Metrics:
    return {_NAMES.get(name, name): value for name, value in metrics.items()}
