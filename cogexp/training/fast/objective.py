"""The forward pass on packed rows, for transformers' decoder models."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cogexp.compute import layers, packing
from cogexp.compute.attention import PACKED, Layout
from cogexp.compute.convolution import packed_convolution
from cogexp.data.examples import Example
from cogexp.models.families import CONVOLUTION, family_of
from cogexp.models.parts import without_adapter
from cogexp.training.fast.head import HeadOutput
from cogexp.training.losses import Output
from cogexp.training.objective import Objective


class PackedObjective(Objective):
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(model, device)
        inner = without_adapter(model)
        family = family_of(inner.config)
        self._logit_scale = family.multipliers(inner.config).logits if family else 1.0
        self._forwards = layers.lean_forwards(inner, device)
        parts = family.parts(inner) if family else []
        for body in (inner.get_submodule(x.body) for x in parts if x.kind == CONVOLUTION):
            self._forwards[body] = partial(self._convolution, body)
        # Nothing attends to the last layer's output, so it matters only where it predicts.
        last = [parts[-1].body, parts[-2].writer] if parts else []
        if last and len(parts[-2].readers) > 1:
            last.append(parts[-2].readers[0])  # the queries
        for module in (x for x in map(inner.get_submodule, last) if "forward" not in vars(x)):
            usual = self._forwards.get(module, module.forward)
            self._forwards[module] = partial(self._where_it_predicts, usual)

    def split(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        return packing.split(examples, budget)

    @contextmanager
    def active(self) -> Iterator[None]:
        config = without_adapter(self.model).config
        usual, config._attn_implementation = config._attn_implementation, PACKED
        try:
            with layers.swapped(self._forwards), layers.lean_rotary(without_adapter(self.model)):
                yield
        finally:
            config._attn_implementation = usual

    def predict(self, rows: Sequence[Example], with_own_loss: bool = False) -> Output:
        pack = packing.pack(rows)
        ids, positions, predictors, labels = (
            torch.from_numpy(values).to(self.device)
            for values in (pack.ids, pack.positions, pack.predictors, pack.labels)
        )
        model, self._layout = without_adapter(self.model), Layout(pack, self.device)
        self._predicting = torch.from_numpy(np.unique(pack.predictors)).to(self.device)
        hidden = model.base_model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            packed_layout=self._layout,
        ).last_hidden_state[0]
        hidden = hidden.index_select(0, predictors) * self._logit_scale
        return HeadOutput(hidden, _head(model), labels)

    def _convolution(self, module: nn.Module, hidden_states: Tensor, **_: Any) -> Tensor:
        return packed_convolution(module, hidden_states, self._layout)

    def _where_it_predicts(self, forward: layers.Forward, hidden: Tensor) -> Tensor:
        return layers.only_at(self._predicting, forward, hidden)


def _head(model: Any) -> nn.Linear:
    head = model.get_output_embeddings()
    if hasattr(head, "modules_to_save"):  # peft's trainable copy
        head = head.modules_to_save[head.active_adapters[0]]
    if type(head) is not nn.Linear:
        raise NotImplementedError("its output head is not a plain linear layer")
    return head
