"""Leaner forms of common layers, swapped in for the length of a pass.

On a processor, each pass over an activation costs time and each saved one costs memory.
These forms compute the same values with fewer of both.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cogexp.training.fast.matmul import linear

Forward = Callable[..., Tensor]

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


def lean_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    """A replacement for each module that has one. Subclasses have none: they may differ."""
    forwards: dict[nn.Module, Forward] = {}
    for module in model.modules():
        kind = type(module)
        name = kind.__name__ if kind.__module__.startswith("transformers.") else None
        if "forward" in vars(module):  # already replaced, by a hook of someone else's
            continue
        if kind is nn.Linear:
            forwards[module] = partial(_linear, module)
        elif name == "Conv1D":  # GPT-2's linear layer, stored transposed
            forwards[module] = partial(_transposed_linear, module)
        elif name in [f"{family}RMSNorm" for family in _FAMILIES]:
            forwards[module] = partial(_rms_norm, module)
        elif name in [f"{family}MLP" for family in _FAMILIES] and _has_silu(module):
            forwards[module] = partial(_gated_mlp, module)
    return forwards


@contextmanager
def swapped(forwards: dict[nn.Module, Forward]) -> Iterator[None]:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def only_at(places: Tensor, forward: Forward, hidden: Tensor) -> Tensor:
    """Run a token-wise layer at some places of the row, and give zeros at the others."""
    part = forward(hidden.index_select(1, places))
    return part.new_zeros(*hidden.shape[:2], part.shape[2]).index_copy(1, places, part)


def _has_silu(module: Any) -> bool:
    return module.config.hidden_act in ("silu", "swish")


def _linear(module: Any, rows: Tensor) -> Tensor:
    return linear(rows, module.weight, module.bias)


def _transposed_linear(module: Any, rows: Tensor) -> Tensor:
    return linear(rows, module.weight.mT, module.bias)


def _rms_norm(module: Any, hidden: Tensor) -> Tensor:
    return _RmsNorm.apply(hidden, module.weight, module.variance_epsilon)


def _gated_mlp(module: Any, hidden: Tensor) -> Tensor:
    return module.down_proj(_SiluGate.apply(module.gate_proj(hidden), module.up_proj(hidden)))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = norm.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight).to(torch.result_type(hidden, weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden, weight, scale = ctx.saved_tensors
        normed = hidden * scale
        product = grad * normed
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (product @ weight.float()).unsqueeze(-1).div_(-hidden.shape[-1])
        return normed.mul_(along).addcmul_(grad, weight).mul_(scale), grad_weight, None


class _SiluGate(torch.autograd.Function):
    """silu(gate) * up"""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), nn.functional.silu(gate).mul_(grad)
