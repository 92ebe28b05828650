"""A model taken apart, so that it can run one sublayer at a time, as its family describes them."""

from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from cogexp.core.errors import ModelError
from cogexp.data.examples import Example
from cogexp.making.export.writer import Checkpoint
from cogexp.models.compute.attention import PACKED, Layout
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.layers import gated_mlp, lean_rotary, packed_convolution, rms_norm
from cogexp.models.compute.matmul import linear
from cogexp.models.compute.packing import Pack, pack
from cogexp.models.families import (
    ATTENTION,
    CONVOLUTION,
    EMBEDDINGS,
    HEAD,
    MLP,
    Family,
    Part,
    family_of,
)
from cogexp.models.parts import Logits, fp32_logits, logit_error

_CHECKED_TOKENS, _TOLERANCE = 24, 1e-3
# A prompt's token counts only through the attention that answers pay to it. A row's first token
# gets most of the attention of all the others.
_PROMPT_WEIGHT, _FIRST_WEIGHT = 0.3, 16.0


class Matrix(nn.Module):
    """A linear layer, with its weight as [outputs, inputs] in every architecture."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, name: str, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)

    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias)


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [tokens]
    predictors: Tensor  # the places whose predictions count
    weights: Tensor  # [tokens, 1]
    inputs: dict[str, Any]  # for the model as a whole
    options: dict[int, dict[str, Any]]  # what the model passes to each sublayer's body


class _Stacked(nn.ModuleList):
    """Matrices that the file keeps apart, and the model as one."""

    def forward(self, rows: Tensor) -> Tensor:
        return torch.cat([matrix(rows) for matrix in self], -1)


class Sublayer(nn.Module):
    def __init__(
        self, index: int, part: Part, model: Any, family: Family, hardware: Hardware
    ) -> None:
        """Takes the part's matrices out of the model, and leaves its body without the writer."""
        super().__init__()
        self.index, self.kind, self.hardware = index, part.kind, hardware
        self.residual = family.multipliers(model.config).residual
        self.body, self.norm = model.get_submodule(part.body), model.get_submodule(part.norm)
        self.is_lean = family.llama_like
        self.after = model.get_submodule(part.after) if part.after else None
        self.readers: list[Matrix] = []
        for path in part.readers:
            found = _matrices(model, path, family)
            model.set_submodule(path, _Stacked(found) if found[1:] else found[0])
            self.readers += found
        (self.writer,) = _matrices(model, part.writer, family)
        model.set_submodule(part.writer, nn.Identity())

    def normed(self, hidden: Tensor) -> Tensor:
        """In the type that matrices are multiplied in, which everything after it then keeps."""
        with self.hardware.autocast():
            normed = rms_norm(self.norm, hidden) if self.is_lean else self.norm(hidden)
        return normed.to(self.hardware.dtype)

    def inner(self, normed: Tensor, batch: Batch) -> Tensor:
        """The writer's input."""
        if self.kind == MLP and self.is_lean:
            return gated_mlp(self.readers, nn.Identity(), normed[None])[0]
        with self.hardware.autocast():
            if self.kind == CONVOLUTION:
                output = packed_convolution(self.body, normed[None], batch.inputs["packed_layout"])
            else:
                output = self.body(normed[None], **batch.options[self.index])
        return (output[0] if self.kind == ATTENTION else output)[0].to(normed.dtype)

    def added(self, written: Tensor) -> Tensor:
        added = written if self.after is None else self.after(written.float())
        return added if self.residual == 1 else added.float() * self.residual

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        return hidden + self.added(self.writer(self.inner(self.normed(hidden), batch)))


def _matrices(model: Any, path: str, family: Family) -> list[Matrix]:
    old, names = model.get_submodule(path), family.gguf_names(path, model.config)
    weights = (old.weight.data if isinstance(old, nn.Linear) else old.weight.data.mT).chunk(
        len(names)
    )
    biases = [None] * len(names) if old.bias is None else old.bias.data.chunk(len(names))
    pieces = zip(names, weights, biases, strict=True)
    return [Matrix(f"{name}.weight", weight, bias) for name, weight, bias in pieces]


class _Recorder(nn.Module):
    """Stands in the model for a sublayer's body, to see what the model would pass to it."""

    def __init__(self, part: Sublayer, options: dict[int, dict[str, Any]]) -> None:
        super().__init__()
        self.index, self.kind, self.options = part.index, part.kind, options

    def forward(self, hidden_states: Tensor, **options: Any) -> Any:
        self.options[self.index] = options
        nothing = torch.zeros_like(hidden_states)
        return (nothing, None) if self.kind == ATTENTION else nothing


