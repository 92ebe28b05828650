"""Second moments of a matrix's inputs, and the change that makes up for errors before it."""

import torch
from torch import Tensor

from cogexp.compute.matmul import weight_gradient
from cogexp.errors import ModelError

_STRIP = 192


class Moments:
    """The sum of x xᵀ over tokens."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)
        self.tokens = 0

    def add(self, rows: Tensor) -> None:
        for start in range(0, rows.shape[1], _STRIP):  # the lower triangle would be the same again
            strip = slice(start, start + _STRIP)
            weight_gradient(rows[:, strip], rows[:, start:], self._upper[strip, start:])
        self.tokens += len(rows)

    def total(self) -> Tensor:
        if not self._upper.isfinite().all():
            raise ModelError(
                "The model's activations overflow on the calibration data, so it cannot be tuned. "
                "If it was just trained, lower optimizer.lr."
            )
        return self._upper.triu() + self._upper.triu(1).mT


def damped(moments: Tensor, tokens: int) -> Tensor:
    """Moments of inputs, drawn towards the identity: the fewer the tokens, the further.

    The median sets the scale. A few inputs are thousands of times the rest, and rule the mean.
    """
    size = moments.diagonal()
    typical = torch.maximum(size.median(), 1e-4 * size.mean())
    if typical == 0:
        return torch.eye(len(size), device=size.device)
    return moments + torch.diag(max(0.01, 1.5 * len(size) / tokens) * typical + 1e-4 * size)


class Drift:
    """How a matrix's outputs in the model rounded so far miss those in the exact model.

    The part of that miss which is linear in the inputs can be cancelled by changing the weights.
    A plain fit would also learn the calibration tokens by heart, layer after layer. So two halves
    of the tokens are summed apart, and the fit is followed as far as they agree on it.
    """

    def __init__(self, inputs: int, targets: int, device: torch.device) -> None:
        self._moments = [Moments(inputs, device) for _ in range(2)]
        self._crossed = torch.zeros(2, inputs, targets, device=device)
        self._batches = 0

    def add(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> None:
        """`inputs` and `targets` are [tokens, width], and `weights` is [tokens, 1].

        The products are taken in the type of `inputs`.
        """
        half, self._batches = self._batches % 2, self._batches + 1
        root = weights.sqrt().to(inputs.dtype)
        inputs = inputs * root
        self._moments[half].add(inputs)
        weight_gradient(inputs, targets.to(inputs.dtype) * root, self._crossed[half])

    def close(self) -> None:
        first, second = (half.total() for half in self._moments)
        self.inputs = damped(first + second, sum(half.tokens for half in self._moments))
        sizes, directions = torch.linalg.eigh(self.inputs)
        self._whiten = directions * sizes.clamp(min=1e-7 * sizes[-1]).rsqrt()

    def for_inputs(self, weight: Tensor, outputs: Tensor | None) -> Tensor:
        """The weights to aim at, where the targets were the exact inputs less the actual ones."""
        return self._aim(weight, self._crossed @ weight.mT, outputs)

    def for_outputs(self, weight: Tensor, outputs: Tensor | None) -> Tensor:
        """The same, where the targets were the wanted outputs less the actual ones."""
        return self._aim(weight, self._crossed, outputs)

    def _aim(self, weight: Tensor, misses: Tensor, outputs: Tensor | None) -> Tensor:
        first, second = self._whiten.mT @ misses  # each [directions, outputs]
        fit, noise = first + second, first - second
        fit_size, noise_size = (
            (part * (part if outputs is None else part @ outputs)).sum(1, keepdim=True)
            for part in (fit, noise)
        )
        trust = torch.where(fit_size > noise_size, 1 - noise_size / fit_size, 0)
        return weight + (self._whiten @ (trust * fit)).mT
