"""The output head and the loss in one step, so that the full logits never exist."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cogexp.compute import kernels
from cogexp.compute.matmul import compute_dtype, project, weight_gradient
from cogexp.training.losses import OnLogProbs

_CHUNK_BYTES = 2**26
_CACHED_LOGITS = 2**19  # the softmax's several passes then stay in a processor's cache


@dataclass
class HeadOutput:
    hidden: Tensor  # [trained, width]
    head: torch.nn.Linear
    labels: Tensor
    own_loss: Tensor | None = None

    def total(self, tokens: Tensor, loss: OnLogProbs, scale: float, whole: bool = False) -> Tensor:
        hidden, head = self.hidden.to(compute_dtype(self.hidden)), self.head
        chunks = [slice(None)] if whole else _chunks(hidden, head.weight)
        with torch.autocast(hidden.device.type, enabled=False):
            wanted = torch.is_grad_enabled()
            return _HeadLoss.apply(
                hidden, head.weight, head.bias, tokens, loss, chunks, scale, wanted
            )

    def log_probs(self) -> Iterator[Tensor]:
        hidden = self.hidden.detach().to(compute_dtype(self.hidden))
        weight = self.head.weight.detach()
        for rows in _chunks(hidden, weight):
            yield _logits(hidden[rows], weight, self.head.bias).log_softmax(-1, dtype=torch.float32)


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    count = math.ceil(len(hidden) * len(weight) * hidden.element_size() / _CHUNK_BYTES)
    size = math.ceil(len(hidden) / count)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = project(hidden, weight)
    return logits if bias is None else logits.add_(bias.detach())


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, in the forward pass.

    `scale` comes in here, not afterwards, so that fp16 loss scaling protects these gradients too.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        loss: OnLogProbs,
        chunks: list[slice],
        scale: float,
        gradients_wanted: bool,
    ) -> Tensor:
        wants_hidden, wants_weight, wants_bias = (
            gradients_wanted and needed for needed in ctx.needs_input_grad[:3]
        )
        grad_hidden: list[Tensor] = []
        grad_weight: Tensor | None = None
        grad_bias: Any = 0
        weight = weight if hidden.is_cpu else weight.to(hidden.dtype)
        total = torch.zeros((), device=hidden.device)
        for rows in chunks:
            grad = _logits(hidden[rows], weight, bias)
            picked = grad.gather(1, tokens[rows]).float() - _softmax_in_place(grad)
            with torch.set_grad_enabled(gradients_wanted):
                part = loss(picked.requires_grad_(), rows) * scale
            total += part
            if not gradients_wanted:
                continue
            # Through the log-softmax: each picked token's own slope, less their sum times p.
            (slopes,) = torch.autograd.grad(part, picked)
            shared = slopes.sum(1, keepdim=True)
            grad.mul_(-shared.to(grad.dtype))
            grad.scatter_(1, tokens[rows], (slopes - shared * picked.exp()).to(grad.dtype))
            if wants_hidden:
                grad_hidden.append(project(grad, weight.mT))
            if wants_weight:
                grad_weight = weight_gradient(grad, hidden[rows], grad_weight)
            if wants_bias:
                grad_bias += grad.sum(0, dtype=torch.float32)
        ctx.grads = (
            torch.cat(grad_hidden) if wants_hidden else None,
            grad_weight,
            grad_bias if wants_bias else None,
        )
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads, ctx.grads = ctx.grads, None
        if not (grad.is_cpu and grad == 1):  # looking would make a GPU wait
            grads = [None if part is None else part.mul_(grad) for part in grads]
        return *grads, *[None] * 5


def _softmax_in_place(logits: Tensor) -> Tensor:
    """Gives each row's log-sum-exp, as [rows, 1]."""
    totals = torch.empty(len(logits), 1, device=logits.device)
    if kernels.suit(logits):
        kernels.call("softmax", *logits.shape, logits, totals)
        return totals
    rows = max(_CACHED_LOGITS // logits.shape[1], 1) if logits.is_cpu else len(logits)
    for part, total in zip(logits.split(rows), totals.split(rows), strict=True):
        exact = part.float()
        top = exact.amax(1, keepdim=True)
        mass = exact.sub_(top).exp_().sum(1, keepdim=True)
        part.copy_(exact.div_(mass))
        total.copy_(top + mass.log())
    return totals
