"""The sentence encoder: its body, which becomes the teacher, and what it knows of words."""

import re
import unicodedata
from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize
from transformers import AutoModel

from cogexp.core.errors import ModelError, first_line
from cogexp.data.framing import LETTERS, UNSPACED
from cogexp.models.source import locate
from cogexp.models.tokenizer import load_tokenizer

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_LARGER = "sentence-transformers/all-mpnet-base-v2"
_WINDOW = 256  # tokens. A longer request is read in several
_COMMON_WORDS, _SAMPLED, _ENGLISH = 20_000, 1000, 0.72
RUN = re.compile(rf"[{UNSPACED}]+")
_WORD = re.compile(rf"{LETTERS}|{RUN.pattern}")


def encoder_for(name: str, texts: Sequence[str]) -> "Encoder":
    if name != "auto":
        return Encoder(name)
    english = Encoder(DEFAULT, _LARGER)
    return english if name_for(texts, english) == DEFAULT else Encoder(MULTILINGUAL)


def name_for(texts: Sequence[str], english: "Encoder") -> str:
    """The English encoder's, where that has most of the words of the `texts` as one token."""
    words = [x for text in texts[:: len(texts) // _SAMPLED + 1] for x in _WORD.findall(text)]
    whole = (
        x.isascii() and len(own) == 1 for x, own in zip(words, english.split(words), strict=True)
    )
    # Short words are whole in any language, and so say little.
    known = sum(len(x) for x, is_whole in zip(words, whole, strict=True) if is_whole)
    return DEFAULT if known >= _ENGLISH * sum(map(len, words)) else MULTILINGUAL


class Encoder:
    def __init__(self, name: str, second: str | None = None) -> None:
        """`second` names another, whose opinion on unlabelled rows is worth its cost."""
        self.name, self.second = name, second
        source = locate(self.name)
        self.key, self._folder = source.key, source.folder
        self.tokenizer = load_tokenizer(source.folder)
        body = self.body()
        table, weights = body.get_input_embeddings().weight.detach(), body.num_parameters()
        self.bytes, self.multiplied = 2 * weights, weights - table.numel()
        self._table = table - table.mean(0)
        self._plain = self.tokenizer.backend_tokenizer
        self._windowed = deepcopy(self._plain)
        for core in (self._plain, self._windowed):
            core.no_padding()
            core.no_truncation()
        longest = getattr(body.config, "max_position_embeddings", _WINDOW + 2) - 2
        self._windowed.enable_truncation(min(_WINDOW, longest))
        self.segments = lru_cache(100_000)(self._segments)
        self.common_words = lru_cache(4)(self._common_words)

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

    def words_in(self, text: str) -> list[str]:
        found = _WORD.findall(text)
        if text.isascii():
            return found
        return [x for word in found for x in (self.segments(word) if RUN.match(word) else [word])]

    def _segments(self, run: str) -> list[str]:
        """The words of a `RUN` of a script without spaces."""
        ends = {end for _, end in self._plain.encode(run, add_special_tokens=False).offsets}
        return [run[start:end] for start, end in pairwise(sorted({0, *ends, len(run)}))]

    def _common_words(self, scripts: frozenset[str]) -> list[str]:
        """Those that are one token. Vocabularies list the commonest first."""
        tokens = sorted(self._plain.get_vocab().items(), key=lambda item: item[1])
        texts = dict.fromkeys(token.lstrip("▁Ġ") for token, _ in tokens)
        words = (x for x in texts if _WORD.fullmatch(x) and x == x.lower() and len(x.encode()) > 1)
        some = list(islice((x for x in words if script_of(x) in scripts), 2 * _COMMON_WORDS))
        splits = zip(some, self.split(some), strict=True)
        return [x for x, own in splits if len(own) == 1 or RUN.match(x)][:_COMMON_WORDS]


def script_of(word: str) -> str:
    return unicodedata.name(word[0], "").partition(" ")[0]
