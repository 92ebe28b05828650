"""The one training loop, and which examples each of its steps takes.

So a checkpoint holds all of it in two integers, and nothing that draws numbers between steps,
such as sampling, can change the training.
"""

import math
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from cogexp.core.errors import TrainingError
from cogexp.data.examples import Example
from cogexp.models.compute.heap import HeapWatch
from cogexp.training import processes
from cogexp.training.checkpoints import Checkpoints
from cogexp.training.learner import Learner, NotFinite
from cogexp.training.losses import SFT

Metrics = dict[str, float]
# Makes what a step learns from out of its batch, with the weights as they are then.
Source = Callable[["Loop", list[Example]], tuple[list[Example], Metrics]]


class Batches(Protocol):
    steps_per_epoch: int

    def from_step(self, done: int) -> Iterator[list[Example]]:
        """Every step's examples after the first `done` steps, epoch after epoch."""
        ...


class ShuffledBatches:
    def __init__(self, examples: Sequence[Example], size: int, seed: int | None) -> None:
        """Without a `seed`, the examples keep their order. An epoch's last step may be short."""
        self.examples = examples
        self.size = size
        self.seed = seed
        self.steps_per_epoch = math.ceil(len(examples) / size)

    def from_step(self, done: int) -> Iterator[list[Example]]:
        epoch, step = divmod(done, self.steps_per_epoch)
        while True:
            order = np.arange(len(self.examples))
            if self.seed is not None:
                np.random.RandomState([self.seed, epoch]).shuffle(order)
            for start in range(step * self.size, len(order), self.size):
                yield [self.examples[int(index)] for index in order[start : start + self.size]]
            epoch, step = epoch + 1, 0


def reseed(seed: int, *place: int) -> None:
    value = int(np.random.SeedSequence([seed, *place]).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The event is set by the first signal. A second Ctrl-C stops at once."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def handle(number: int, frame: Any) -> None:
        # torchrun passes on a signal that its workers have already had from the terminal.
        if asked.is_set() and number == signal.SIGINT and processes.count() == 1:
            raise KeyboardInterrupt
        if not asked.is_set():  # print is not safe in a signal handler
            os.write(2, b"\nSaving a checkpoint after this step. Ctrl-C again stops at once.\n")
        asked.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@dataclass
class Progress:
    """How far training has come. With the seed, `step` is also the place in the data."""

    seed: int
    step: int = 0
    examples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    stopped: bool = False  # by a callback, before the last step
    kept_step: int | None = None  # where the model has gone back to an earlier step's weights
    history: list[Metrics] = field(default_factory=list)  # a line for each step, from step 0

    def series(self, name: str) -> list[float]:
        return [line[name] for line in self.history if name in line]


class Callback:
    """Watches the loop. All that it must remember is in `Progress.history`, and so is resumed."""

    def on_train_begin(self, loop: "Loop") -> None:
        """Once in each process's life, after any checkpoint is loaded."""

    def on_step_end(self, loop: "Loop", metrics: Metrics) -> None:
        """May add to `metrics`, ask for a checkpoint, or stop the training."""

    def on_checkpoint(self, loop: "Loop") -> None:
        pass

    def on_train_end(self, loop: "Loop") -> None:
        """Only when training finished, or a callback stopped it."""


@dataclass
class Loop:
    learner: Learner
    batches: Batches
    steps: int
    checkpoints: Checkpoints
    callbacks: Sequence[Callback]
    progress: Progress
    heap_steps: int = 1  # between looks at the heap. After each trim, a step faults it in again
    source: Source | None = None
    wants_checkpoint: bool = False
    _heap: HeapWatch = field(default_factory=HeapWatch)

    def run(self) -> None:
        progress, every = self.progress, self.learner.cfg.save_steps
        self.learner.model.train()
        self._tell("on_train_begin")
        batches = self.batches.from_step(progress.step)
        with deferred_interrupts() as interrupt:
            while not self.is_over:
                metrics = self._step(next(batches))
                progress.history.append(metrics)
                self.wants_checkpoint = every > 0 and progress.step % every == 0
                self._tell("on_step_end", metrics)

                interrupted = processes.largest(interrupt.is_set())
                progress.stopped = bool(processes.largest(progress.stopped))
                if processes.largest(self.wants_checkpoint) or interrupted:
                    self._save(metrics)
                if interrupted:
                    raise KeyboardInterrupt(f"Step {progress.step} is saved.")
        self._tell("on_train_end")

    @property
    def is_over(self) -> bool:
        return self.progress.stopped or self.progress.step >= self.steps

    def resume(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        self.progress = Progress(**state["progress"])

    def _step(self, batch: list[Example]) -> Metrics:
        progress = self.progress
        reseed(progress.seed, progress.step, processes.rank())
        started = time.perf_counter()
        examples, metrics = self.source(self, batch) if self.source else (batch, {})
        try:
            metrics |= self.learner.learn(examples)
        except NotFinite as error:
            raise TrainingError(self._diverged(error)) from error
        if progress.step % self.heap_steps == 0:
            self._heap.after_step()
        seconds = time.perf_counter() - started
        tokens = sum(len(row.ids) for example in examples for row in example.rows)
        progress.step += 1
        progress.examples += len(batch)
        progress.tokens += tokens
        progress.seconds += seconds
        if self.learner.loss is SFT:
            metrics["train/perplexity"] = perplexity(metrics["train/loss"])
        return {
            "step": progress.step,
            **metrics,
            "train/tokens_per_s": tokens / seconds,
            "train/epoch": progress.step / self.batches.steps_per_epoch,
        }

    def _save(self, metrics: Metrics) -> None:
        state = {**self.learner.state_dict(), "progress": asdict(self.progress)}
        losses = metrics["train/loss"], metrics.get("eval/loss")
        self.checkpoints.save(state, self.progress.step, *losses)
        self._tell("on_checkpoint")

    def _tell(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(self, *arguments)

    def _diverged(self, error: NotFinite) -> str:
        saved = self.checkpoints.listed()
        kept = f" The last good checkpoint is {saved[-1].path}." if saved else ""
        return (
            f"Training diverged at step {self.progress.step + 1}: {error}. "
            f"Lower optimizer.lr, or use precision=fp32.{kept}"
        )


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
