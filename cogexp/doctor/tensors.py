"""Comparing weights with the reference's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cogexp.llama.decoding import decoded
from cogexp.llama.header import TENSOR_TYPES, Header, TensorInfo

_WEIGHTS_SAMPLED = 1 << 20  # from each tensor, in whole rows, so that any model takes seconds


@dataclass(frozen=True)
class Deviation:
    tensor: TensorInfo
    error: float  # the norm of the difference, over the norm of the reference's tensor

    @property
    def beyond_rounding(self) -> bool:
        """Rounding to b bits errs by about 2 to 3 times 2^-b. This allows twice that."""
        return self.error > max(0.02, 6 * 2 ** -bits(self.tensor))

    def __str__(self) -> str:
        return f"{self.tensor.name!r} ({self.tensor.type_name}, off by {self.error:.0%})"


def bits(tensor: TensorInfo) -> float:
    _, weights, size = TENSOR_TYPES[tensor.type]
    return 8 * size / weights


def located(shards: Sequence[Header]) -> dict[str, tuple[Header, TensorInfo]]:
    return {tensor.name: (shard, tensor) for shard in shards for tensor in shard.tensors}


def deviations(shards: Sequence[Header], sound: Sequence[Header]) -> list[Deviation]:
    """For each tensor that both have in one shape and a readable type, worst first."""
    theirs = located(sound)
    errors = {
        ours[1]: relative_error(ours, theirs[name])
        for name, ours in located(shards).items()
        if name in theirs
    }
    found = [Deviation(tensor, error) for tensor, error in errors.items() if error is not None]
    return sorted(found, key=lambda deviation: -deviation.error)


def relative_error(
    ours: tuple[Header, TensorInfo], theirs: tuple[Header, TensorInfo]
) -> float | None:
    if ours[1].shape != theirs[1].shape:
        return None
    found, wanted = _values(*ours), _values(*theirs)
    if found is None or wanted is None:
        return None
    return float(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) + 1e-12))


def blank(shards: Sequence[Header]) -> list[str]:
    """The weights that are nothing but zero bytes, as in a download that left holes."""
    return [
        name
        for name, (shard, tensor) in located(shards).items()
        if name.endswith(".weight") and tensor.size and not _rows(shard, tensor).any()
    ]


def _values(shard: Header, tensor: TensorInfo) -> NDArray[np.float64] | None:
    """None for an empty tensor, and for a type that cannot be decoded."""
    values = decoded(_rows(shard, tensor), tensor.type) if tensor.size else None
    return None if values is None else np.nan_to_num(values).astype(np.float64)


def _rows(shard: Header, tensor: TensorInfo) -> NDArray[np.uint8]:
    count = tensor.elements // (tensor.shape[0] if tensor.shape else 1)
    data = np.memmap(shard.path, np.uint8, "r", tensor.offset, (count, tensor.size // count))
    return np.array(data[:: -(-tensor.elements // _WEIGHTS_SAMPLED)])
