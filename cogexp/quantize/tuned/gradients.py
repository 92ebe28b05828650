"""How much an error at each matrix's outputs would change the model's predictions.

The logits get a random gradient whose covariance is the curvature of the KL divergence. Carried
back to any output, it gives a gradient g such that an error e there costs about (g·e)² / 2.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from cogexp import console
from cogexp.models.families import ATTENTION
from cogexp.quantize.tuned.moments import Moments, damped
from cogexp.quantize.tuned.network import EMBEDDINGS, HEAD, Batch, Matrix, Network, Sublayer

_LOGITS_AT_ONCE = 2**23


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
