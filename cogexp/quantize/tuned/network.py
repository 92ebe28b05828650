"""A model taken apart, so that it can run one sublayer at a time.

Every exportable architecture is a chain of sublayers of one form, attention and MLP in turn:

    hidden += after(writer(body(norm(hidden))))

The matrices inside `body` are the sublayer's readers. Parts are found by their GGUF names.
"""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from cogexp.compute.attention import PACKED, Layout
from cogexp.compute.matmul import linear
from cogexp.compute.packing import Pack
from cogexp.export.architectures import ARCHITECTURES
from cogexp.export.checkpoint import Checkpoint

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"

# norm, readers, writer, and the norm that Gemma has after it
_FORMS = (
    ("attn_norm", ("attn_q", "attn_k", "attn_v", "attn_qkv"), "attn_output", "post_attention_norm"),
    ("ffn_norm", ("ffn_gate", "ffn_up"), "ffn_down", "post_ffw_norm"),
)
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


class Sublayer(nn.Module):
    def __init__(self, index: int, body: nn.Module, parts: dict[str, Any]) -> None:
        super().__init__()
        norm, readers, writer, after = _FORMS[index % 2]
        self.index, self.body = index, body
        self.is_attention = index % 2 == 0
        self.norm, self.writer, self.after = parts[norm], parts[writer], parts.get(after)
        self.readers: list[Matrix] = [parts[name] for name in readers if name in parts]

    def inner(self, normed: Tensor, batch: Batch) -> Tensor:
        """The writer's input."""
        output = self.body(normed[None], **batch.options[self.index])
        return (output[0] if self.is_attention else output)[0]

    def added(self, written: Tensor) -> Tensor:
        return written if self.after is None else self.after(written)


class _Recorder(nn.Module):
    """Stands in the model for a sublayer's body, to see what the model would pass to it."""

    def __init__(self, index: int, options: dict[int, dict[str, Any]]) -> None:
        super().__init__()
        self.index, self.options = index, options

    def forward(self, hidden_states: Tensor, **options: Any) -> Any:
        self.options[self.index] = options
        nothing = torch.zeros_like(hidden_states)
        return nothing if self.index % 2 else (nothing, None)


class Network:
    """The matrices stay on the host in their stored type. Activations come and go in fp32."""

    def __init__(self, folder: Path, device: torch.device, tied: bool) -> None:
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=Checkpoint(folder).dtype, attn_implementation=PACKED
        ).requires_grad_(False)
        self.config, self.device, self.tied = model.config, device, tied
        self._architecture = ARCHITECTURES[self.config.model_type]
        self._options: dict[int, dict[str, Any]] = {}
        names = gguf.get_tensor_name_map(
            self._architecture.gguf_arch, self.config.num_hidden_layers
        )
        paths = {names.get_name(path): path for path, _ in model.named_modules()}
        self.sublayers = [
            self._take_out(model, paths, index)
            for index in range(2 * self.config.num_hidden_layers)
        ]
        self._table = model.get_input_embeddings()
        self.embeddings = Matrix(EMBEDDINGS, self._table.weight.data, None)
        self.head = Matrix(HEAD, model.get_output_embeddings().weight.data, None)
        self.embedding_scale: float = getattr(self._table, "scalar_embed_scale", 1.0)
        self.final_norm = model.get_submodule(paths["output_norm"])
        # What is left of the model makes the embeddings, the positions and the bodies' options.
        self._shell = model.base_model.to(device, torch.float32)
        if hasattr(self._table, "embed_scale"):  # Gemma rounds it to the weights' type
            self._table.embed_scale.fill_(self.embedding_scale)

    def _take_out(self, model: nn.Module, paths: dict[Any, str], index: int) -> Sublayer:
        norm, readers, writer, after = _FORMS[index % 2]
        prefix = f"blk.{index // 2}."
        roles = [role for role in (norm, *readers, writer, after) if prefix + role in paths]
        parts: dict[str, Any] = {role: model.get_submodule(paths[prefix + role]) for role in roles}
        for role in parts.keys() & {*readers, writer}:
            old = parts[role]
            weight = old.weight.data if isinstance(old, nn.Linear) else old.weight.data.mT
            bias = None if old.bias is None else old.bias.data
            parts[role] = Matrix(f"{prefix}{role}.weight", weight, bias)
            inside = nn.Identity() if role == writer else parts[role]
            model.set_submodule(paths[prefix + role], inside)
        path = paths[prefix + writer].rpartition(".")[0]
        sublayer = Sublayer(index, model.get_submodule(path), parts)
        model.set_submodule(path, _Recorder(index, self._options))
        return sublayer

    def matrices(self) -> list[Matrix]:
        inner = [matrix for part in self.sublayers for matrix in (*part.readers, part.writer)]
        return [self.embeddings, *inner, *([] if self.tied else [self.head])]

    def load(self, part: Any) -> Any:
        """A working copy of a sublayer or a matrix."""
        return deepcopy(part).to(self.device, torch.float32)

    def file_rows(self, matrix: Matrix) -> Tensor:
        """For each row in the GGUF file, the matrix's row that it holds."""
        rows = torch.arange(len(matrix.weight))[:, None]
        return self._architecture.adapt(matrix.name, rows, self.config).flatten()

    def batch(self, pack: Pack) -> Batch:
        ids, positions, predictors = (
            torch.from_numpy(values).to(self.device)
            for values in (pack.ids, pack.positions, pack.predictors)
        )
        weights = torch.full((len(ids), 1), _PROMPT_WEIGHT, device=self.device)
        weights[predictors], weights[positions == 0] = 1, _FIRST_WEIGHT
        inputs = {"position_ids": positions[None], "packed_layout": Layout(pack, self.device)}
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
        logits, cap = head(normed), getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits / cap) if cap else logits
