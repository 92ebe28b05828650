"""Matrix products through the fastest library that this processor has."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def prefers_onednn() -> bool:
    """torch multiplies fp32 with MKL, which leaves AVX-512 unused on AMD's processors.

    The choice goes by the processor and not by a timing, so that a resumed run rounds alike.
    """
    capabilities = torch.cpu.get_capabilities()
    return (
        torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and "AMD" in capabilities.get("cpu_name", "")
        and bool(capabilities.get("avx512_f"))
    )


def project(rows: Tensor, weight: Tensor) -> Tensor:
    """rows @ weight.T, outside autograd."""
    if rows.is_cpu and rows.dtype == weight.dtype == torch.float32 and prefers_onednn():
        # oneDNN takes a matrix or its transpose, and crawls on any other strides.
        weight = weight if weight.mT.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return rows @ weight.mT


def weight_gradient(grad: Tensor, rows: Tensor) -> Tensor:
    """grad.T @ rows"""
    return project(grad.flatten(0, -2).mT, rows.flatten(0, -2).mT)


def add_weight_gradient(total: Tensor | None, grad: Tensor, rows: Tensor) -> Tensor:
    """total + grad.T @ rows in fp32, with no temporary of that size where the types allow it."""
    if total is None:
        return weight_gradient(grad, rows).float()
    if total.dtype == grad.dtype:
        return total.addmm_(grad.mT, rows)
    return total.add_(weight_gradient(grad, rows))


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which autocast would multiply `tensor`."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = compute_dtype(rows)
    output = _Linear.apply(rows.to(dtype), weight)
    return output if bias is None else output + bias.to(dtype)


class _Linear(torch.autograd.Function):
    """Unlike autocast, this keeps no 16-bit copy of the weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return project(rows, weight.to(rows.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        rows, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_rows = project(grad, weight.to(grad.dtype).mT) if ctx.needs_input_grad[0] else None
        return grad_rows, None if rows is None else weight_gradient(grad, rows)
