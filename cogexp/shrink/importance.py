"""What a model makes use of, measured on the task's own rows."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cogexp import console
from cogexp.compute.device import Hardware
from cogexp.compute.layers import swapped
from cogexp.compute.matmul import casting_once
from cogexp.compute.packing import shared_length
from cogexp.data.examples import Example
from cogexp.models.families import Family
from cogexp.models.parts import decoder_layers
from cogexp.training.fast.choice import choose_objective
from cogexp.training.objective import Objective, padded

_DROPPED_IN_A_ROUND = 1 / 3  # of those that have yet to go
FINAL = "final"


def _without(model: Any, dropped: Collection[int]) -> Any:
    layers = decoder_layers(model)
    return swapped({layers[at]: lambda hidden, *_, **__: hidden for at in dropped})


def _given(hidden: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden


@torch.no_grad()
def layers_to_keep(
    model: Any, family: Family, count: int, rows: Sequence[Example], hardware: Hardware
) -> list[int]:
    """In rounds, those go whose absence raises the loss least."""
    kept = list(range(model.config.num_hidden_layers))
    if count == len(kept):
        return kept
    # llama.cpp cannot run a hybrid that has lost every layer of one kind.
    every, parts = set(kept), family.parts(model)
    kinds = [{x.layer for x in parts if x.kind == kind} for kind in {x.kind for x in parts}]
    longest = max(len(row.ids) for row in rows)
    objective = choose_objective(model, hardware, rows[:3], longest, fast=True, training=False)
    groups = objective.split(rows, hardware.micro_tokens)

    layers = decoder_layers(model)

    def run(group: Sequence[Example], dropped: set[int], *more: Any) -> float:
        with ExitStack() as stack:
            for each in (_without(model, dropped), *more, objective.active(), hardware.autocast()):
                stack.enter_context(each)
            total = objective(group, 1.0).item()
        return total if math.isfinite(total) else math.inf

    def losses_without_each() -> dict[int, float]:
        """A pass starts at the missing layer's input, which halves the work."""
        losses, gone = dict.fromkeys(kept, 0.0), every - {*kept}
        read: dict[Any, Tensor] = {}

        def note(layer: Any, inputs: tuple[Tensor, ...]) -> None:
            read[layer] = inputs[0].clone()

        for group in groups:
            run(group, gone, *(layers[at].register_forward_pre_hook(note) for at in kept))
            for at in kept:
                start = swapped({layers[at]: partial(_given, read.pop(layers[at]))})
                losses[at] += run(group, gone | {*range(at)}, start)
        return losses

    with casting_once(), console.progress("Choosing layers", len(kept) - count, "layer") as bar:
        while len(kept) > count:
            going: list[int] = []
            wanted = math.ceil(_DROPPED_IN_A_ROUND * (len(kept) - count))
            for layer in sorted(kept, key=losses_without_each().__getitem__):
                # Neighbours stand in for each other, so each looks needless by itself.
                is_apart = all(abs(kept.index(layer) - kept.index(x)) > 1 for x in going)
                left = {*kept} - {*going, layer}
                if len(going) < wanted and is_apart and all(kind & left for kind in kinds):
                    going.append(layer)
            kept = [layer for layer in kept if layer not in going]
            bar.update(len(going))
    return kept


@torch.no_grad()
def second_moments(
    model: Any, family: Family, kept: Collection[int], rows: Sequence[Example], hardware: Hardware
) -> dict[str, Tensor]:
    """By path, of each writer's inputs, and of each norm's once they are scaled to a size of 1."""
    parts = [part for part in family.parts(model) if part.layer in kept]
    norms = {part.norm: model.get_submodule(part.norm) for part in parts}
    norms[FINAL] = family.final_norm(model)
    sums: dict[str, Any] = defaultdict(float)
    counted = torch.zeros(0)

    def add(path: str, _: Any, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].reshape(*counted.shape, -1)[counted].float()
        if path in norms:
            values = values * values.square().mean(1, keepdim=True).clamp(min=1e-12).rsqrt()
        with torch.autocast(values.device.type, enabled=False):
            sums[path] += (values.T @ values).cpu()

    # A system prompt that every row repeats would drown the rest.
    shared = min(shared_length(rows[0].ids, row.ids) for row in rows)
    total = 0
    with ExitStack() as stack:
        for path, module in (
            norms | {x.writer: model.get_submodule(x.writer) for x in parts}
        ).items():
            stack.enter_context(module.register_forward_pre_hook(partial(add, path)))
        stack.enter_context(_without(model, {*range(model.config.num_hidden_layers)} - {*kept}))
        for group in Objective(model, hardware.device).split(rows, hardware.micro_tokens):
            batch = {name: x.to(hardware.device) for name, x in padded(group).items()}
            counted = batch["attention_mask"].bool()
            counted[0 if total else 1 :, :shared] = False
            total += int(counted.sum())
            with hardware.autocast():
                model.base_model(
                    batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False
                )
    return {path: value / total for path, value in sums.items()}
