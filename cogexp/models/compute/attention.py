"""Attention over a packed row, as an entry in transformers' attention interface."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from cogexp.models.compute import kernels
from cogexp.models.compute.packing import Pack

PACKED = "cogexp_packed"  # the value of `attn_implementation` that selects it

# Small enough that a block's scores stay in the processor's cache, and that little of the work
# above the causal diagonal is done; large enough for efficient matrix products.
_BLOCK_QUERIES = {"cpu": 64, "cuda": 2048, "mps": 512}
_BIAS_ALIGNMENT = 16  # or CUDA's kernel would be given a padded copy, in every layer


@dataclass(frozen=True)
class Block:
    """A stretch of queries, and the only keys that any of them sees."""

    queries: slice
    keys: Tensor  # [keys], places in the row
    first_masked: int  # every query sees the keys before this one
    bias: Tensor  # [queries, 1, keys from first_masked on]: 0, or -inf where hidden


class Layout:
    """Who attends to whom in one pack. Worked out once, and used by every layer."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.pack = pack
        self.device = device
        self.blocks = cache(self._blocks)
        self.masks = cache(self._masks)

    @cached_property
    def parents(self) -> Tensor:
        """For each token, the place of the one before it in its example, or -1."""
        positions = self.pack.positions
        parents = np.where(positions > 0, np.arange(len(positions)) - 1, -1)
        for at in np.flatnonzero((np.diff(positions, prepend=-1) != 1) & (positions > 0)):
            parents[at] = np.flatnonzero(positions[:at] == positions[at] - 1)[-1]
        return torch.from_numpy(parents).to(self.device)

    @cached_property
    def tree(self) -> tuple[Tensor, Tensor]:
        """Ends and positions. A kernel may ask about places up to the next multiple of its tile."""
        ends, positions = (
            torch.from_numpy(np.pad(values, (0, -len(values) % kernels.TILE))).to(
                self.device, torch.int32
            )
            for values in (self.pack.ends, self.pack.positions)
        )
        return ends, positions

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        window: int | None,
        dropout: float,
    ) -> Tensor:
        if not dropout and _suits_kernel(query, value):
            return _KernelAttention.apply(query, key, value, self.tree, scaling, window)
        if query.is_cuda:
            masks = self.masks(window, value.dtype)
            return masked_attention(query, key, value, masks, scaling, dropout)
        with torch.autocast(query.device.type, enabled=False):
            return _BlockAttention.apply(query, key, value, self.blocks(window), scaling, dropout)

    def _blocks(self, window: int | None) -> list[Block]:
        ends, positions = self.pack.ends, self.pack.positions
        blocks = []
        size = _BLOCK_QUERIES[self.device.type]
        for start in range(0, len(ends), size):
            stop = min(start + size, len(ends))
            queries = np.arange(start, stop)[:, None]
            keys = np.flatnonzero(ends[:stop] > start)
            seen = _sees(queries, keys, ends, positions, window)
            keys, seen = keys[seen.any(0)], seen[:, seen.any(0)]
            first_masked = int(seen.all(0).argmin())
            bias = np.where(seen[:, None, first_masked:], np.float32(0), np.float32(-np.inf))
            keys_there, bias_there = (torch.from_numpy(x).to(self.device) for x in (keys, bias))
            blocks.append(Block(slice(start, stop), keys_there, first_masked, bias_there))
        return blocks

    def _masks(self, window: int | None, dtype: torch.dtype) -> list[tuple[Any, Tensor]]:
        """For each stretch of queries, its keys and a bias [queries, keys], made on the device."""
        length, size, masks = len(self.pack.ends), _BLOCK_QUERIES[self.device.type], []
        for start in range(0, length, size):
            stop = min(start + size, length)
            wanted = np.flatnonzero(self.pack.ends[:stop] > start)
            keys = torch.from_numpy(wanted).to(self.device)
            queries = torch.arange(start, stop, device=self.device)[:, None]
            shape = stop - start, len(keys) + -len(keys) % _BIAS_ALIGNMENT
            bias = keys.new_zeros(shape, dtype=dtype)[:, : len(keys)]
            bias.masked_fill_(~_sees(queries, keys, *self.tree, window), -torch.inf)
            is_unbroken = stop - wanted[0] == len(wanted)  # and so needs no copy
            masks.append((slice(int(wanted[0]), stop) if is_unbroken else keys, bias))
        return masks


def _sees(query: Any, key: Any, ends: Any, positions: Any, window: int | None) -> Any:
    seen = (key <= query) & (query < ends[key])
    return seen & (positions[query] - positions[key] < window) if window else seen


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, width]
    key: Tensor,  # [1, key heads, tokens, width]
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_layout: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError("its attention has a soft cap or sinks")
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    return packed_layout.attend(query, key, value, scaling, sliding_window, dropout), None


