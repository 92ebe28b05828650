"""Leaner forms of common layers, swapped in for the length of a pass.

On a processor, each pass over an activation costs time and each saved one costs memory.
These forms compute the same values with fewer of both.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from cogexp.models.compute.attention import Layout
from cogexp.models.compute.matmul import compute_dtype, linear, project, weight_gradient
from cogexp.models.families import MLP, family_of

Forward = Callable[..., Tensor]


def lean_forwards(model: Any, device: torch.device) -> dict[nn.Module, Forward]:
    """A replacement for each module that has one. Subclasses have none: they may differ."""
    forwards: dict[nn.Module, Forward] = {}
    family = family_of(model.config)
    llama_like = family is not None and family.llama_like
    if device.type != "cpu":
        # A GPU waits for Python, so what counts there is the number of calls.
        norms = (x for x in model.modules() if type(x).__name__.endswith("RMSNorm"))
        wanted = llama_like and device.type == "cuda"
        return {x: partial(_one_call_norm, x) for x in norms if wanted and "forward" not in vars(x)}
    for module in model.modules():
        kind = type(module)
        name = kind.__name__ if kind.__module__.startswith("transformers.") else None
        if "forward" in vars(module):  # already replaced, by a hook of someone else's
            continue
        if kind is nn.Linear:
            forwards[module] = partial(_linear, module)
        elif _is_simple_lora(module):
            forwards[module] = partial(_lora_linear, module)
        elif name == "Conv1D":  # GPT-2's linear layer, stored transposed
            forwards[module] = partial(_transposed_linear, module)
        elif llama_like and name and name.endswith("RMSNorm"):
            forwards[module] = partial(rms_norm, module)
    if family and llama_like and getattr(model.config, "hidden_act", "silu") in ("silu", "swish"):
        for part in family.parts(model):
            body, *matrices = map(model.get_submodule, (part.body, *part.readers, part.writer))
            if part.kind == MLP and "forward" not in vars(body):
                forwards[body] = partial(gated_mlp, matrices[:-1], matrices[-1])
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


def _is_simple_lora(module: Any) -> bool:
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    names = module.active_adapters
    if module.merged or module.disable_adapters or module.lora_variant or len(names) != 1:
        return False
    return names[0] in module.lora_B and module.lora_B[names[0]].bias is None


def _lora_linear(module: Any, rows: Tensor) -> Tensor:
    """Scales the narrow product, not the wide one, and adds in the same step as it widens."""
    (name,) = module.active_adapters
    flat, dtype = rows.flatten(0, -2), compute_dtype(rows)
    narrow = module.lora_dropout[name](flat).to(dtype) @ module.lora_A[name].weight.to(dtype).mT
    output, widen = module.base_layer(flat), module.lora_B[name].weight.to(dtype).mT
    return output.addmm_(narrow * module.scaling[name], widen).unflatten(0, rows.shape[:-1])


def _linear(module: Any, rows: Tensor) -> Tensor:
    return linear(rows, module.weight, module.bias)


def _transposed_linear(module: Any, rows: Tensor) -> Tensor:
    return linear(rows, module.weight.mT, module.bias)


def rms_norm(module: Any, hidden: Tensor) -> Tensor:
    return _RmsNorm.apply(hidden, module.weight, module.variance_epsilon, compute_dtype(hidden))


def _one_call_norm(module: Any, hidden: Tensor) -> Tensor:
    weight, dtype = module.weight.to(hidden.dtype), compute_dtype(hidden)
    return nn.functional.rms_norm(hidden, weight.shape, weight, module.variance_epsilon).to(dtype)


def gated_mlp(readers: Sequence[nn.Module], down: Any, hidden: Tensor) -> Tensor:
    outputs = [reader(hidden) for reader in readers]
    gate, up = outputs if outputs[1:] else outputs[0].chunk(2, -1)
    if type(down) is nn.Linear and down.bias is None:
        return _SiluGate.apply(gate, up, down.weight)
    return down(_SiluGate.apply(gate, up, None))


def packed_convolution(module: Any, hidden: Tensor, layout: Layout) -> Tensor:
    """LFM2's short convolution over a packed row [1, tokens, width].

    A token's neighbours may be of other examples, so each tap reads one step further up its own.
    """
    before, after, signal = module.in_proj(hidden)[0].chunk(3, -1)
    taps = module.conv.weight[:, 0].mT.flip(0).contiguous()  # the token's own first
    earlier = before * signal
    mixed = earlier * taps[0]
    for tap in taps[1:]:
        earlier = nn.functional.pad(earlier, (0, 0, 1, 0)).index_select(0, layout.parents + 1)
        mixed = mixed + earlier * tap
    if module.conv.bias is not None:
        mixed = mixed + module.conv.bias
    return module.out_proj((after * mixed)[None])


def _rotary(usual: Callable[..., Any], query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    turns_all = cos.shape[-1] == query.shape[-1]
    if turns_all and query.is_cuda:
        # A roll in place of two slices, whose backward passes would each fill a tensor.
        half, cos, sin = query.shape[-1] // 2, cos[:, None], sin[:, None]
        signed = torch.cat([-sin[..., :half], sin[..., half:]], -1)
        return [torch.addcmul(x * cos, x.roll(half, -1), signed) for x in (query, key)]
    if turns_all and query.is_cpu and query.dtype == torch.bfloat16:
        return [_Rotate.apply(x, cos, sin) for x in (query, key)]
    return usual(query, key, cos, sin)


def lean_rotary(model: Any) -> AbstractContextManager[Any]:
    """transformers turns queries and keys in a dozen passes, by a function in the model's file."""
    family, source = family_of(model.config), sys.modules[type(model).__module__]
    if not (family and family.llama_like):
        return nullcontext()
    return patch.object(
        source, "apply_rotary_pos_emb", partial(_rotary, source.apply_rotary_pos_emb)
    )


class _Rotate(torch.autograd.Function):
    """The rotary embedding of [rows, heads, tokens, width]. Its gradient is the opposite turn."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        cos, sin = ctx.saved_tensors
        return _turned(grad, cos, sin, -1), None, None


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    by_token, half = heads.transpose(1, 2).float(), heads.shape[-1] // 2
    output, sin = by_token * cos[:, :, None], sin[:, :, None, :half]
    output[..., :half].addcmul_(by_token[..., half:], sin, value=-direction)
    output[..., half:].addcmul_(by_token[..., :half], sin, value=direction)
    return output.to(heads.dtype).transpose(1, 2)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float, dtype: Any) -> Tensor:
        norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = norm.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden, weight, scale = ctx.saved_tensors
        normed, grad = hidden * scale, grad.float()
        product = grad * normed
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (product @ weight.float()).unsqueeze(-1).div_(-hidden.shape[-1])
        return normed.mul_(along).addcmul_(grad, weight).mul_(scale), grad_weight, None, None


class _SiluGate(torch.autograd.Function):
    """silu(gate) * up, then through `weight` if there is one. The product is never saved."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        product = nn.functional.silu(gate).mul_(up)
        return product if weight is None else project(product, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gate, up, weight = ctx.saved_tensors
        active, grad_weight = nn.functional.silu(gate), None
        if weight is not None:
            grad = grad.contiguous()
            if ctx.needs_input_grad[2]:
                grad_weight = weight_gradient(grad, active * up)
            grad = project(grad, weight.mT)
        grad_gate = grad * up
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, active.mul_(grad), grad_weight
