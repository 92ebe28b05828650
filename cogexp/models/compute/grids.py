"""The values that each of ggml's types can hold, and the bytes that stand for them.

In every type a weight is `level * scale + offset`, with a scale and an offset for each block of
16 to 128. The narrow types store those two in fp16. The K types store them as small whole multiples
of two fp16 units, which 256 weights share.

To add a type, write an entry in `GRIDS`. A test holds its bytes to what ggml decodes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

SUPER_BLOCK = 256


@dataclass(frozen=True)
class Rounded:
    """A matrix on a grid."""

    levels: Tensor  # [rows, blocks, block]
    scales: Tensor  # [rows, blocks, 2]: each block's scale and offset
    units: Tensor  # [rows, blocks, 2]: what those two are multiples of, in a K type

    def values(self) -> Tensor:
        return (self.levels * self.scales[..., :1] + self.scales[..., 1:]).flatten(1)

    def save(self, path: Path) -> None:
        parts = vars(self) | {"levels": self.levels.to(torch.int8)}
        save_file({name: part.cpu().contiguous() for name, part in parts.items()}, path)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        return cls(
            **{name: x.to(device, torch.float32, copy=True) for name, x in load_file(path).items()}
        )


@dataclass(frozen=True)
class Fields:
    """What the stored blocks hold, one to a row, under ggml's names. All are bytes."""

    q: Tensor  # each weight's place among the levels
    d: Tensor  # the scale, or its unit, in fp16
    m: Tensor  # the offset, or its unit, in fp16
    sc: Tensor  # in a K type, each scale's place among the multiples
    mn: Tensor  # and each offset, in negative units


@dataclass(frozen=True)
class Grid:
    levels: Sequence[int]  # those that start at 0 come with an offset
    layout: Callable[[Fields], list[Tensor]]
    block: int = 32
    multiples: range | None = None  # of the unit, in a K type
    needs_training: bool = False  # rounding alone leaves nothing of a model

    @property
    def has_offset(self) -> bool:
        return self.levels[0] == 0

    @property
    def stored_block(self) -> int:
        """A row's length must be a multiple of this."""
        return SUPER_BLOCK if self.multiples else self.block

    def nearest(self, steps: Tensor) -> Tensor:
        if isinstance(self.levels, range):
            return steps.round().clamp_(self.levels[0], self.levels[-1])
        return steps.new_tensor(self.levels)[self._places(steps)]

    def encode(self, rounded: Rounded) -> Tensor:
        """[rows, bytes]"""
        per_stored = self.stored_block // self.block
        scales = rounded.scales.reshape(-1, per_stored, 2)
        stored = scales[:, :1]
        counts = torch.zeros_like(scales)
        if self.multiples:
            stored = rounded.units.reshape(-1, per_stored, 2)[:, :1]
            counts = (scales / stored).round()
        d, m = (part.half().contiguous().view(torch.uint8) for part in stored.unbind(2))
        lowest = self.multiples[0] if self.multiples else 0
        q, sc, mn = (
            part.to(torch.uint8).reshape(len(scales), -1)
            for part in (self._places(rounded.levels), counts[..., 0] - lowest, -counts[..., 1])
        )
        return torch.cat(self.layout(Fields(q, d, m, sc, mn)), 1).view(len(rounded.levels), -1)

    def _places(self, steps: Tensor) -> Tensor:
        if isinstance(self.levels, range):
            return self.nearest(steps) - self.levels[0]
        levels = steps.new_tensor(self.levels)
        return torch.bucketize(steps.contiguous(), (levels[1:] + levels[:-1]) / 2)


def _bits(values: Tensor, count: int, stride: int) -> Tensor:
    """The low `count` bits of each value. Those that share a byte lie `stride` values apart."""
    parts = (values & (2**count - 1)).unflatten(1, (-1, 8 // count, stride))
    shifts = torch.arange(0, 8, count, dtype=torch.uint8, device=values.device)
    return (parts << shifts[:, None]).sum(2, dtype=torch.uint8).flatten(1)


def _six_bit_pairs(f: Fields) -> Tensor:
    """Eight scales and eight offsets in twelve bytes, as Q4_K and Q5_K keep them."""
    firsts = [part[:, :4] | (part[:, 4:] >> 4 << 6) for part in (f.sc, f.mn)]
    return torch.cat([*firsts, f.sc[:, 4:] & 15 | f.mn[:, 4:] << 4], 1)


_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

GRIDS = {
    "Q1_0": Grid((-1, 1), lambda f: [f.d, _bits(f.q, 1, 1)], 128, needs_training=True),
    "Q2_0": Grid(range(-1, 3), lambda f: [f.d, _bits(f.q, 2, 1)], 64, needs_training=True),
    "Q4_0": Grid(range(-8, 8), lambda f: [f.d, _bits(f.q, 4, 16)]),
    "Q4_1": Grid(range(16), lambda f: [f.d, f.m, _bits(f.q, 4, 16)]),
    "Q5_0": Grid(range(-16, 16), lambda f: [f.d, _bits(f.q >> 4, 1, 1), _bits(f.q, 4, 16)]),
    "Q5_1": Grid(range(32), lambda f: [f.d, f.m, _bits(f.q >> 4, 1, 1), _bits(f.q, 4, 16)]),
    # A byte could hold -128 too, but ggml's dot products cannot negate it.
    "Q8_0": Grid(range(-127, 128), lambda f: [f.d, f.q - 127]),
    "IQ4_NL": Grid(_UNEVEN, lambda f: [f.d, _bits(f.q, 4, 16)]),
    "IQ4_XS": Grid(
        _UNEVEN,
        lambda f: [f.d, _bits(f.sc >> 4, 2, 1), _bits(f.sc, 4, 1), _bits(f.q, 4, 16)],
        multiples=range(-32, 32),
    ),
    "Q2_K": Grid(
        range(4),
        lambda f: [f.sc | f.mn << 4, _bits(f.q, 2, 32), f.d, f.m],
        block=16,
        multiples=range(16),
    ),
    "Q3_K": Grid(
        range(-4, 4),
        lambda f: [
            *(_bits(f.q >> 2, 1, 32), _bits(f.q, 2, 32)),
            *(_bits(f.sc, 4, 8), _bits(f.sc >> 4, 2, 4), f.d),
        ],
        block=16,
        multiples=range(-32, 32),
    ),
    "Q4_K": Grid(
        range(16),
        lambda f: [f.d, f.m, _six_bit_pairs(f), _bits(f.q, 4, 32)],
        multiples=range(64),
    ),
    "Q5_K": Grid(
        range(32),
        lambda f: [f.d, f.m, _six_bit_pairs(f), _bits(f.q >> 4, 1, 32), _bits(f.q, 4, 32)],
        multiples=range(64),
    ),
    "Q6_K": Grid(
        range(-32, 32),
        lambda f: [_bits(f.q, 4, 64), _bits(f.q >> 4, 2, 32), f.sc - 128, f.d],
        block=16,
        multiples=range(-128, 128),
    ),
}
