"""How the teacher and the student go through the one training loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cogexp.core.config.training import OptimizerConfig, TrainerConfig
from cogexp.data.examples import Example
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.heap import keep_freed_memory
from cogexp.training import processes
from cogexp.training.checkpoints import Checkpoints
from cogexp.training.loop import Progress
from cogexp.training.losses import SFT
from cogexp.training.objective import Objective
from cogexp.training.setup import Plan, run

_CHECKPOINTS, _FEWEST_BETWEEN, _HEAP_STEPS = 3, 200, 40


@dataclass(frozen=True)
class Step(Example):
    """All of a step's rows as one example. At these sizes, handling each alone takes too long."""

    batch: Any = None

    @classmethod
    def of(cls, tokens: int, batch: Any) -> "Step":
        return cls(
            np.empty(tokens, np.int32), np.ones(1, bool), "rows that were varied", batch=batch
        )


@dataclass
class _Made:
    make: Callable[[int], Step]
    steps_per_epoch: int

    def from_step(self, done: int) -> Iterator[list[Example]]:
        return ([self.make(number)] for number in count(done))


class OwnLoss(Objective):
    """An objective that computes the mean loss of a `Step`'s batch itself."""

    def split(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        return [list(examples)]

    def forward(self, examples: Sequence[Any], scale: float, loss: Any = None) -> torch.Tensor:
        return self.loss_of(examples[0].batch) * scale

    def loss_of(self, batch: Any) -> torch.Tensor:
        raise NotImplementedError


def fit(
    objective: OwnLoss,
    optimizer: torch.optim.Optimizer,
    make: Callable[[int], Step],
    steps: int,
    hardware: Hardware,
    work: Path,
    schedule: OptimizerConfig,
) -> Progress:
    """`make` gives each step from its number alone, so a kill loses nothing that `work` holds."""
    keep_freed_memory()
    checkpoints = Checkpoints(work / "checkpoints", keep=1)
    plan = Plan(
        model=objective.model,
        batches=_Made(make, steps),
        steps=steps,
        cfg=TrainerConfig(save_steps=max(steps // _CHECKPOINTS + 1, _FEWEST_BETWEEN)),
        optimizer_cfg=schedule,
        hardware=hardware,
        checkpoints=checkpoints,
        callbacks=[],
        seed=0,
        longest=0,
        optimizer=optimizer,
        loss=replace(SFT, count=len),
        objective=objective,
        heap_steps=_HEAP_STEPS,
    )
    with processes.alone():
        return run(plan, checkpoints.newest_state()).progress
