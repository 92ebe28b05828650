"""Finding the parts of any model, and cutting its embeddings to some of its tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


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
