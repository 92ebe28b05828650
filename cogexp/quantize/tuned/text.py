"""The tokens that a model is tuned on: the user's, and general text that it writes itself."""

import inspect
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache

from cogexp import console
from cogexp.chat.renderer import added_bos
from cogexp.compute import packing
from cogexp.compute.attention import attend
from cogexp.compute.device import Hardware
from cogexp.compute.layers import lean_forwards, swapped
from cogexp.data.examples import Example, Split
from cogexp.files import read_json, write_json
from cogexp.llama.header import Header
from cogexp.models.tokenizer import load_tokenizer
from cogexp.quantize.calibration import shuffled_examples
from cogexp.store import Store

VERSION = 2
_ROW_TOKENS, _SIDE_BY_SIDE = 128, 128
_PACK_TOKENS = 1024
_ROWS_FILE, _ONE_TOKEN = "rows.json", "cogexp_one_token"


def own_examples(split: Split | None, tokens: int, header: Header) -> list[Example]:
    """About `tokens` tokens from all over `split`. A prefix that they share counts once."""
    examples: list[Example] = []
    recent: deque[np.ndarray] = deque(maxlen=8)
    left = tokens
    for example in shuffled_examples(split, header):
        if not example.trained.any():
            continue
        ids = packing.inputs(example)
        left -= len(ids) - max((packing.shared_length(ids, old) for old in recent), default=0)
        examples.append(example)
        recent.append(ids)
        if left <= 0:
            break
    return examples


def own_packs(split: Split | None, tokens: int, header: Header) -> list[packing.Pack]:
    kept, left = [], tokens
    for pack in shuffled(packs_of(own_examples(split, tokens, header), tokens)):
        if left > 0:
            kept.append(pack)
            left -= len(pack.ids)
    return kept


def packs_of(examples: Sequence[Example], tokens: int) -> list[packing.Pack]:
    # A small sample still needs several packs, to be halved.
    return [
        packing.pack(group) for group in packing.split(examples, min(_PACK_TOKENS, tokens // 8))
    ]


def shuffled(packs: list[packing.Pack]) -> list[packing.Pack]:
    return [packs[index] for index in np.random.RandomState(0).permutation(len(packs))]


def general_text(
    model: Path, key: str, tokens: int, hardware: Hardware, store: Store
) -> list[Example]:
    """What the model writes when it is given a random token to go on from."""

    def make(folder: Path) -> None:
        write_json(folder / _ROWS_FILE, _sampled(model, tokens, hardware))

    inputs = {"version": VERSION, "reference": key, "tokens": tokens}
    entry = store.get("general_text", inputs, make, "the general text to tune on", _ROWS_FILE)
    rows = read_json(entry.path / _ROWS_FILE)
    return [Example(np.array(row, np.int32), np.arange(len(row)) > 0) for row in rows]


@torch.no_grad()
def _sampled(folder: Path, tokens: int, hardware: Hardware) -> list[list[int]]:
    """Rows side by side. One that meets an end token goes on, as packed text does in training."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=hardware.dtype, attn_implementation=_ONE_TOKEN
    )
    model.to(hardware.device)
    bos = added_bos(load_tokenizer(folder))
    length = min(_ROW_TOKENS, model.config.max_position_embeddings - 2)
    random, count, rows = torch.Generator().manual_seed(0), -(-tokens // length), []
    firsts = torch.randint(model.config.vocab_size, (count, 1), generator=random)
    lean = lean_forwards(model, hardware.device)
    # transformers is renaming this argument, and a model ignores one that it does not know.
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    cache_name = "cache" if is_renamed else "past_key_values"
    with swapped(lean), console.progress("Writing general text", count * length, "token") as bar:
        for ids in firsts.split(_SIDE_BY_SIDE):
            ids = ids if bos is None else torch.nn.functional.pad(ids, (1, 0), value=bos)
            cache = DynamicCache(config=model.config)
            for at in range(ids.shape[1] - 1 + length):
                newest = ids[:, at, None].to(hardware.device)
                output = model(newest, use_cache=True, **{cache_name: cache})
                if at + 1 < ids.shape[1]:
                    continue
                mass = output.logits[:, -1].float().softmax(-1).cumsum(-1)
                drawn = torch.rand(len(ids), 1, generator=random).to(mass) * mass[:, -1:]
                newest = torch.searchsorted(mass, drawn).clamp_(max=mass.shape[1] - 1)
                ids = torch.cat([ids, newest.cpu()], 1)
                bar.update(len(ids))
            rows += ids.tolist()
    return rows


def _one_token_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The heads that share a key head are taken as its queries, so that no key is repeated."""
    folded = query.reshape(*key.shape[:2], -1, query.shape[-1])
    mixed = attend(folded, key, value, scale=scaling)
    return mixed.reshape(len(query), 1, query.shape[1], -1), None


AttentionInterface.register(_ONE_TOKEN, _one_token_attention)
