"""A type for each matrix, such that the file does the least harm that its size allows."""

from collections.abc import Iterator, Mapping

import gguf
import torch
from torch import Tensor

from cogexp.core.errors import ConfigError
from cogexp.making.quantize.tuned.gradients import Backward, Moments, Seen, damped, output_moments
from cogexp.making.quantize.tuned.network import Batch, Network
from cogexp.making.quantize.tuned.rounding import round_matrix, rounding_noise
from cogexp.models.compute.grids import GRIDS
from cogexp.models.compute.matmul import project
from cogexp.runtime.llama.header import Header, TensorInfo

Harms = Mapping[str, Mapping[str, float]]  # by matrix and type, the KL divergence to expect

_PROBE = GRIDS["Q4_0"]
_CHOICES = {kind: grid for kind, grid in GRIDS.items() if not grid.needs_training}
_SAMPLED_ROWS = 128
_HEADER_GROWTH = 1024  # llama.cpp's quantizer may add keys of its own


def measure_harms(network: Network, batches: list[Batch]) -> Harms:
    """Each matrix is rounded once, and the effect of that very error on the predictions is taken.

    Other types scale it by their rounding noise on the matrix's weights.
    """
    harms = {}
    backward = Backward(network, batches)
    for part, seen in backward.sublayers():
        for item in seen:
            if item.matrix.weight.shape[1] % _PROBE.block == 0:
                effect = _effect(item, batches, output_moments(part, item)) / backward.predictions
                harms[item.matrix.name] = _by_type(item.matrix.weight, effect)
    # A row of the embeddings or the head counts as often as its token comes up.
    ids = _sample(torch.cat([batch.ids for batch in batches]), 8 * _SAMPLED_ROWS).cpu()
    tables = {table.name: table.weight for table in (network.embeddings, network.head)}
    for name, moments in backward.tables().items():
        rows = tables[name][ids].to(network.device, torch.float32)
        if rows.shape[1] % _PROBE.block == 0:
            error = round_matrix(rows, _PROBE, moments).values() - rows
            effect = float((error @ moments * error).sum(1).mean()) / 2 / backward.predictions
            harms[name] = _by_type(rows, effect)
    return harms


def _effect(seen: Seen, batches: list[Batch], outputs: Tensor | None) -> float:
    weight = seen.matrix.weight
    inputs = Moments(weight.shape[1], weight.device)
    for rows, batch in zip(seen.inputs, batches, strict=True):
        inputs.add(rows * batch.weights.sqrt().to(rows.dtype))
    error = round_matrix(weight, _PROBE, damped(inputs.total(), inputs.tokens), outputs).values()
    error -= weight
    pairs = zip(seen.inputs, seen.gradients, strict=True)
    return (
        sum(
            float((project(rows, error).float() * grad).sum(1).square().sum())
            for rows, grad in pairs
        )
        / 2
    )


def _by_type(weight: Tensor, effect: float) -> dict[str, float]:
    rows = _sample(weight, _SAMPLED_ROWS)
    per_noise = effect / max(rounding_noise(rows, _PROBE), 1e-30)
    return {
        kind: per_noise * rounding_noise(rows, grid)
        for kind, grid in _CHOICES.items()
        if weight.shape[1] % grid.stored_block == 0
    }


def _sample(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:count]]


def choose_types(harms: Harms, reference: Header, limit: int) -> dict[str, str]:
    """From the smallest types, take again and again the step that saves the most harm a byte."""
    tensors = {tensor.name: tensor for tensor in reference.tensors}
    sizes = {
        name: {kind: _bytes(tensors[name], kind, reference) for kind in by_type}
        for name, by_type in harms.items()
    }
    chosen = {
        name: min(harms[name], key=lambda kind: (sizes[name][kind], harms[name][kind]))
        for name in harms
    }
    spare = spare_bytes(chosen, reference, limit)

    def steps() -> Iterator[tuple[float, int, str, str]]:
        for name, now in chosen.items():
            for kind, harm in harms[name].items():
                cost, gain = sizes[name][kind] - sizes[name][now], harms[name][now] - harm
                if gain > 0 and cost <= spare:
                    yield gain / max(cost, 1), cost, name, kind

    while best := max(steps(), default=None):
        _, cost, name, kind = best
        chosen[name], spare = kind, spare - cost
    return chosen


def smallest_types(reference: Header) -> dict[str, str]:
    """What `choose_types` starts from, which the shapes alone decide."""
    return {
        tensor.name: min(kinds, key=lambda kind: _bytes(tensor, kind, reference))
        for tensor in reference.tensors
        if len(tensor.shape) == 2 and tensor.type_name != "F32"
        if (
            kinds := [x for x, grid in _CHOICES.items() if tensor.shape[0] % grid.stored_block == 0]
        )
    }


def spare_bytes(types: Mapping[str, str], reference: Header, limit: int) -> int:
    """What a file of these types leaves of `limit`. Raises if it does not fit."""
    least = reference.size + _HEADER_GROWTH
    for tensor in reference.tensors:
        if kind := types.get(tensor.name):
            least += _bytes(tensor, kind, reference) - _bytes(tensor, tensor.type_name, reference)
    if least > limit:
        raise ConfigError(
            f"gguf_eval.target_mb={limit / 1e6:g} is too small. In the smallest types that its "
            f"rows allow, this model needs gguf_eval.target_mb={-(-least // 10**4) / 100:g}."
        )
    return limit - least


def _bytes(tensor: TensorInfo, kind: str, header: Header) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    size *= tensor.elements // weights
    return size + -size % header.alignment


def nearest_level(types: Mapping[str, str], reference: Header) -> str:
    """A GGUF file names one level. This is that of the type with the most weights."""
    weights = dict.fromkeys(types.values(), 0)
    for tensor in reference.tensors:
        if tensor.name in types:
            weights[types[tensor.name]] += tensor.elements
    kind = max(weights, key=weights.__getitem__, default="Q8_0")
    return f"{kind}_M" if kind in ("Q3_K", "Q4_K", "Q5_K") else kind
