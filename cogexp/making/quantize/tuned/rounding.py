"""Rounding a matrix, with scales chosen for each block, so that its errors cancel.

With E the error, H the second moments of the matrix's inputs, and G those of the gradients at its
outputs, the harm is about trace(G E H Eᵀ). Weights are rounded in turn, and each one's error moves
those still to come: along its row by H, as in GPTQ, and down its column by G, as in YAQA.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from cogexp.models.compute import kernels
from cogexp.models.compute.grids import SUPER_BLOCK, Grid, Rounded

_SMALLEST_FP16 = 2.0**-24
# Rounding errors that are passed on widen later blocks a little.
_HEADROOM = 1.05
_SIGNED_TRIALS = 12
# How far inside a block's extremes the outer levels lie, in steps. Every pair is tried.
_INSETS = (-0.15, 0.12, 0.38, 0.65)
_USUAL_INSET = 0.25

# Errors pass between groups of rows, not within one. More groups take more sequential steps.
_ROW_GROUPS = 48
_ROWS_AT_ONCE = 1536  # where rows do not interact: a block's trials then stay in the cache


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


@dataclass(frozen=True)
class _Side:
    """The order of the columns or of the rows, and how errors pass along it."""

    order: Tensor
    passing: Tensor  # [i, j]: the share of i's error that a later j takes
    cost: Tensor  # of a squared error that nothing later can make up for


def round_matrix(
    weight: Tensor, grid: Grid, inputs: Tensor, outputs: Tensor | None = None
) -> Rounded:
    """`weight` is [outputs, inputs]. The moments H and G must be positive definite."""
    # A coarse grid's errors are large, and passing them on in full would widen the blocks.
    noise = 1.5 / len(grid.levels) ** 2
    size = inputs.diagonal()
    blocks = size.view(-1, grid.block)
    within = blocks.argsort(dim=1, descending=True, stable=True)
    among = blocks.sum(1).argsort(descending=True, stable=True)
    order = (among[:, None] * grid.block + within[among]).flatten()
    columns = _side(inputs + torch.diag(noise * size.median().expand_as(size)), order, 1)

    units = shared_units(weight.unflatten(1, (-1, grid.block)), grid)
    if outputs is None:
        parts = zip(weight.split(_ROWS_AT_ONCE), units.split(_ROWS_AT_ONCE), strict=True)
        swept = [_sweep(part[:, order], own[:, among], grid, columns) for part, own in parts]
        levels, scales = map(torch.cat, zip(*swept, strict=True))
    else:
        groups = max(count for count in range(1, _ROW_GROUPS + 1) if len(weight) % count == 0)
        size = outputs.diagonal()
        first = size.argsort(descending=True, stable=True)
        rows = _side(outputs + torch.diag(noise * size), first, len(weight) // groups)
        passing = rows.passing.mT.contiguous().unflatten(0, (groups, -1))
        ordered = _sweep(weight[first][:, order], units[first][:, among], grid, columns, passing)
        levels, scales = (part[first.argsort()] for part in ordered)
    levels = levels[:, order.argsort()].unflatten(1, (-1, grid.block))
    return Rounded(levels, scales[:, among.argsort()], units)


def _side(moments: Tensor, order: Tensor, group: int) -> _Side:
    """Factors the moments as (I + passing) D (I + passing)ᵀ, with D diagonal by groups."""
    backwards = order.flip(0)
    upper = torch.linalg.cholesky(moments[backwards][:, backwards].double()).flip(0, 1)
    by_group = upper.unflatten(1, (-1, group)).transpose(0, 1)  # [groups, all, group]
    unit = by_group @ torch.linalg.inv(_diagonal_blocks(upper, group))
    passing = unit.transpose(0, 1).flatten(1).float()
    _diagonal_blocks(passing, group).zero_()
    return _Side(order, passing, upper.diagonal().square().float())


def _diagonal_blocks(matrix: Tensor, size: int) -> Tensor:
    """A view: [blocks, size, size]"""
    tiles = matrix.unflatten(1, (-1, size)).unflatten(0, (-1, size))
    return tiles.diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _sweep(
    weight: Tensor, units: Tensor, grid: Grid, columns: _Side, from_rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Levels and scales. `from_rows` is [groups, rows of a group, all rows].

    A tile is one group of rows by one block of columns. It waits only for the tiles to its left
    and above it, so all those on an anti-diagonal are rounded together.
    """
    width, groups = grid.block, 1 if from_rows is None else len(from_rows)
    tiles = weight.unflatten(1, (-1, width)).unflatten(0, (groups, -1))
    _, height, blocks, _ = tiles.shape
    units = units.unflatten(0, (groups, -1))
    inside = _diagonal_blocks(columns.passing, width) + torch.eye(width, device=weight.device)
    outside, cost = torch.linalg.inv(inside), columns.cost.view(blocks, width)
    levels, errors = torch.empty_like(tiles), torch.zeros_like(tiles)
    scales = torch.empty_like(units)
    # These two hold the blocks last to first, so that an anti-diagonal is a slice of them.
    from_columns = columns.passing.unflatten(1, (-1, width)).transpose(0, 1).flip(0).contiguous()
    left_over = weight.new_zeros(blocks, groups, height, width)

    for step in range(groups + blocks - 1):
        top, bottom = max(step - blocks + 1, 0), min(step + 1, groups)
        group = torch.arange(top, bottom, device=weight.device)
        block = step - group
        mirrored = slice(blocks - 1 - step + top, blocks - 1 - step + bottom)
        done = (step - top + 1) * width
        passed = along = errors[top:bottom].flatten(2)[..., :done] @ from_columns[mirrored, :done]
        if from_rows is not None:
            above = left_over[mirrored, :bottom].flatten(1, 2)
            passed = along + from_rows[top:bottom, :, : bottom * height] @ above
        exact = tiles[group, :, block]
        aim = exact + passed @ outside[block]
        found, pair = _best_trial(aim, units[group, :, block], grid, inside[block], cost[block])
        error = exact - (found * pair[..., :1] + pair[..., 1:])
        levels[group, :, block], scales[group, :, block] = found, pair
        errors[group, :, block] = error
        left_over[blocks - 1 - block, group] = along + error @ inside[block]
    return levels.flatten(2).flatten(0, 1), scales.flatten(0, 1)