class Network:
    """The matrices stay on the host in their stored type. The residual stream is in fp32."""

    def __init__(self, folder: Path, hardware: Hardware, tied: bool) -> None:
        device, self.hardware = hardware.device, hardware
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=Checkpoint(folder).dtype)
        self.config, self.device, self.tied = model.requires_grad_(False).config, device, tied
        ids = np.random.RandomState(0).randint(self.config.vocab_size, size=_CHECKED_TOKENS + 1)
        wanted = fp32_logits(model, ids[:-1].tolist())
        self.config._attn_implementation = PACKED

        family = family_of(self.config)
        assert family is not None
        self._family, self.multipliers = family, family.multipliers(self.config)
        self._options: dict[int, dict[str, Any]] = {}
        self.final_norm = family.final_norm(model)
        self.sublayers: list[Sublayer] = []
        for index, part in enumerate(family.parts(model)):
            self.sublayers.append(Sublayer(index, part, model, family, hardware))
            model.set_submodule(part.body, _Recorder(self.sublayers[-1], self._options))
        self._table = model.get_input_embeddings()
        self.embeddings = Matrix(EMBEDDINGS, self._table.weight.data, None)
        self.head = Matrix(HEAD, model.get_output_embeddings().weight.data, None)
        # What is left of the model makes the embeddings, the positions and the bodies' options.
        self._shell = model.base_model.to(device, torch.float32)
        if hasattr(self._table, "embed_scale"):  # Gemma rounds it to the weights' type
            self._table.embed_scale.fill_(self.multipliers.embedding)
        self._check(pack([Example(ids.astype(np.int32), np.arange(len(ids)) > 0)]), wanted)

    @torch.no_grad()
    def _check(self, row: Pack, wanted: Logits) -> None:
        """A description that misses something of the model would have us tune another one."""
        batch = self.batch(row)
        hidden = self.enter(batch)
        for part in map(self.load, self.sublayers):
            part.hardware = Hardware(self.device, "fp32")
            hidden = part(hidden, batch)
        got = self.logits(self.final_norm(hidden), self.load(self.head))
        if not (error := logit_error(wanted, got.cpu().numpy())) <= _TOLERANCE:
            raise ModelError(
                f"This {self.config.model_type} model cannot be tuned: taken apart, its logits are "
                f"off by {error:.1%}. Pass gguf_eval.method=imatrix."
            )

    def lean_rotary(self) -> AbstractContextManager[Any]:
        return lean_rotary(self._shell)

    def matrices(self) -> list[Matrix]:
        inner = [matrix for part in self.sublayers for matrix in (*part.readers, part.writer)]
        return [self.embeddings, *inner, *([] if self.tied else [self.head])]

    def load(self, part: Any) -> Any:
        """A working copy of a sublayer or a matrix."""
        return deepcopy(part).to(self.device, torch.float32)

    def file_rows(self, matrix: Matrix) -> Tensor:
        """For each row in the GGUF file, the matrix's row that it holds."""
        rows = torch.arange(len(matrix.weight))[:, None]
        return self._family.adapt(matrix.name, rows, self.config).flatten()

    def batch(self, row: Pack) -> Batch:
        ids, positions, predictors = (
            torch.from_numpy(values).to(self.device)
            for values in (row.ids, row.positions, row.predictors)
        )
        weights = torch.full((len(ids), 1), _PROMPT_WEIGHT, device=self.device)
        weights[predictors], weights[positions == 0] = 1, _FIRST_WEIGHT
        inputs = {
            "position_ids": positions[None],
            "packed_layout": Layout(row, self.device),
        }
        return Batch(ids, predictors.unique(), weights, inputs, {})

    def enter(self, batch: Batch, embeddings: Tensor | None = None) -> Tensor:
        """The first sublayer's input, given other `embeddings` if any. Fills `batch.options`."""
        seen: list[Tensor] = []
        own = self._table.weight.data
        self._table.weight.data = own if embeddings is None else embeddings
        with self.sublayers[0].norm.register_forward_pre_hook(lambda _, x: seen.append(x[0][0])):
            self._shell(input_ids=batch.ids[None], use_cache=False, **batch.inputs)
        self._table.weight.data = own
        batch.options.update(self._options)
        return seen[0]

    def logits(self, normed: Tensor, head: Matrix) -> Tensor:
        logits, cap = (
            head(normed * self.multipliers.logits).float(),
            getattr(self.config, "final_logit_softcapping", None),
        )
        return cap * torch.tanh(logits / cap) if cap else logits
