"""The sentence encoder: its body, which becomes the teacher, and what it knows of words."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize
from transformers import AutoModel

from cogexp.core.errors import ModelError, first_line
from cogexp.models.compute.matmul import project
from cogexp.models.source import locate
from cogexp.models.tokenizer import load_tokenizer

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
_WINDOW = 256  # tokens. A longer request is read in several
_COMMON_WORDS = 20_000


class Encoder:
    def __init__(self, name: str) -> None:
        self.name = DEFAULT if name == "auto" else name
        source = locate(self.name)
        self.key, self._folder = source.key, source.folder
        self.tokenizer = load_tokenizer(source.folder)
        body = self.body()
        table, weights = body.get_input_embeddings().weight.detach(), body.num_parameters()
        self.bytes, self.multiplied = 2 * weights, weights - table.numel()
        self._table = table - table.mean(0)
        self._plain, self._windowed = (deepcopy(self.tokenizer.backend_tokenizer) for _ in range(2))
        for core in (self._plain, self._windowed):
            core.no_padding()
            core.no_truncation()
        longest = getattr(body.config, "max_position_embeddings", _WINDOW + 2) - 2
        self._windowed.enable_truncation(min(_WINDOW, longest))

    @property
    def public_name(self) -> str | None:
        return None if Path(self.name).expanduser().exists() else self.name

    def body(self) -> Any:
        """On short rows, a processor's fused attention is far slower to train."""
        try:
            return AutoModel.from_pretrained(
                self._folder, dtype=torch.float32, attn_implementation="eager"
            ).eval()
        except (OSError, ValueError) as error:
            raise ModelError(
                f"shrink.encoder={self.name} cannot be loaded: {first_line(error)} "
                f"Name a sentence encoder, such as {DEFAULT}."
            ) from error

    def windows(self, texts: Sequence[str]) -> list[list[Any]]:
        """For each text, its encodings, with the encoder's own tokens around each."""
        return [[first, *first.overflowing] for first in self._windowed.encode_batch(list(texts))]

    def split(self, words: Sequence[str]) -> list[Any]:
        """The encoding of each word, as it is in running text."""
        return self._plain.encode_batch([f" {word}" for word in words], add_special_tokens=False)

    def vectors(self, texts: Sequence[str]) -> Tensor:
        """The mean of each text's token embeddings, at length 1. Zeros where it knows none."""
        unknown = self.tokenizer.unk_token_id
        return self.vectors_of([[x for x in own.ids if x != unknown] for own in self.split(texts)])

    def vectors_of(self, ids: Sequence[Sequence[int]]) -> Tensor:
        starts = torch.tensor([0, *map(len, ids)]).cumsum(0)[:-1]
        flat = torch.tensor([x for own in ids for x in own], dtype=torch.long)
        return normalize(embedding_bag(flat, self._table, starts, mode="mean"), dim=1)

    @cached_property
    def words(self) -> list[str]:
        """Those that are one token. Vocabularies list the commonest first."""
        tokens = sorted(self._plain.get_vocab().items(), key=lambda item: item[1])
        texts = dict.fromkeys(token.lstrip("▁Ġ") for token, _ in tokens)
        words = [x for x in texts if len(x) > 1 and x.isalpha() and x.islower()][
            : 2 * _COMMON_WORDS
        ]
        whole = (x for x, own in zip(words, self.split(words), strict=True) if len(own.ids) == 1)
        return list(whole)[:_COMMON_WORDS]

    def neighbours(self, words: Sequence[str], among: Sequence[str], count: int) -> list[list[str]]:
        """For each word, the others whose embeddings are nearest, from the nearest on."""
        if not words or not among:
            return [[] for _ in words]
        known, count = self.vectors(among), min(count + 1, len(among))
        parts = self.vectors(words).split(1024)
        nearest = torch.cat([project(part, known).topk(count).indices for part in parts])
        return [
            [among[at] for at in own if among[at] != word]
            for word, own in zip(words, nearest.tolist(), strict=True)
        ]