def _best_trial(
    aim: Tensor, units: Tensor, grid: Grid, passing: Tensor, cost: Tensor
) -> tuple[Tensor, Tensor]:
    """Rounds `aim` [tiles, rows, block] under every trial scale, and keeps each row's best.

    A scale that suits the weights as they stand need not suit them once errors have moved them,
    so each trial is carried through.
    """
    scale, offset = trials(aim, units, grid)
    if aim.is_cpu and kernels.available():
        levels, best = kernels.best_trial(aim, scale, offset, grid.levels, passing, cost)
    else:
        levels, best = _carry(aim, scale, offset, grid, passing, cost)
    return levels, torch.cat([scale.gather(-1, best), offset.gather(-1, best)], -1)


def _carry(
    aim: Tensor, scale: Tensor, offset: Tensor, grid: Grid, passing: Tensor, cost: Tensor
) -> tuple[Tensor, Tensor]:
    steps = (aim.permute(2, 0, 1).contiguous()[..., None] - offset) / scale  # [block, tiles, ...]
    moved, levels = steps.clone(), []
    shares = passing.permute(1, 2, 0)[..., None, None]
    for column, (own, now, share) in enumerate(zip(steps, moved, shares, strict=True), 1):
        levels.append(grid.nearest(now))
        now -= levels[-1]
        moved[column:].addcmul_(share[column:], own.sub_(levels[-1]))
    harm = moved.square_().mul_(cost.mT[..., None, None]).sum(0) * scale.square()
    best = harm.argmin(-1, keepdim=True)
    kept = torch.stack(levels, out=steps).gather(-1, best.expand(len(steps), -1, -1, -1))
    return kept[..., 0].permute(1, 2, 0), best


def rounding_noise(weight: Tensor, grid: Grid) -> float:
    """The mean squared error of rounding each block by itself, by which grids can be compared."""
    blocks = weight.unflatten(1, (-1, grid.block))
    scale, offset = (part[..., None] for part in trials(blocks, shared_units(blocks, grid), grid))
    steps = (blocks[:, :, None] - offset) / scale
    return float(((steps - grid.nearest(steps)) * scale).square().mean(-1).amin(-1).mean())
