"""Reaching into any model: its parts, some of its tokens, and its logits in fp32."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.nn.utils import parametrize

Logits = NDArray[np.float32]
_WITNESS_TOKENS = 32


def without_adapter(model: Any) -> Any:
    """The model inside peft's wrapper. Its LoRA layers stay in place."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def count_parameters(model: nn.Module) -> int:
    inner = without_adapter(model)
    if hasattr(inner, "num_parameters"):  # it knows that a 4-bit tensor holds two a byte
        return inner.num_parameters()
    return sum(weight.numel() for weight in model.parameters())


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The largest list of modules in the model, which is its stack of layers."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: len(list(stack.parameters())), default=[]))


def token_embedding(model: Any) -> Any:
    """The table of token vectors, or None where the model does not show one."""
    if hasattr(model, "get_input_embeddings"):
        return model.get_input_embeddings()
    return next((part for part in model.modules() if isinstance(part, nn.Embedding)), None)


def is_stateful(model: nn.Module) -> bool:
    return callable(getattr(model, "get_cognitive_state", None))


def cognitive_state(model: Any) -> dict[str, Tensor]:
    """`get_cognitive_state()` as {"module/name": tensor}; empty for a model without state."""
    modules = model.get_cognitive_state() if is_stateful(model) else {}
    return {
        f"{module}/{name}": value
        for module, values in modules.items()
        for name, value in values.items()
        if isinstance(value, Tensor)
    }


def copy_state(model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """Whatever a forward pass may change: every buffer, and the cognitive state."""
    found = {"buffers": dict(model.named_buffers()), "cognitive": cognitive_state(model)}
    return {
        kind: {name: tensor.detach().clone() for name, tensor in tensors.items()}
        for kind, tensors in found.items()
    }


@torch.no_grad()
def restore_state(model: nn.Module, state: dict[str, dict[str, Tensor]]) -> None:
    device = next(model.parameters()).device
    # Buffers are replaced, not filled: a model may grow one, or start it as None.
    for name in dict(model.named_buffers()) | state["buffers"]:
        owner, _, attribute = name.rpartition(".")
        saved = state["buffers"].get(name)
        restored = None if saved is None else saved.to(device, copy=True)
        setattr(model.get_submodule(owner), attribute, restored)
    for name, tensor in cognitive_state(model).items():
        if name in state["cognitive"] and not isinstance(tensor, nn.Parameter):
            tensor.data = state["cognitive"][name].to(tensor.device, copy=True)


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Look at a model in evaluation mode, and leave it as it was."""
    state = copy_state(model)
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
        restore_state(model, state)


def ids_in(tokenizer: Any, other: Any) -> list[int]:
    """For each id of `tokenizer`, that of the same token in `other`."""
    theirs, ours = other.get_vocab(), tokenizer.get_vocab()
    ids = [0] * (max(ours.values()) + 1)
    for token, own in ours.items():
        ids[own] = theirs[token]
    return ids


@torch.no_grad()
def keep_tokens(model: Any, ids: Sequence[int]) -> Any:
    """In place. Token `ids[n]` becomes token n."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = head.weight is embedding.weight
    # Spare added tokens may have no row, as Gemma 3's image token has none.
    rows = torch.tensor([token for token in ids if token < embedding.num_embeddings])
    embedding.weight = nn.Parameter(embedding.weight[rows])
    head.weight = embedding.weight if is_tied else nn.Parameter(head.weight[rows])
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias[rows])
    embedding.num_embeddings = head.out_features = model.config.vocab_size = len(rows)
    places = {old: new for new, old in enumerate(rows.tolist())}
    embedding.padding_idx = places.get(embedding.padding_idx)
    for settings in (model.config, model.generation_config):
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            old: Any = getattr(settings, name, None)
            new = [places[x] for x in old if x in places] if type(old) is list else places.get(old)
            setattr(settings, name, new)
    return model


@dataclass(frozen=True)
class Witness:
    """What a model predicted as training left it, for the file that ships to be held to."""

    ids: list[int]
    logits: Logits
    frozen: str  # the type that frozen weights were rounded to for training, or "" for none

    @classmethod
    def of(cls, model: Any, ids: ArrayLike, frozen: str) -> Self:
        last = np.asarray(ids)[-_WITNESS_TOKENS:].tolist()
        return cls(last, fp32_logits(model, last), frozen)

    def save(self, path: Path) -> None:
        np.savez(path, ids=self.ids, logits=self.logits, frozen=self.frozen)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            return cls(saved["ids"].tolist(), saved["logits"], str(saved["frozen"]))


def logit_error(wanted: Logits, got: Logits) -> float:
    """RMS error over RMS spread, with each position's mean removed, since softmax ignores it."""
    width = min(wanted.shape[1], got.shape[1])  # llama.cpp's converter drops some padding
    wanted, got = wanted[:, :width], got[:, :width]
    error = (got - wanted).var(axis=1).mean(dtype=np.float64)
    return float(np.sqrt(error / max(wanted.var(axis=1).mean(dtype=np.float64), 1e-12)))


class _AsFloat32(torch.nn.Module):
    def __init__(self, through: torch.dtype) -> None:
        super().__init__()
        self.through = through

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.through).float()


def fp32_logits(model: Any, ids: list[int], rounded_to: torch.dtype = torch.float32) -> Logits:
    """[len(ids), vocabulary]. Weights stay as they are held, and widen on each use.

    `rounded_to` is a type that the matrices pass through, as they do in a file.
    """
    widened = []
    for path, module in list(model.named_modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            rounded = weight.dim() > 1 and not path.endswith(".wpe")  # positions stay in F32
            through = rounded_to if rounded else torch.float32
            if weight.is_floating_point() and {weight.dtype, through} != {torch.float32}:
                parametrize.register_parametrization(module, name, _AsFloat32(through), unsafe=True)
                widened.append((module, name))
        if hasattr(module, "scalar_embed_scale"):  # Gemma rounds it to the weights' type
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    try:
        with torch.no_grad():
            row = torch.tensor([ids], device=next(model.parameters()).device)
            return model.eval()(input_ids=row, use_cache=False).logits[0].float().cpu().numpy()
    finally:
        for module, name in widened:
            parametrize.remove_parametrizations(module, name, leave_parametrized=False)
