"""A tokenizer with only the tokens that a task needs, and the data under it."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from cogexp.core.sequences import Mapped
from cogexp.core.store import fingerprint
from cogexp.data.examples import Data, Example, Split
from cogexp.data.tokens.encoder import Encoder
from cogexp.making.export.vocabulary import tokenizer_spec
from cogexp.models.parts import ids_in
from cogexp.runtime.chat.keys import tokenizer_key

Pair = tuple[str, str]


def trimmed(tokenizer: Any, used: Collection[int], common: int) -> Any:
    """Text made of the `used` tokens splits as before, and any other text into more pieces."""
    spec = tokenizer_spec(tokenizer)
    model, template = spec["model"], str(tokenizer.chat_template)
    merges = [tuple(x.split(" ") if isinstance(x, str) else x) for x in model["merges"]]
    ranks: dict[Pair, int] = {pair: rank for rank, pair in reversed(list(enumerate(merges)))}
    wanted = {
        token for token, id in model["vocab"].items() if id in used or _is_basic(token, model)
    }
    wanted |= set(list(dict.fromkeys(map("".join, merges)))[:common])
    kept = {piece for token in wanted for piece in _pieces(token, ranks)} & model["vocab"].keys()
    added = [
        token
        for token in spec["added_tokens"]
        if token["special"] or token["id"] in used or token["content"] in template
    ]
    old = {model["vocab"][token] for token in kept} | {token["id"] for token in added}
    new = {id: place for place, id in enumerate(sorted(old))}
    model["vocab"] = {token: new[id] for token, id in model["vocab"].items() if id in new}
    model["merges"] = [x for x in merges if {*x, "".join(x)} <= model["vocab"].keys()]
    spec["added_tokens"] = [token | {"id": new[token["id"]]} for token in added]
    _renumber(spec["post_processor"], new)
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        chat_template=tokenizer.chat_template,
        model_max_length=tokenizer.model_max_length,
        clean_up_tokenization_spaces=False,
        **tokenizer.special_tokens_map,
    )


def _is_basic(token: str, model: Mapping[str, Any]) -> bool:
    """Whether any text may need it: a byte, or where bytes are a fallback, a plain character."""
    if not model.get("byte_fallback"):
        return len(token) == 1
    return token.startswith("<0x") or token == "▁" or (len(token) == 1 and token.isascii())


def _pieces(token: str, ranks: Mapping[Pair, int]) -> Iterator[str]:
    """The token, and all that merging passes through on the way to it."""
    parts = list(token)
    yield from (token, *parts)
    while found := [(ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in ranks]:
        at = min(found)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        yield parts[at]


def _renumber(processor: Any, new: Mapping[int, int]) -> None:
    for inner in (processor or {}).get("processors", ()):
        _renumber(inner, new)
    for token in (processor or {}).get("special_tokens", {}).values():
        token["ids"] = [new[id] for id in token["ids"]]


def used_in(split: Split) -> set[int]:
    used: set[int] = set()
    for example in split.examples:
        for row in example.rows:
            used.update(row.ids.tolist())
    return used


def retokenized(data: Data, full: Any, small: Any) -> Data:
    """Each example keeps its place, so that its scores pair with those under the full tokenizer."""
    places = np.zeros(max(full.get_vocab().values()) + 1, np.int32)
    places[ids_in(small, full)] = np.arange(len(small))
    key, encoder = tokenizer_key(small), Encoder(small)
    special = {id for id, token in full.added_tokens_decoder.items() if token.special}
    lead = full.eos_token  # at the start of a text, decoding would drop a space

    def renumbered(split: Split, at: int) -> Example:
        example = split.examples[at]
        return Example(places[example.ids], example.trained, example.source)

    def anew(split: Split, at: int) -> Example:
        """Each stretch of text is split again, between the special tokens and an answer's ends."""
        example, ids, trained = split.examples[at], list[int](), list[bool]()
        tokens = zip(example.ids.tolist(), example.trained.tolist(), strict=True)
        is_text = split.answers is None
        for (is_special, is_trained), stretch in groupby(
            tokens, lambda x: (x[0] in special, is_text or x[1])
        ):
            old = [id for id, _ in stretch]
            text = full.backend_tokenizer.decode([full.eos_token_id, *old], False).removeprefix(
                lead
            )
            ids += places[old].tolist() if is_special else encoder.plain(text, continues=True).ids
            trained += [is_trained] * (len(ids) - len(trained))
        cut = slice(split.max_tokens if is_text else None)
        return Example(
            np.array(ids, np.int32)[cut], np.array([False, *trained[1:]])[cut], example.source
        )

    def converted(split: Split, make: Any) -> Split:
        examples = Mapped(len(split.examples), lambda at: make(split, at))
        return replace(
            split, examples=examples, key=fingerprint([split.key, key]), max_id=len(small) - 1
        )

    test = data.test and converted(data.test, anew)
    train, held_out = converted(data.train, renumbered), converted(data.eval, anew)
    return replace(data, train=train, eval=held_out, test=test, tokenizer=small)
