"""Writing groups of replies a token at a time, with each shared prefix computed and cached once.

Replies that agree so far are one branch. A group's branches append their keys to one cache, after
their prompt's, and a mask says which of those each may see. So a fork copies nothing.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cogexp.data.examples import Example
from cogexp.models.compute import packing
from cogexp.models.compute.attention import Layout, attend
from cogexp.training.fast.objective import PackedObjective

_GROWTH = 32  # places in a cache, for each reply of its group


class _Recording(Layout):
    """Keeps each layer's keys and values, which are [key heads, tokens, width]."""

    def __init__(self, pack: packing.Pack, device: torch.device) -> None:
        super().__init__(pack, device)
        self.layers: list[tuple[Tensor, Tensor]] = []

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        window: int | None,
        dropout: float,
    ) -> Tensor:
        self.layers.append((key[0].to(value.dtype), value[0]))
        return super().attend(query, key, value, scaling, window, dropout)


class SharedCache:
    """The fast twin of `sampling.PlainDecoder`. Use it while the objective is active."""

    def __init__(self, objective: PackedObjective, size: int) -> None:
        self._objective, self._size, self._device = objective, size, objective.device

    @staticmethod
    def suits(model: nn.Module) -> bool:
        """A model on the fast path mixes tokens only in attention, or in a convolution."""
        return not any(isinstance(module, nn.Conv1d) for module in model.modules())

    def start(self, prompts: Sequence[Example]) -> Tensor:
        pack = packing.pack(prompts)
        layout = _Recording(pack, self._device)
        logits = self._objective.predict_packed(pack, layout).logits()
        self._lengths = pack.positions[pack.predictors] + 1  # of each branch
        self._filled = self._lengths.copy()  # of each group's cache
        self._groups = np.arange(len(prompts))  # of each branch
        longest, at = int(self._lengths.max()), np.arange(len(pack.ids))
        places = np.zeros((len(prompts), longest), np.int64)
        for group, last in enumerate(pack.predictors):
            places[group, : self._lengths[group]] = at[(at <= last) & (last < pack.ends)]
        # For each branch and place in the cache: the position of the token there, or -1 if hidden.
        self._seen = np.where(np.arange(longest) < self._lengths[:, None], np.arange(longest), -1)
        index = self._on_device(places)
        # [groups, key heads, places, width]
        self._layers = [[x[:, index].transpose(0, 1) for x in layer] for layer in layout.layers]
        return logits

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        going, self._groups = np.unique(self._groups[parents], return_inverse=True)
        if len(going) < len(self._filled):
            self._filled, kept = self._filled[going], self._on_device(going)
            for layer in self._layers:
                layer[:] = [x.index_select(0, kept) for x in layer]
        self._slots = np.arange(len(parents)) - np.searchsorted(self._groups, self._groups)
        places = self._filled[self._groups] + self._slots
        self._filled += np.bincount(self._groups)
        self._seen = self._seen[parents]
        if self._filled.max() > self._seen.shape[1]:
            more = _GROWTH * self._size
            self._seen = np.pad(self._seen, ((0, 0), (0, more)), constant_values=-1)
            for layer in self._layers:
                layer[:] = [nn.functional.pad(x, (0, 0, 0, more)) for x in layer]
        positions = self._lengths[parents]
        self._seen[np.arange(len(parents)), places], self._lengths = positions, positions + 1
        self._where = [self._on_device(x) for x in (self._groups, self._slots, places)]
        self._biases: dict[int | None, Tensor] = {}
        self._next_layer = iter(self._layers)
        every = np.arange(len(tokens))
        step = packing.Pack(np.array(tokens), positions, every + 1, every, every)
        return self._objective.predict_packed(step, self).logits()

    def attend(
        self,
        query: Tensor,  # [1, heads, branches, width]
        key: Tensor,
        value: Tensor,
        scaling: float,
        window: int | None,
        dropout: float,
    ) -> Tensor:
        """A group's branches, and the heads that share a key head, are the rows of one product."""
        (keys, values), (groups, slots, places) = next(self._next_layer), self._where
        keys[groups, :, places] = key[0].transpose(0, 1).to(keys.dtype)
        values[groups, :, places] = value[0].transpose(0, 1)
        own = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)).to(keys.dtype)
        if window not in self._biases:
            self._biases[window] = self._bias(window, own.shape[2], keys.dtype)
        bias = self._biases[window]
        rows = own.new_zeros(*keys.shape[:2], bias.shape[2] // own.shape[2], *own.shape[2:])
        rows[groups, :, slots] = own
        used = bias.shape[3]
        mixed = attend(rows.flatten(2, 3), keys[:, :, :used], values[:, :, :used], scaling, bias)
        return mixed.unflatten(2, rows.shape[2:4])[groups, :, slots].flatten(1, 2)[None]

    def _bias(self, window: int | None, heads: int, dtype: torch.dtype) -> Tensor:
        """[groups, 1, slots * heads, places]. A slot without a branch sees all, and is not read."""
        seen = self._seen[:, : self._filled.max()]
        first = np.maximum(self._lengths - window, 0)[:, None] if window else 0
        hidden = np.zeros((len(self._filled), self._slots.max() + 1, seen.shape[1]), bool)
        hidden[self._groups, self._slots] = seen < first
        mask = self._on_device(hidden.repeat(heads, 1))[:, None]
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -torch.inf)

    def _on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)
