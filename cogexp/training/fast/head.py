"""The output head and the loss in one step, so that the full logits never exist."""

import math
from typing import Any

import torch
from torch import Tensor

from cogexp.compute.matmul import add_weight_gradient, compute_dtype, project

_CHUNK_BYTES = 2**26
_CACHED_LOGITS = 2**19  # the softmax's several passes then stay in a processor's cache


def head_loss(hidden: Tensor, head: torch.nn.Linear, labels: Tensor, scale: float) -> Tensor:
    """`scale` times the summed cross-entropy of `labels`, given `hidden` [labels, width]."""
    hidden = hidden.to(compute_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        wanted = torch.is_grad_enabled()
        return _HeadLoss.apply(hidden, head.weight, head.bias, labels, scale, wanted)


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
        labels: Tensor,
        scale: float,
        gradients_wanted: bool,
    ) -> Tensor:
        wants_hidden, wants_weight, wants_bias = (
            gradients_wanted and needed for needed in ctx.needs_input_grad[:3]
        )
        grad_hidden: list[Tensor] = []
        grad_weight: Tensor | None = None
        grad_bias: Any = 0
        rounded = weight.to(hidden.dtype)
        loss = torch.zeros((), device=hidden.device)
        chunks = math.ceil(len(labels) * len(weight) * hidden.element_size() / _CHUNK_BYTES)
        chunks = min(chunks, len(labels))
        for part, right in zip(*(x.tensor_split(chunks) for x in (hidden, labels)), strict=True):
            grad = project(part, rounded)
            loss += _loss_leaving_gradient(grad, bias, right, scale if gradients_wanted else None)
            if wants_hidden:
                grad_hidden.append(project(grad, rounded.mT))
            if wants_weight:
                grad_weight = add_weight_gradient(grad_weight, grad, part)
            if wants_bias:
                grad_bias += grad.sum(0, dtype=torch.float32)
        ctx.grads = (
            torch.cat(grad_hidden) if wants_hidden else None,
            grad_weight,
            grad_bias if wants_bias else None,
        )
        return loss * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads, ctx.grads = ctx.grads, None
        return *(None if part is None else part.mul_(grad) for part in grads), None, None, None


def _loss_leaving_gradient(
    logits: Tensor, bias: Tensor | None, labels: Tensor, scale: float | None
) -> Tensor:
    """The summed cross-entropy. Given a `scale`, `logits` becomes that times its gradient."""
    rows = max(_CACHED_LOGITS // logits.shape[1], 1) if logits.is_cpu else len(logits)
    losses = []
    for part, right in zip(logits.split(rows), labels[:, None].split(rows), strict=True):
        exact = part.float() if bias is None else part.float().add_(bias)
        picked = torch.log_softmax(exact, -1, out=exact).gather(1, right)
        losses.append(-picked.sum())
        if scale is not None:  # the probabilities, less one at the label
            part.copy_(exact.exp_().scatter_(1, right, picked.expm1()).mul_(scale))
    return torch.stack(losses).sum()
