"""What an error in a matrix costs: the moments of its inputs, and the weight of its outputs.

The logits get a random gradient whose covariance is the curvature of the KL divergence. Carried
back to any output, it gives a gradient g such that an error e there costs about (g·e)² / 2.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from cogexp.core import console
from cogexp.core.errors import ModelError
from cogexp.making.quantize.tuned.network import EMBEDDINGS, HEAD, Batch, Matrix, Network, Sublayer
from cogexp.models.compute.matmul import weight_gradient
from cogexp.models.families import ATTENTION

_STRIP = 192

_LOGITS_AT_ONCE = 2**23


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


@dataclass(frozen=True)
class Seen:
    """A matrix's inputs and the gradients at its outputs, each [tokens, width] for each batch."""

    matrix: Matrix
    inputs: list[Tensor]
    gradients: list[Tensor]


class Backward:
    """A forward and a backward pass over all batches, with one sublayer loaded at a time."""

    def __init__(self, network: Network, batches: list[Batch]) -> None:
        self.network, self.batches = network, batches
        self.predictions = sum(len(batch.predictors) for batch in batches)
        width = network.embeddings.weight.shape[1]
        self._at_head, self._at_embeddings = (Moments(width, network.device) for _ in range(2))
        self._random = torch.Generator(network.device).manual_seed(0)

    def sublayers(self) -> Iterator[tuple[Sublayer, list[Seen]]]:
        """From the last to the first."""
        network, batches = self.network, self.batches
        hidden = [network.enter(batch) for batch in batches]
        kept = []
        with console.progress("Measuring sensitivity", 3 * len(network.sublayers), "step") as bar:
            for part in map(network.load, network.sublayers):
                kept.append([rows.to("cpu", torch.bfloat16) for rows in hidden])
                hidden = [part(*pair) for pair in zip(hidden, batches, strict=True)]
                bar.update()
            head = network.load(network.head)
            carried = [self._probe(head, *pair) for pair in zip(hidden, batches, strict=True)]
            for part in map(network.load, reversed(network.sublayers)):
                seen = [Seen(matrix, [], []) for matrix in (*part.readers, part.writer)]
                carried = [
                    _carry_back(part, rows.to(network.device, torch.float32), batch, grad, seen)
                    for rows, batch, grad in zip(kept.pop(), batches, carried, strict=True)
                ]
                yield part, seen
                bar.update(2)
        for grad in carried:
            self._at_embeddings.add(grad * network.multipliers.embedding)

    def tables(self) -> dict[str, Tensor]:
        """Once the sublayers are through: moments H such that a row's error e costs e H eᵀ."""
        found = {EMBEDDINGS: self._at_embeddings.total(), HEAD: self._at_head.total()}
        if self.network.tied:
            found[EMBEDDINGS] += found.pop(HEAD)
        return {name: damped(total, self.predictions) for name, total in found.items()}

    @torch.enable_grad()
    def _probe(self, head: Matrix, hidden: Tensor, batch: Batch) -> Tensor:
        grad = torch.zeros_like(hidden)
        for places in batch.predictors.split(max(_LOGITS_AT_ONCE // len(head.weight), 1)):
            rows = hidden[places].requires_grad_()
            normed = self.network.final_norm(rows)
            logits = self.network.logits(normed.to(self.network.hardware.dtype), head)
            chances = logits.detach().softmax(-1)
            doubt = 1 - torch.linalg.vector_norm(chances, dim=-1, keepdim=True).square()
            self._at_head.add(
                normed.detach() * self.network.multipliers.logits * doubt.clamp(min=0).sqrt()
            )
            probe = torch.empty_like(chances).normal_(generator=self._random).mul_(chances.sqrt())
            probe.addcmul_(chances, probe.sum(-1, keepdim=True), value=-1)
            grad[places] = torch.autograd.grad(logits, rows, probe)[0]
        return grad


@torch.enable_grad()
def _carry_back(
    part: Sublayer, hidden: Tensor, batch: Batch, grad: Tensor, seen: list[Seen]
) -> Tensor:
    calls: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}
    hooks = [
        item.matrix.register_forward_hook(lambda own, x, y: calls.update({own: (x[0], y)}))
        for item in seen
    ]
    output = part(hidden.requires_grad_(), batch)
    for hook in hooks:
        hook.remove()
    outputs = [calls[item.matrix][1] for item in seen]
    *grads, earlier = torch.autograd.grad(output, [*outputs, hidden], grad)
    for item, found in zip(seen, grads, strict=True):
        item.inputs.append(calls[item.matrix][0].detach().flatten(0, -2))
        item.gradients.append(found.flatten(0, -2))
    return earlier


def output_moments(part: Sublayer, seen: Seen) -> Tensor | None:
    """G, or None for readers outside attention: their outputs are gated, and hardly interact."""
    if part.kind != ATTENTION and seen.matrix is not part.writer:
        return None
    moments = Moments(len(seen.matrix.weight), seen.matrix.weight.device)
    for grad in seen.gradients:
        # A few tokens have very large gradients, and would otherwise be the whole sample.
        moments.add(grad * torch.linalg.vector_norm(grad, dim=1, keepdim=True).add(1e-30).rsqrt())
    total = moments.total()
    size = total.diagonal()
    if not size.any():
        return None
    damping = (0.05 + 2 * len(size) / moments.tokens) * size + 1e-3 * size.mean()
    return (total + torch.diag(damping)) / size.mean()


def save_sensitivity(network: Network, batches: list[Batch], folder: Path) -> None:
    """Moments for each matrix: G for those in sublayers, and H for the embeddings and the head."""

    def save(name: str, moments: Tensor | None) -> None:
        if moments is not None:
            save_file({"moments": moments.cpu().contiguous()}, folder / f"{name}.safetensors")

    backward = Backward(network, batches)
    for part, seen in backward.sublayers():
        for item in seen:
            save(item.matrix.name, output_moments(part, item))
    for name, moments in backward.tables().items():
        save(name, moments)


def read_sensitivity(folder: Path, matrix: Matrix) -> Tensor | None:
    path = folder / f"{matrix.name}.safetensors"
    return load_file(path)["moments"].to(matrix.weight.device) if path.exists() else None
