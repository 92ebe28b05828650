"""The output head and the loss in one step, so that the full logits never exist."""

from typing import Any

import torch
from torch import Tensor

from cogexp.training.fast.matmul import add_weight_gradient, compute_dtype, project

_LOGITS_PER_CHUNK = 2**24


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
        grad_hidden, grad_weight, grad_bias = ctx.grads = [
            torch.zeros_like(tensor) if tensor is not None and needed and gradients_wanted else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        weight = weight.to(hidden.dtype)
        loss = torch.zeros((), device=hidden.device)
        chunks = min(len(labels), -(-len(labels) * len(weight) // _LOGITS_PER_CHUNK))
        for rows in torch.arange(len(labels), device=hidden.device).tensor_split(chunks):
            part, right = hidden[rows], labels[rows, None]
            logits = project(part, weight).float()
            if bias is not None:
                logits += bias
            log_probs = torch.log_softmax(logits, -1, out=logits)
            picked = log_probs.gather(1, right)
            loss -= picked.sum()
            if not gradients_wanted:
                continue
            # The gradient of cross-entropy: the probabilities, less one at the label.
            grad = log_probs.exp_().scatter_(1, right, picked.expm1()).mul_(scale).to(part.dtype)
            if grad_hidden is not None:
                grad_hidden[rows] = project(grad, weight.mT)
            if grad_weight is not None:
                add_weight_gradient(grad_weight, grad, part)
            if grad_bias is not None:
                grad_bias += grad.sum(0)
        return loss * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads, ctx.grads = ctx.grads, None
        return *(None if part is None else part.mul_(grad) for part in grads), None, None, None
