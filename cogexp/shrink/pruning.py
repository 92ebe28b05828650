"""Structured pruning: a narrower, shallower model of the same type, as close as weights allow.

Whatever is dropped is first predicted from what stays, by least squares, and that prediction goes
into the weights that stay.
"""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from cogexp.models.families import ATTENTION, CONVOLUTION, MLP, Family, Part
from cogexp.shrink.importance import FINAL
from cogexp.shrink.shapes import Shape, heads_for

_DAMPING = 0.02  # of the mean square, so that a fit does not follow the sample's accidents
_BY_LAYER = ("layer_types", "layers_block_type", "no_rope_layers")

Weights = dict[str, Tensor]  # by name, with every matrix as [outputs, inputs]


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
