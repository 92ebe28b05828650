"""A model that knows only some of its tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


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
