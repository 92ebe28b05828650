"""Matrix products through the fastest library that this processor has."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cogexp.models.compute import kernels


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


@cache
def prefers_kernel() -> bool:
    """With AMX, oneDNN's bf16 products are several times as fast as any in AVX-512."""
    return not torch.cpu.get_capabilities().get("amx_bf16") and kernels.available()


def project(rows: Tensor, weight: Tensor) -> Tensor:
    """rows @ weight.T in the type of `rows`, outside autograd."""
    if _suits_kernel(rows, weight):
        flat = rows.flatten(0, -2)
        # The kernel adds long sums up in parts, which must not be rounded on the way.
        dtype = torch.float32 if flat.shape[1] > kernels.DEPTH else rows.dtype
        output = torch.empty(*rows.shape[:-1], len(weight), dtype=dtype)
        return kernels.multiply(flat, weight, output, add=False).to(rows.dtype)
    weight = _rounded(weight, rows.dtype)
    if rows.is_cpu and rows.dtype == torch.float32 and prefers_onednn():
        # oneDNN takes a matrix or its transpose, and crawls on any other strides.
        weight = weight if weight.mT.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return rows @ weight.mT


def weight_gradient(grad: Tensor, rows: Tensor, total: Tensor | None = None) -> Tensor:
    """grad.T @ rows in fp32, added to `total` if there is one."""
    grad, rows = grad.flatten(0, -2).mT, rows.flatten(0, -2).mT
    if _suits_kernel(grad, rows):
        output = torch.empty(len(grad), len(rows)) if total is None else total
        return kernels.multiply(grad, rows, output, add=total is not None)
    if grad.is_cuda and grad.dtype != torch.float32:  # the sum is never rounded to 16 bits
        product = torch.mm(grad, rows.mT, out_dtype=torch.float32)
        return product if total is None else total.add_(product)
    if total is None:
        return project(grad, rows).float()
    if total.dtype == grad.dtype and not prefers_onednn():
        return total.addmm_(grad, rows.mT)
    return total.add_(project(grad, rows))


def _suits_kernel(rows: Tensor, weight: Tensor) -> bool:
    is_bf16 = rows.is_cpu and rows.dtype == torch.bfloat16 and weight.dtype != torch.float16
    if not (is_bf16 and rows.numel() and prefers_kernel() and 1 in weight.stride()):
        return False
    if rows.stride(-1) == 1:  # it reads two neighbours at a time
        return rows.shape[-1] % 2 == 0 and rows.stride(-2) % 2 == 0
    return rows.dim() == 2 and rows.stride(0) == 1


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which autocast would multiply `tensor`."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


_casts: dict[tuple[int, ...], Tensor] | None = None


@contextmanager
def casting_once() -> Iterator[None]:
    """While no weight changes: each is rounded to 16 bits once, and not for every pass."""
    global _casts
    _casts = {}
    try:
        yield
    finally:
        _casts = None


def _rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if _casts is None or weight.dtype == dtype or not weight.is_leaf:
        return weight.to(dtype)
    if weight.stride(0) < weight.stride(1):  # a weight and its transpose share one copy
        return _rounded(weight.detach().mT, dtype).mT
    key = weight.data_ptr(), *weight.shape, *weight.stride()
    if key not in _casts:
        _casts[key] = weight.detach().to(dtype)
    return _casts[key]


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = compute_dtype(rows)
    output = _Linear.apply(rows.to(dtype), weight)
    return output if bias is None else output + bias.to(dtype)


class _Linear(torch.autograd.Function):
    """Unlike autocast, this keeps no 16-bit copy of the weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return project(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        rows, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_rows = project(grad, weight.mT) if ctx.needs_input_grad[0] else None
        return grad_rows, None if rows is None else weight_gradient(grad, rows)
