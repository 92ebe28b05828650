"""Where two headers disagree. Each function gives the changes that would end the disagreement."""

import math
from collections.abc import Iterable
from typing import Any

from cogexp.doctor.findings import Changes, quote, some
from cogexp.llama.header import Array, Header

_TOKENIZER = "tokenizer.ggml."
# These concern the ends of a text, not how it splits.
_MARKING = ("_token_id", "add_bos_token", "add_eos_token", "add_sep_token")


def model_changes(header: Header, sound: Header) -> dict[str, Any]:
    """In the keys that describe the network."""
    prefix = f"{sound.architecture}."
    keys = [key for key in sound.metadata | header.metadata if key.startswith(prefix)]
    return changes_in(["general.architecture", *keys], header, sound)


def tokenizer_changes(header: Header, sound: Header) -> dict[str, Any]:
    """In the keys that decide how text splits."""
    keys = [key for key in sound.metadata | header.metadata if key.startswith(_TOKENIZER)]
    return changes_in([key for key in keys if not key.endswith(_MARKING)], header, sound)


def changes_in(keys: Iterable[str], header: Header, sound: Header) -> dict[str, Any]:
    theirs = {key: sound.metadata.get(key) for key in keys}
    return {key: new for key, new in theirs.items() if not _same(header.metadata.get(key), new)}


def describe(header: Header, changes: Changes) -> str:
    return some([_difference(key, header.metadata.get(key), new) for key, new in changes.items()])


def _difference(key: str, ours: Any, theirs: Any) -> str:
    name = key if key.isprintable() and len(key) < 80 else quote(key)
    if _show(ours) == _show(theirs):
        return f"{name} differs from the reference's"
    return f"{name} is {_show(ours)} ({_show(theirs)} in the reference)"


def _show(value: Any) -> str:
    if isinstance(value, Array):
        return f"a list of {len(value):,}"
    if isinstance(value, str):
        return quote(value, 40)
    if isinstance(value, float):
        return f"{value:.8g}"
    return "absent" if value is None else str(value).lower()


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Array) and isinstance(theirs, Array):
        return (ours.kind == theirs.kind and ours.raw() == theirs.raw()) or (
            ours.read() == theirs.read()
        )
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-6)
    return type(ours) is type(theirs) and ours == theirs
