"""Structured pruning: what a model uses on the task's rows, and a smaller one that keeps it.

Whatever is dropped is first predicted from what stays, by least squares, and that prediction goes
into the weights that stay.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from cogexp.core import console
from cogexp.data.examples import Example
from cogexp.making.prune.shapes import Shape, heads_for
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.layers import swapped
from cogexp.models.compute.matmul import casting_once
from cogexp.models.compute.packing import shared_length
from cogexp.models.families import ATTENTION, CONVOLUTION, MLP, Family, Part
from cogexp.models.parts import decoder_layers
from cogexp.training.fast.choice import choose_objective
from cogexp.training.objective import Objective, padded

_DROPPED_IN_A_ROUND = 1 / 3  # of those that have yet to go
FINAL = "final"

_DAMPING = 0.02  # of the mean square, so that a fit does not follow the sample's accidents
_BY_LAYER = ("layer_types", "layers_block_type", "no_rope_layers")

Weights = dict[str, Tensor]  # by name, with every matrix as [outputs, inputs]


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


@torch.no_grad()
def pruned(
    model: Any, family: Family, shape: Shape, layers: Sequence[int], moments: Mapping[str, Tensor]
) -> Any:
    old, parts = model.config, [part for part in family.parts(model) if part.layer in layers]
    config = _config(
        old, family, shape, layers, any(x.kind == CONVOLUTION for x in family.parts(model))
    )
    weights = {name: _upright(model, name, x).cpu().clone() for name, x in model.named_parameters()}
    for part in parts:
        {ATTENTION: _cut_heads, CONVOLUTION: _cut_channels, MLP: _cut_units}[part.kind](
            weights, part, moments[part.writer], old, config, shape
        )
    if shape.hidden < old.hidden_size:
        final = next(path for path, x in model.named_modules() if x is family.final_norm(model))
        _narrow(weights, parts, final, moments, shape.hidden, family.llama_like)
    small = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    small.generation_config = model.generation_config
    for name, weight in small.named_parameters():
        source = re.sub(r"(?<=\.)\d+(?=\.)", lambda at: str(layers[int(at[0])]), name, count=1)
        target = _upright(small, name, weight)
        assert target.shape == weights[source].shape, name
        target.copy_(weights[source])
    return small.eval()


def _upright(model: Any, name: str, weight: Tensor) -> Tensor:
    owner = model.get_submodule(name.rpartition(".")[0])
    return weight.mT if type(owner).__name__ == "Conv1D" and weight.dim() == 2 else weight


def _config(old: Any, family: Family, shape: Shape, layers: Sequence[int], is_hybrid: bool) -> Any:
    config, heads = deepcopy(old), heads_for(old, shape.hidden)
    assert heads is not None
    changes: dict[str, Any] = {"num_hidden_layers": shape.layers, "hidden_size": shape.hidden}
    changes |= {"num_attention_heads": heads, **family.sizes(shape.hidden, shape.mlp)}
    if hasattr(old, "num_key_value_heads"):
        changes["num_key_value_heads"] = heads // _group_size(old, heads)
    for key in _BY_LAYER:
        if kinds := vars(old).get(key):
            # llama.cpp takes windows and rotary embeddings from a layer's place in the stack.
            changes[key] = [kinds[at] for at in (layers if is_hybrid else range(len(layers)))]
    if is_hybrid:
        changes["full_attn_idxs"] = None  # the older way to say the same
    for key, value in changes.items():
        setattr(config, key, value)
    return config


def _key_heads(config: Any) -> int:
    return getattr(config, "num_key_value_heads", config.num_attention_heads)


def _group_size(old: Any, heads: int) -> int:
    """The most query heads that can still share a key head. An old group may give several new."""
    size = old.num_attention_heads // _key_heads(old)
    return max(
        x
        for x in range(1, size + 1)
        if heads % x == 0 and _key_heads(old) * (size // x) * x >= heads
    )


def _damped(moment: Tensor) -> Tensor:
    moment = moment.double()
    return moment + (_DAMPING * moment.diagonal().mean() + 1e-12) * torch.eye(len(moment))


def _saliency(weights: Weights, part: Part, moment: Tensor) -> Tensor:
    """How much each of the writer's inputs adds to its output."""
    return weights[f"{part.writer}.weight"].square().sum(0) * moment.diagonal()


def _keep_inputs(weights: Weights, part: Part, moment: Tensor, kept: Tensor) -> None:
    name, moment = f"{part.writer}.weight", _damped(moment)
    if len(kept) == len(moment):
        weights[name] = weights[name][:, kept]
    else:
        weights[name] = (
            weights[name] @ torch.linalg.solve(moment[kept][:, kept], moment[kept]).T.float()
        )


