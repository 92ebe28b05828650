"""A model and its optimizer: one step of learning, or a loss without learning."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from cogexp.compute.device import Hardware
from cogexp.compute.matmul import casting_once
from cogexp.config.trainer import TrainerConfig
from cogexp.data.examples import Example
from cogexp.errors import TrainingError
from cogexp.models.parts import copy_state, restore_state, trainable, undisturbed
from cogexp.training import processes
from cogexp.training.losses import Loss
from cogexp.training.losses.sft import SFT
from cogexp.training.objective import Objective

_NAMED_ROWS = 4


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

        Every process must make equally many, so those with fewer add passes of weight 0.
        """
        budget = self.cfg.micro_tokens or self.hardware.micro_tokens
        groups = self.objective.split(processes.own_share(batch), budget)
        passes = int(processes.largest(len(groups)))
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