AttentionInterface.register(PACKED, packed_attention)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """torch's attention, without cuDNN's kernel, which makes a plan for each new length."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, scale=scale
        )


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[tuple[Any, Tensor]],
    scaling: float,
    dropout: float,
) -> Tensor:
    """torch's own kernel, which unlike flex attention is compiled for no shape or precision."""
    group = query.shape[1] // key.shape[1]
    # Under autocast, the rotary embedding leaves queries and keys in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    key, value = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
    parts = [
        attend(own, key[:, :, keys], value[:, :, keys], scaling, bias, dropout).transpose(1, 2)
        for own, (keys, bias) in zip(query.split(len(masks[0][1]), 2), masks, strict=True)
    ]
    return torch.cat(parts, 1) if parts[1:] else parts[0]


def _suits_kernel(query: Tensor, value: Tensor) -> bool:
    fits = query.shape[-1] == value.shape[-1] and value.shape[-1] % kernels.TILE == 0
    return fits and value.is_cpu and value.dtype == torch.bfloat16 and kernels.available()


class _KernelAttention(torch.autograd.Function):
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
        q, k, v = (x[0].transpose(0, 1).bfloat16().contiguous() for x in (query, key, value))
        ctx.save_for_backward(q, k, v)
        ctx.row = kernels.Row(*tree, scaling, window)
        return kernels.attend(ctx.row, q, k, v)[None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v = ctx.saved_tensors
        grads = kernels.attend_back(ctx.row, q, k, v, grad[0].contiguous())
        return *(part.transpose(0, 1)[None] for part in grads), None, None, None


class _BlockAttention(torch.autograd.Function):
    """Attention a block at a time, in fp32. The backward pass computes the weights again.

    Query heads that share a key head are folded into the rows, so keys are never repeated.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: list[Block],
        scaling: float,
        dropout: float,
    ) -> Tensor:
        ctx.dtypes = query.dtype, key.dtype, value.dtype
        # [key heads, tokens, group, width]
        q = _dense(query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2), copy=True)
        q *= scaling
        k, v = _dense(key[0]), _dense(value[0])
        heads, tokens, group, _ = q.shape
        output = value.new_empty(tokens, heads, group, v.shape[-1])
        ctx.kept = []
        for block in blocks:
            weights = _weights(q[:, block.queries], k.index_select(1, block.keys), block)
            if dropout:
                ctx.kept.append(torch.rand_like(weights) >= dropout)
                weights.mul_(ctx.kept[-1]).div_(1 - dropout)
            mixed = weights.bmm(v.index_select(1, block.keys))
            output[block.queries] = mixed.unflatten(1, (-1, group)).transpose(0, 1)
        ctx.save_for_backward(q, k, v)
        ctx.blocks, ctx.scaling, ctx.dropout = blocks, scaling, dropout
        return output.view(1, tokens, heads * group, -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v = ctx.saved_tensors
        heads, _, group, _ = q.shape
        grad = _dense(grad[0].unflatten(1, (heads, group)).transpose(0, 1))
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for index, block in enumerate(ctx.blocks):
            queries, keys = q[:, block.queries], k.index_select(1, block.keys)
            grad_mixed = grad[:, block.queries].flatten(1, 2)
            weights = used = _weights(queries, keys, block)
            grad_weights = grad_mixed.bmm(v.index_select(1, block.keys).mT)
            if ctx.dropout:
                factor = ctx.kept[index] / (1 - ctx.dropout)
                used, grad_weights = weights * factor, grad_weights.mul_(factor)
            grad_v.index_add_(1, block.keys, used.mT.bmm(grad_mixed))
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_q[:, block.queries] = grad_scores.bmm(keys).unflatten(1, (-1, group))
            grad_k.index_add_(1, block.keys, grad_scores.mT.bmm(queries.flatten(1, 2)))
        grad_q = grad_q.mul_(ctx.scaling).transpose(1, 2).flatten(0, 1)
        grads = zip((grad_q, grad_k, grad_v), ctx.dtypes, strict=True)
        return *(part[None].to(dtype) for part, dtype in grads), None, None, None


def _dense(tensor: Tensor, copy: bool = False) -> Tensor:
    return tensor.to(torch.float32, copy=copy, memory_format=torch.contiguous_format).contiguous()


def _weights(queries: Tensor, keys: Tensor, block: Block) -> Tensor:
    """[key heads, queries * group, keys]"""
    scores = queries.flatten(1, 2).bmm(keys.mT)
    scores.unflatten(1, queries.shape[1:3])[..., block.first_masked :] += block.bias
    return torch.softmax(scores, -1, out=scores)
