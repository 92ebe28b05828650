"""The scales and offsets that are worth trying for a block of weights."""

import math

import torch
from torch import Tensor

from cogexp.compute.grids import SUPER_BLOCK, Grid

_SMALLEST_FP16 = 2.0**-24
# Rounding errors that are passed on widen later blocks a little.
_HEADROOM = 1.05
_SIGNED_TRIALS = 12
# How far inside a block's extremes the outer levels lie, in steps. Every pair is tried.
_INSETS = (-0.15, 0.12, 0.38, 0.65)
_USUAL_INSET = 0.25


def shared_units(blocks: Tensor, grid: Grid) -> Tensor:
    """[rows, blocks, 2]. A K type's units are fixed before any of its weights is rounded."""
    if not grid.multiples:
        return blocks.new_ones(*blocks.shape[:2], 2)
    if grid.has_offset:
        inset = blocks.new_tensor([_USUAL_INSET])
        scale, middle = _span(blocks, grid, inset, inset)
        wanted = torch.cat([scale, scale * grid.levels[-1] / 2 - middle], -1)
    else:
        wanted = (blocks.abs().amax(-1, keepdim=True) / -grid.levels[0]).expand(-1, -1, 2)
    sharing = SUPER_BLOCK // grid.block
    largest = wanted.unflatten(1, (-1, sharing)).amax(2).clamp(min=0)
    return _as_fp16(largest * _HEADROOM / grid.multiples[-1]).repeat_interleave(sharing, 1)


def trials(blocks: Tensor, units: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Scales and offsets that the grid can store, each [..., trials]. No scale is zero."""
    if len(grid.levels) == 2:  # only signs are kept
        factors = torch.linspace(0.7, 1.5, _SIGNED_TRIALS, device=blocks.device)
        scale = _as_fp16(blocks.abs().mean(-1, keepdim=True) * factors)
        return scale, torch.zeros_like(scale)
    if not grid.has_offset:
        # The largest weight goes to the longer side, somewhat short of its end or past.
        half = len(grid.levels) / 2
        past = torch.linspace(-0.35 * math.sqrt(half), 1.3, _SIGNED_TRIALS, device=blocks.device)
        peak = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
        scale = _storable(
            peak / (max(grid.levels[0], grid.levels[-1], key=abs) * (1 + past / half)), units, grid
        )
        return scale, torch.zeros_like(scale)
    insets = blocks.new_tensor(_INSETS)
    scale, middle = _span(blocks, grid, *torch.cartesian_prod(insets, insets).unbind(1))
    scale = _storable(scale, units, grid)
    offset = middle - scale * grid.levels[-1] / 2
    if not grid.multiples:
        return scale, offset.half().float()
    unit = units[..., 1:]
    return scale, (offset / unit).round().clamp(-grid.multiples[-1], 0) * unit


def _span(blocks: Tensor, grid: Grid, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
    """The scale, and the middle of the levels."""
    low, high = blocks.aminmax(dim=-1, keepdim=True)
    if grid.multiples:  # its offsets cannot be positive
        low = low.clamp(max=0)
    step = (high - low) / grid.levels[-1]
    low, high = low + below * step, high - above * step
    return (high - low) / grid.levels[-1], (high + low) / 2


def _storable(scale: Tensor, units: Tensor, grid: Grid) -> Tensor:
    if not grid.multiples:
        return _as_fp16(scale)
    count = (scale / units[..., :1]).round().clamp(grid.multiples[0], grid.multiples[-1])
    return count.masked_fill(count == 0, 1) * units[..., :1]


def _as_fp16(scale: Tensor) -> Tensor:
    rounded = scale.half().float()
    return rounded.masked_fill(rounded == 0, _SMALLEST_FP16)
