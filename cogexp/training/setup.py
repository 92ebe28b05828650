"""Putting a training together and running it, for the command line and the Python API alike."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from cogexp.core import console
from cogexp.core.config.training import OptimizerConfig, TrainerConfig
from cogexp.core.errors import ConfigError, TrainingError
from cogexp.core.results import TrainResult
from cogexp.data.examples import Example
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.heap import keep_freed_memory
from cogexp.models.parts import trainable
from cogexp.training import processes
from cogexp.training.callbacks.recording import ProgressBar
from cogexp.training.checkpoints import Checkpoints
from cogexp.training.fast.choice import choose_objective
from cogexp.training.fast.objective import PackedObjective
from cogexp.training.learner import Learner, build_optimizer, build_schedule
from cogexp.training.loop import Batches, Callback, Loop, Progress, Source
from cogexp.training.losses import SFT, Loss
from cogexp.training.objective import Objective

PROBED_EXAMPLES = 3


@dataclass
class Plan:
    model: Any
    batches: Batches
    steps: int
    cfg: TrainerConfig
    optimizer_cfg: OptimizerConfig
    hardware: Hardware
    checkpoints: Checkpoints
    callbacks: Sequence[Callback]
    seed: int
    longest: int  # the most tokens that any example can have
    stateful_rows: int = 1
    optimizer: torch.optim.Optimizer | None = None  # a user's own, with its schedule
    schedule: Any = None
    loss: Loss = SFT
    objective: Objective | None = None  # a forward pass of the caller's own, on the device
    heap_steps: int = 1
    source: Source | None = None


def run(plan: Plan, state: dict[str, Any] | None = None) -> Loop:
    """Train to the end, from a checkpoint's `state` if there is one."""
    cfg, hardware = plan.cfg, plan.hardware
    if not plan.loss.allows_dropout:
        for module in plan.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
    objective = plan.objective or prepare_objective(
        plan.model, cfg, hardware, next(plan.batches.from_step(0)), plan.longest, plan.stateful_rows
    )
    if hardware.precision == "bf16" and not plan.objective:
        dither(plan.model)
    learner = build_learner(
        objective, cfg, hardware, plan.optimizer_cfg, plan.steps, plan.optimizer, plan.schedule
    )
    learner.loss = plan.loss
    with closing(ProgressBar()) as bar:
        callbacks = [*plan.callbacks, bar]
        progress = Progress(plan.seed)
        loop = Loop(
            learner,
            plan.batches,
            plan.steps,
            plan.checkpoints,
            callbacks,
            progress,
            plan.heap_steps,
            plan.source,
        )
        if state:
            loop.resume(state)
            state.clear()  # it holds a copy of every weight
            console.say(f"Going on from the checkpoint at step {loop.progress.step}.")
        loop.run()
    return loop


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
        # transformers renamed it after 5.17.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    keep_freed_memory()
    probed = [examples[index] for index in range(min(PROBED_EXAMPLES, len(examples)))]
    return choose_objective(
        model, hardware, probed, longest, fast=cfg.fast, stateful_rows=stateful_rows
    )


@torch.no_grad()
def dither(model: torch.nn.Module) -> None:
    """Move each weight that is a bf16 value to a random place that still rounds to that value.

    Most models are published in bf16. From there, the products would see no update until a weight
    had gone half the way to the next value, which can take much of a short training. From a
    random place, a share of the weights gets there in proportion to the update.
    """
    generator = torch.Generator().manual_seed(0)
    tables = {x.weight for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    for weight in trainable(model).values():
        is_multiplied = weight.dim() > 1 and weight not in tables  # the others are read in fp32
        if is_multiplied and not (bits := weight.view(torch.int32)).bitwise_and(0xFFFF).any():
            low = torch.randint(
                -0x7FFF, 0x8000, weight.shape, generator=generator, dtype=bits.dtype
            )
            bits += low.to(weight.device) * (weight != 0)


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
