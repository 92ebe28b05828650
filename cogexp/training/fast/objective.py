"""The objective on packed rows, for transformers' decoder models."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cogexp.compute import packing
from cogexp.compute.attention import PACKED, Layout
from cogexp.data.examples import Example
from cogexp.models.parts import decoder_layers, without_adapter
from cogexp.training.fast import layers
from cogexp.training.fast.head import head_loss
from cogexp.training.objective import Objective


class PackedObjective(Objective):
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(model, device)
        self._predictors = torch.empty(0)
        # A GPU's own kernels are already fused, and there Python's overhead would dominate.
        self._forwards = layers.lean_forwards(model) if device.type == "cpu" else {}
        last: Any = getattr(decoder_layers(model)[-1], "mlp", None)
        if type(last).__name__.endswith("MLP") and "forward" not in vars(last):
            # Nothing attends to the last layer's output, so it matters only where it predicts.
            self._forwards[last] = partial(self._last_mlp, self._forwards.get(last, last.forward))

    def split(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        return packing.split(examples, budget)

    @contextmanager
    def active(self) -> Iterator[None]:
        config = without_adapter(self.model).config
        usual, config._attn_implementation = config._attn_implementation, PACKED
        try:
            with layers.swapped(self._forwards):
                yield
        finally:
            config._attn_implementation = usual

    def forward(self, examples: Sequence[Example], scale: float) -> Tensor:
        pack = packing.pack(examples)
        ids, positions, self._predictors, labels = (
            torch.from_numpy(values).to(self.device)
            for values in (pack.ids, pack.positions, pack.predictors, pack.labels)
        )
        model = without_adapter(self.model)
        hidden = model.base_model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            packed_layout=Layout(pack, self.device),
        ).last_hidden_state[0]
        return head_loss(hidden.index_select(0, self._predictors), _head(model), labels, scale)

    def _last_mlp(self, forward: layers.Forward, hidden: Tensor) -> Tensor:
        return layers.only_at(self._predictors.unique(), forward, hidden)


def _head(model: Any) -> nn.Linear:
    head = model.get_output_embeddings()
    if hasattr(head, "modules_to_save"):  # peft's trainable copy
        head = head.modules_to_save[head.active_adapters[0]]
    if type(head) is not nn.Linear:
        raise NotImplementedError("its output head is not a plain linear layer")
    return head
