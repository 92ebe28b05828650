"""An optimizer that never leaves the grid, so that the training loop need know nothing of it.

The model's weights are always exactly what the file would hold. Behind each integer lies a latent
real number, which gathers the gradients as if rounding were not there (straight-through).
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cogexp.compute.grids import Grid, Rounded

_SMALLEST_FP16 = 2.0**-24


@dataclass(frozen=True)
class Rates:
    """How far Adam may move each kind of number in a step."""

    levels: float  # in steps of the grid
    scales: float  # relative
    others: float  # the norms and biases, which the file holds in F32


class OnGrid:
    """One of the file's matrices, as a part of one of the model's weights."""

    def __init__(
        self, weight: Tensor, part: Callable[[Tensor], Tensor], grid: Grid, start: Rounded
    ) -> None:
        """`part` gives a view [outputs, inputs] of the weight, or of its gradient."""
        self.weight, self.part, self.grid = weight, part, grid
        sharing = grid.stored_block // grid.block
        self.levels = start.levels
        scales = start.scales.unflatten(1, (-1, sharing))  # [rows, stored blocks, sharing, 2]
        self._units = (
            start.units.unflatten(1, (-1, sharing))[:, :, :1] if grid.multiples else scales
        )
        self.growth = torch.zeros_like(self._units)  # the logarithm of a factor on each unit
        self.counts = (scales / self._units).round() if grid.multiples else None

    def latents(self) -> list[Tensor]:
        return [self.levels, self.growth, *([] if self.counts is None else [self.counts])]

    def rounded(self) -> Rounded:
        units = (self._units * self.growth.exp()).half().float()
        scales = units
        if self.counts is not None:
            units = units.masked_fill(units == 0, _SMALLEST_FP16)
            scales = self.counts.round() * units
        return Rounded(
            self.grid.nearest(self.levels),
            scales.flatten(1, 2),
            units.expand_as(scales).flatten(1, 2),
        )

    def take_gradients(self) -> None:
        assert self.weight.grad is not None
        now, grad = self.rounded(), self.part(self.weight.grad).unflatten(1, (-1, self.grid.block))
        offsets = grad.sum(-1) * self.grid.has_offset
        slopes = torch.stack([now.levels.mul_(grad).sum(-1), offsets], -1)
        shape = *self.growth.shape[:2], -1, 2
        self.growth.grad = (slopes * now.scales).view(shape).sum(2, keepdim=True)
        if self.counts is not None:
            self.counts.grad = (slopes * now.units).view(shape)
        self.levels.grad = grad.mul_(now.scales[..., :1]).contiguous()

    def settle(self) -> None:
        """Keep the latents within reach of the grid, and give the model what they round to."""
        levels, multiples = self.grid.levels, self.grid.multiples
        self.levels.clamp_(levels[0] - 0.49, levels[-1] + 0.49)
        if multiples and self.counts is not None:
            self.counts[..., 0].clamp_(multiples[0], multiples[-1])
            self.counts[..., 1].clamp_(-multiples[-1], 0)
        self.part(self.weight.data).copy_(self.rounded().values())


class GridAdam(torch.optim.AdamW):
    def __init__(self, matrices: Sequence[OnGrid], others: Sequence[Tensor], rates: Rates) -> None:
        self._matrices = matrices
        by_rate = defaultdict(list, {rates.others: list(others)})  # each group costs a call
        for matrix in matrices:
            grid = matrix.grid
            step = (grid.levels[-1] - grid.levels[0]) / (len(grid.levels) - 1)
            own = (rates.levels * step, rates.scales, rates.levels)
            for latent, rate in zip(matrix.latents(), own, strict=False):
                by_rate[rate].append(latent)
        groups = [{"params": latents, "lr": rate} for rate, latents in by_rate.items()]
        # Gradients in steps of a grid are tiny, and the usual epsilon would drown them.
        super().__init__(groups, betas=(0.9, 0.99), eps=1e-14, weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for matrix in self._matrices:
            matrix.take_gradients()
        super().step()
        for matrix in self._matrices:
            matrix.settle()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad()
        for matrix in self._matrices:
            matrix.weight.grad = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"latents": self._latents()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for latent, saved in zip(self._latents(), state_dict["latents"], strict=True):
            latent.copy_(saved)

    def _latents(self) -> list[Tensor]:
        return [latent for matrix in self._matrices for latent in matrix.latents()]
