"""The kernels as autograd functions, for activations in bf16."""

import math
from typing import Any

import torch
from torch import Tensor

from cogexp.models.compute.kernels import call
from cogexp.models.compute.matmul import project, weight_gradient

TILE = 32  # of the attention kernel: heads are a multiple of this wide, and rows are padded to it


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        hidden, weight = hidden.contiguous(), weight.float()
        ctx.sizes = hidden.numel() // len(weight), len(weight), hidden.dtype == torch.float32
        output, scales = torch.empty_like(hidden, dtype=torch.bfloat16), torch.empty(ctx.sizes[0])
        call("rms_norm", *ctx.sizes, hidden, weight, float(epsilon), output, scales)
        ctx.save_for_backward(hidden, weight, scales)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden, weight, scales = ctx.saved_tensors
        inner, parts = torch.empty_like(hidden), torch.zeros(torch.get_num_threads(), len(weight))
        call("rms_norm_back", *ctx.sizes, hidden, weight, scales, grad.contiguous(), inner, parts)
        return inner, parts.sum(0), None


class SiluGate(torch.autograd.Function):
    """silu(gate) * up, then through `weight` if there is one. The product is never saved."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.sizes = *gate.shape[-2:], gate.stride(-2)
        product = gate.new_empty(gate.shape)
        call("silu_gate", *ctx.sizes, gate, up, product)
        return product if weight is None else project(product, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gate, up, weight = ctx.saved_tensors
        grad = grad.contiguous()
        inner = grad if weight is None else project(grad, weight.mT)
        product = gate.new_empty(gate.shape) if ctx.needs_input_grad[2] else None
        grads = gate.new_empty(gate.shape), gate.new_empty(gate.shape)
        call("silu_gate_back", *ctx.sizes, gate, up, inner, *grads, product)
        return *grads, None if product is None else weight_gradient(grad, product)


class Rotate(torch.autograd.Function):
    """The rotary embedding of `heads` [1, heads, tokens, width]."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos.float().contiguous(), sin.float().contiguous()
        return _turned(heads, ctx.angles[0], ctx.angles[1], 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _turned(grad, ctx.angles[0], ctx.angles[1], -1.0), None, None


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    rows = _by_token(heads)
    output = torch.empty_like(rows)
    call("rotate", *rows.shape, cos.shape[-1], rows, cos, sin, direction, output)
    return output.transpose(0, 1)[None]


def _by_token(heads: Tensor) -> Tensor:
    """[tokens, heads, width], as a projection leaves them."""
    return heads[0].transpose(0, 1).to(torch.bfloat16).contiguous()


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        tree: tuple[Tensor, Tensor],
        scaling: float,
        window: int | None,
    ) -> Tensor:
        q, k, v = map(_by_token, (query, key, value))
        tokens, heads, width = k.shape
        ctx.row = tokens, heads, q.shape[1] // heads, width, window or tokens, float(scaling), *tree
        ctx.save_for_backward(q, k, v)
        output = torch.empty_like(q)
        call("attend", *ctx.row, q, k, v, output)
        return output[None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v = ctx.saved_tensors
        (tokens, heads, width), threads = k.shape, torch.get_num_threads()
        parts = threads // math.gcd(threads, heads)  # so that every thread has equal work
        grad_q, totals = (
            torch.empty_like(q),
            torch.zeros(2, parts, heads, math.ceil(tokens / TILE), width, TILE),
        )
        call("attend_back", *ctx.row, q, k, v, grad.contiguous(), parts, grad_q, *totals)
        grads = grad_q, *totals.sum(1).to(q.dtype).permute(0, 2, 4, 1, 3).flatten(1, 2)[:, :tokens]
        return *(part.transpose(0, 1)[None] for part in grads), None, None, None
