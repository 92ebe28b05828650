"""A model with its optimizer and schedule: one step of learning, or a loss without one."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from cogexp.core.config import targets
from cogexp.core.config.training import OptimizerConfig, TrainerConfig
from cogexp.core.errors import ConfigError, TrainingError
from cogexp.data.examples import Example
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.matmul import casting_once
from cogexp.models.parts import copy_state, restore_state, trainable, undisturbed
from cogexp.training import processes
from cogexp.training.losses import SFT, Loss
from cogexp.training.objective import Objective

_NAMED_ROWS = 4


def build_optimizer(model: nn.Module, cfg: OptimizerConfig) -> torch.optim.Optimizer:
    weights = list(trainable(model).values())
    # Norms and biases are the one-dimensional weights.
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.dim() > 1]},
        {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    arguments = {"lr": cfg.lr, **cfg.arguments}
    if "weight_decay" in inspect.signature(targets.load("optimizer", cfg._target_)).parameters:
        arguments["weight_decay"] = cfg.weight_decay
    elif cfg.weight_decay:
        raise ConfigError(f"{cfg._target_} has no weight decay. Pass optimizer.weight_decay=0.")
    if cfg._target_ == "torch.optim.AdamW" and not {"foreach", "differentiable"} & set(arguments):
        arguments.setdefault("fused", True)  # one pass over memory instead of a dozen
    used = [group for group in groups if group["params"]]
    return targets.build("optimizer", cfg._target_, arguments, used)


def build_schedule(optimizer: torch.optim.Optimizer, cfg: OptimizerConfig, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda done: lr_factor(cfg, steps, done))


def lr_factor(cfg: OptimizerConfig, steps: int, done: int) -> float:
    """The share of the peak rate that the step after `done` steps takes, as in transformers."""
    warmup = math.ceil(cfg.warmup_ratio * steps) if cfg.warmup_steps is None else cfg.warmup_steps
    if cfg.warmup_steps is None:
        warmup = min(warmup, steps - 1)  # or a run of one step would take it at rate 0
    if done < warmup:
        return done / warmup
    if cfg.schedule == "constant":
        return 1.0
    start = warmup
    if cfg.schedule == "wsd":
        start = max(warmup, steps - math.ceil(cfg.decay_ratio * steps))
    gone = min(max(done - start, 0) / max(steps - start, 1), 1)
    left = (1 + math.cos(math.pi * gone)) / 2 if cfg.schedule == "cosine" else 1 - gone
    return cfg.min_lr_ratio + (1 - cfg.min_lr_ratio) * left


class NotFinite(TrainingError):
    """The weights are as they were before the step."""

    def __init__(self, what: str, examples: Sequence[Example]) -> None:
        sources = list(dict.fromkeys(example.source for example in examples))
        more = f" and {len(sources) - _NAMED_ROWS} more" if len(sources) > _NAMED_ROWS else ""
        super().__init__(f"the {what} is not finite, on {'; '.join(sources[:_NAMED_ROWS])}{more}")


@dataclass
class Learner:
    objective: Objective
    wrapped: torch.nn.Module  # the objective under DDP or FSDP, or itself
    optimizer: torch.optim.Optimizer
    schedule: Any
    hardware: Hardware
    cfg: TrainerConfig
    loss: Loss = SFT

    def __post_init__(self) -> None:
        self.model = self.objective.model
        fp16 = self.hardware.precision == "fp16"
        self.scaler = torch.amp.GradScaler(self.hardware.device.type, enabled=fp16)

    @property
    def micro_tokens(self) -> int:
        return self.cfg.micro_tokens or self.hardware.micro_tokens

    def learn(self, batch: Sequence[Example]) -> dict[str, float]:
        """One optimizer step on the mean loss over the whole batch."""
        # Processes average their gradients, so each one's share counts that many times.
        scale = self.scaler.get_scale() * processes.count() / self.loss.count(batch)
        self.scaler.scale(torch.zeros((), device=self.hardware.device))  # sets the scaler up
        self.optimizer.zero_grad()
        scaled = torch.zeros((), device=self.hardware.device)
        with self._casts():
            for examples, weight, last in self._passes(batch):
                with processes.averaging(self.wrapped, last), self.objective.active():
                    with self.hardware.autocast():
                        part = self.wrapped(examples, scale * weight, self.loss)
                    part.backward()
                scaled += part.detach()
        loss = processes.total(scaled.item()) / scale / self.loss.count(batch)
        if not math.isfinite(loss):
            raise NotFinite("loss", batch)
        rate = float(self.optimizer.param_groups[0]["lr"])
        return {"train/loss": loss, "train/lr": rate, "train/grad_norm": self._update(batch, loss)}

    def _update(self, batch: Sequence[Example], loss: float) -> float:
        self.scaler.unscale_(self.optimizer)
        weights = [weight for weight in self.model.parameters() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])  # type: ignore[misc]
        size = processes.whole(norm).item()
        # In fp16 an overflow is how the scaler finds its scale: it skips the step and lowers it.
        if not math.isfinite(size) and self.scaler.get_scale() <= 1:
            raise NotFinite("gradient", batch)
        is_clipped, optimizer = 0 < self.cfg.max_grad_norm < size, self.optimizer
        if (
            is_clipped
            and optimizer.defaults.get("fused")
            and norm.is_cpu
            and not self.scaler.is_enabled()
            and not processes.is_sharded(norm)
        ):
            # A fused optimizer divides by this as it reads, which saves a pass over memory.
            vars(optimizer)["grad_scale"] = (norm + 1e-6) / self.cfg.max_grad_norm
        elif is_clipped:
            torch.nn.utils.clip_grads_with_norm_(weights, self.cfg.max_grad_norm, norm)
        self.scaler.step(optimizer)
        vars(optimizer).pop("grad_scale", None)
        self.scaler.update()
        if isinstance(self.schedule, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self.schedule.step(loss)
        elif math.isfinite(size):
            self.schedule.step()
        self.optimizer.zero_grad()
        return size

    def mean_loss(self, examples: Sequence[Example]) -> float:
        total, loss = 0.0, self.loss.held_out or self.loss
        with (
            undisturbed(self.model),
            self._casts(),
            self.objective.active(),
            self.hardware.autocast(),
        ):
            for group, weight, _ in self._passes(examples):
                total += self.objective(group, weight, loss).item()
        processes.reshard(self.objective)
        return processes.total(total) / loss.count(examples)

    def _casts(self) -> AbstractContextManager[None]:
        # FSDP gathers each layer's weights anew, and a GPU is short of memory, not of bandwidth.
        is_worth_it = self.hardware.device.type == "cpu" and self.cfg.strategy != "fsdp"
        return casting_once() if is_worth_it else nullcontext()

    def _passes(self, batch: Sequence[Example]) -> Iterator[tuple[list[Example], float, bool]]:
        """This process's forward passes, each with its weight and whether it is the last.

        Every process must make equally many, so and one at least, so that there are gradients.
        Those with fewer add passes of weight 0.
        """
        needed = list(filter(self.loss.adds_to_it, batch))
        groups = self.objective.split(processes.own_share(needed), self.micro_tokens)
        passes = int(processes.largest(len(groups) or 1))
        filler = [min(batch, key=lambda example: len(example.ids))]
        for index in range(passes):
            real = index < len(groups)
            yield groups[index] if real else filler, float(real), index == passes - 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": trainable(self.model),
            "model_state": processes.from_each(copy_state(self.model)),
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.schedule.state_dict(),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_weights(state)
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for index, values in state["optimizer"]["state"].items():
            for name, value in values.items():
                if isinstance(value, torch.Tensor):
                    values[name] = processes.shaped_like(value, weights[index])
        if set(state["optimizer"]["param_groups"][0]) - {"initial_lr"} != set(
            self.optimizer.param_groups[0]
        ) - {"initial_lr"}:
            raise TrainingError("The checkpoint is from another optimizer. Use the same one.")
        self.optimizer.load_state_dict(state["optimizer"])
        self.schedule.load_state_dict(state["schedule"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    @torch.no_grad()
    def load_weights(self, state: dict[str, Any]) -> None:
        weights, saved = trainable(self.model), state["weights"]
        for name in sorted(weights.keys() | saved.keys()):
            if name not in weights or name not in saved or weights[name].shape != saved[name].shape:
                raise TrainingError(
                    f"The checkpoint is from another model: {name} differs. "
                    "Use the model and the LoRA settings that it was made with."
                )
        for name, weight in weights.items():
            weight.copy_(processes.shaped_like(saved[name], weight))
        states = state["model_state"]
        restore_state(self.model, states[processes.rank() % len(states)])