def _keep_rows(weights: Weights, path: str, rows: Tensor) -> None:
    for name in {f"{path}.weight", f"{path}.bias"} & weights.keys():
        weights[name] = weights[name][rows]


def _keep_units(weights: Weights, part: Part, moment: Tensor, count: int) -> Tensor:
    kept = _saliency(weights, part, moment).topk(count).indices.sort().values
    _keep_inputs(weights, part, moment, kept)
    for path in part.readers:  # one may hold several matrices, each with a row for every unit
        starts = range(0, len(weights[f"{path}.weight"]), len(moment))
        _keep_rows(weights, path, torch.cat([start + kept for start in starts]))
    return kept


def _cut_units(weights: Weights, part: Part, moment: Tensor, _: Any, __: Any, shape: Shape) -> None:
    _keep_units(weights, part, moment, shape.mlp)


def _cut_channels(
    weights: Weights, part: Part, moment: Tensor, _: Any, __: Any, shape: Shape
) -> None:
    _keep_rows(weights, f"{part.body}.conv", _keep_units(weights, part, moment, shape.hidden))


def _cut_heads(weights: Weights, part: Part, moment: Tensor, old: Any, new: Any, _: Shape) -> None:
    heads, keys = old.num_attention_heads, _key_heads(old)
    width, size = len(moment) // heads, new.num_attention_heads // _key_heads(new)
    scores = _saliency(weights, part, moment).view(heads, width).sum(1)
    ranked = (
        scores.view(keys, -1).argsort(1, descending=True)
        + torch.arange(0, heads, heads // keys)[:, None]
    )
    groups = ranked[:, : heads // keys // size * size].reshape(-1, size)
    groups = (
        groups[scores[groups].sum(1).topk(_key_heads(new)).indices.sort().values].sort(1).values
    )
    query, key = (
        (x.reshape(-1, 1) * width + torch.arange(width)).flatten()
        for x in (groups, groups[:, 0] // (heads // keys))
    )
    _keep_inputs(weights, part, moment, query)
    joined = torch.cat([query, heads * width + key, (heads + keys) * width + key])
    for path, rows in zip(
        part.readers, [query, key, key] if part.readers[1:] else [joined], strict=True
    ):
        _keep_rows(weights, path, rows)


def _narrow(
    weights: Weights,
    parts: Sequence[Part],
    final: str,
    moments: Mapping[str, Tensor],
    width: int,
    can_rotate: bool,
) -> None:
    """Keep the directions of the residual stream that carry the most.

    A plain RMS norm lets them be any directions. Other norms tie them to the old channels.
    """
    mean = torch.stack([moments[FINAL], *(moments[x.norm] for x in parts)]).mean(0).double()
    if can_rotate:
        basis = torch.linalg.eigh(mean).eigenvectors[:, -width:]
        # The last norm has no matrix of its own to fold into, so the basis is turned to suit it.
        gains, turn = torch.linalg.eigh(basis.T * weights[f"{final}.weight"] @ basis)
        basis = basis @ turn
    else:
        basis = torch.eye(len(mean)).double()[:, mean.diagonal().topk(width).indices.sort().values]

    def rms(moment: Tensor) -> Tensor:
        return (basis.T @ moment.double() @ basis).diagonal().mean().sqrt()

    def project(path: str) -> None:
        for name in {f"{path}.weight", f"{path}.bias"} & weights.keys():
            weights[name] = basis.T.float() @ weights[name]

    for part in parts:
        reading = basis
        if can_rotate:
            moment, gain = _damped(moments[part.norm]), weights[f"{part.norm}.weight"]
            size = gain.square().mean().sqrt()  # it stays in the norm, so the readers keep theirs
            reading = torch.linalg.solve(basis.T @ moment @ basis, basis.T @ moment).T
            reading = reading * (gain / size)[:, None]
            weights[f"{part.norm}.weight"] = (size * rms(moments[part.norm])).repeat(width)
        for path in part.readers:
            weights[f"{path}.weight"] = weights[f"{path}.weight"] @ reading.float()
        for path in filter(None, [part.writer, part.after, None if can_rotate else part.norm]):
            project(path)
    project(final)
    if can_rotate:
        weights[f"{final}.weight"] = gains * rms(moments[FINAL])
    for name, weight in weights.items():
        if weight.dim() == 2 and not re.search(r"\.\d+\.", name):  # embeddings, and the head
            weights[name] = weight @ basis.float()
