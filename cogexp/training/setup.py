"""Putting a learner together, the same way for the command line and the Python API."""

from collections.abc import Sequence
from typing import Any

import torch

from cogexp.compute.device import Hardware
from cogexp.compute.heap import keep_freed_memory
from cogexp.config.optimizer import OptimizerConfig
from cogexp.config.trainer import TrainerConfig
from cogexp.data.examples import Example
from cogexp.errors import ConfigError, TrainingError
from cogexp.models.parts import trainable
from cogexp.results import TrainResult
from cogexp.training import processes
from cogexp.training.fast.choice import choose_objective
from cogexp.training.fast.objective import PackedObjective
from cogexp.training.learner import Learner
from cogexp.training.loop import Progress
from cogexp.training.objective import Objective
from cogexp.training.optimizer import build_optimizer, build_schedule

PROBED_EXAMPLES = 3


def prepare_objective(
    model: Any,
    cfg: TrainerConfig,
    hardware: Hardware,
    examples: Sequence[Example],
    longest: int,
    stateful_rows: int = 1,
) -> Objective:
    """Move the model to the device, and choose between the fast path and the plain one."""
    weights = trainable(model).values()
    if not weights:
        raise TrainingError("Every weight of the model is frozen, so there is nothing to train.")
    for weight in weights:  # AdamW's small updates would vanish in 16 bits
        weight.data = weight.data.float()
    model.to(hardware.device)
    if cfg.gradient_checkpointing:
        if not getattr(model, "supports_gradient_checkpointing", False):
            raise ConfigError(
                "This model has no gradient checkpointing. "
                "Pass trainer.gradient_checkpointing=false."
            )
        model.activation_checkpointing_enable()
    keep_freed_memory()
    probed = [examples[index] for index in range(min(PROBED_EXAMPLES, len(examples)))]
    return choose_objective(
        model, hardware, probed, longest, fast=cfg.fast, stateful_rows=stateful_rows
    )


def build_learner(
    objective: Objective,
    cfg: TrainerConfig,
    hardware: Hardware,
    optimizer_cfg: OptimizerConfig,
    steps: int,
    optimizer: torch.optim.Optimizer | None = None,
    schedule: Any = None,
) -> Learner:
    # Experts that no token is routed to get no gradient, and DDP must be told to expect that.
    has_experts = any("expert" in name for name in trainable(objective))
    all_used = isinstance(objective, PackedObjective) and not has_experts
    wrapped = processes.wrap(objective, cfg.strategy, hardware.device, all_used)
    optimizer = optimizer or build_optimizer(objective.model, optimizer_cfg)  # after sharding
    schedule = schedule or build_schedule(optimizer, optimizer_cfg, steps)
    return Learner(objective, wrapped, optimizer, schedule, hardware, cfg)


def summarize(progress: Progress, hardware: Hardware, parameters: int) -> TrainResult:
    by_step = {int(line["step"]): line for line in progress.history}
    kept = by_step.get(progress.kept_step or progress.step, {})
    return TrainResult(
        steps=progress.step,
        examples=progress.examples,
        tokens=progress.tokens,
        seconds=progress.seconds,
        tokens_per_s=progress.tokens / progress.seconds if progress.seconds else None,
        peak_memory_gb=hardware.peak_memory_gb(),
        parameters=parameters,
        loss=kept.get("train/loss"),
        eval_loss_before=by_step.get(0, {}).get("eval/loss"),
        eval_loss=kept.get("eval/loss"),
    )
