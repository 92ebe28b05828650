"""The one way to distil: a teacher's top tokens are stored beside the examples, then learnt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from cogexp.core.config.training import OptimizerConfig, TrainerConfig
from cogexp.core.store import Store
from cogexp.data.examples import Example
from cogexp.models.compute.device import Hardware
from cogexp.training import processes
from cogexp.training.callbacks.recording import DistillationCurve
from cogexp.training.checkpoints import Checkpoints
from cogexp.training.log_probs import with_top_tokens
from cogexp.training.loop import Batches, Metrics
from cogexp.training.losses import Loss, distill
from cogexp.training.setup import Plan, run


@dataclass(frozen=True)
class Distillation:
    teacher: Callable[[], Any]  # builds it, in the student's token ids, only if the store must ask
    teacher_key: Any
    top_k: int
    teacher_weight: float
    trainer: TrainerConfig
    hardware: Hardware
    store: Store

    @property
    def loss(self) -> Loss:
        return distill(self.teacher_weight)

    def taught(self, examples: Sequence[Example], key: Any) -> Sequence[Example]:
        """`key` stands for the examples. Call it before the student is built, to spare memory."""
        how = self.trainer, self.hardware, self.store
        with processes.alone():
            return with_top_tokens(
                examples, [self.teacher_key, key], self.teacher, self.top_k, *how
            )

    def train(
        self,
        student: Any,
        batches: Batches,
        steps: int,
        rates: OptimizerConfig,
        work: Path,
        *,
        seed: int,
        longest: int,
        optimizer: torch.optim.Optimizer | None = None,
        name: str = "student",
    ) -> list[Metrics]:
        """For a stage after the run's own training: in this process alone, resumed from `work`."""
        checkpoints = Checkpoints(work / "checkpoints", keep=1)
        plan = Plan(
            model=student,
            batches=batches,
            steps=steps,
            cfg=replace(self.trainer, strategy="ddp", resume_from=None),
            optimizer_cfg=rates,
            hardware=self.hardware,
            checkpoints=checkpoints,
            callbacks=[DistillationCurve(name)],
            seed=seed,
            longest=longest,
            optimizer=optimizer,
            loss=self.loss,
        )
        with processes.alone():
            return run(plan, checkpoints.newest_state()).progress.history
