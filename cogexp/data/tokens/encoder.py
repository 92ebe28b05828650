"""Turning many texts into ids, also where one text goes on from another."""

import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from cogexp.core.errors import ModelError
from cogexp.runtime.chat.renderer import added_bos, with_bos

# How text is split at a boundary depends only on what is this near to it.
_NEARBY_CHARACTERS = 32


class Encoder:
    """Works on the tokenizer's Rust core, without the cost of its wrapper on each call."""

    def __init__(self, tokenizer: Any, end_of_turn: str | None = None) -> None:
        """Given `end_of_turn`, a turn that many prompts share is tokenized only once."""
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise ModelError(
                f"{type(tokenizer).__name__} is not a fast tokenizer. Use one with tokenizer.json."
            )
        self.bos = added_bos(tokenizer)
        self.eos: int | None = tokenizer.eos_token_id
        self.core = tokenizer.backend_tokenizer
        self.core.no_truncation()
        self.core.no_padding()
        self._recent_ids = lru_cache(maxsize=256)(self._ids)
        self._seam = end_of_turn if end_of_turn and _is_clean_cut(tokenizer, end_of_turn) else None

    def prompt(self, text: str) -> list[int]:
        """The ids that a server gives the model for this prompt."""
        if self._seam is None:
            return with_bos(self._ids(text), self.bos)
        first, *others = text.split(self._seam)
        ids: list[int] = []
        for piece in (first, *(self._seam + other for other in others)):
            ids += self._recent_ids(piece)
        return with_bos(ids, self.bos)

    def after(self, before: str, text: str, cuts: Sequence[int] = ()) -> list[int]:
        """The ids of `text`, for a model that has already been given the ids of `before`.

        No token spans any of the `cuts`.
        """
        first, *apart = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        nearby = before[-_NEARBY_CHARACTERS:]
        start, ids = self._recent_ids(nearby), self._ids(nearby + first)
        if ids[: len(start)] == start:
            ids = ids[len(start) :]
        else:  # a token spans the boundary. No model can write it, since its first half is given
            ids, apart = [], [first, *apart]
        for piece in apart:
            ids += self.unprefixed.encode(piece, add_special_tokens=False).ids
        return ids

    def plain(self, text: str, continues: bool, offsets: bool = False) -> Any:
        """The encoding of a text in which nothing is a special token."""
        core = self.unprefixed if continues else self.core
        encode = core.encode_batch if offsets else core.encode_batch_fast
        core.encode_special_tokens = True
        try:
            return encode([text], add_special_tokens=False)[0]
        finally:
            core.encode_special_tokens = False

    def _ids(self, text: str) -> list[int]:
        return self.core.encode_batch_fast([text], add_special_tokens=False)[0].ids

    @cached_property
    def unprefixed(self) -> Any:
        """The tokenizer without the space that SentencePiece and its like put before a text."""
        from tokenizers import Tokenizer

        recipe = json.loads(self.core.to_str())
        steps = {name: _without_prefix(recipe[name]) for name in ("normalizer", "pre_tokenizer")}
        if all(recipe[name] == step for name, step in steps.items()):
            return self.core
        return Tokenizer.from_str(json.dumps(recipe | steps))


def _is_clean_cut(tokenizer: Any, marker: str) -> bool:
    """Whether the text before this added token is tokenized the same with and without it."""
    tokens = [token for token in tokenizer.added_tokens_decoder.values() if marker in token.content]
    return [token.content for token in tokens] == [marker] and not any(
        token.lstrip or token.single_word or token.normalized for token in tokens
    )


def _without_prefix(step: Any) -> Any:
    if isinstance(step, list):
        return [_without_prefix(item) for item in step]
    if not isinstance(step, dict):
        return step
    off = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}
    return {key: off[key] if key in off else _without_prefix(item) for key, item in step.items()}
