"""Choosing among files, sheets or splits by names such as train, valid and test."""

import re
from collections.abc import Sequence

from cogexp.core.errors import DataError
from cogexp.data.read.rows import Request

_USUAL = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def of_split(names: Sequence[str], request: Request, owner: str) -> list[str]:
    """Those of `names` that belong to the requested split: all, if none is named for it."""
    wanted = _usual(request.split)
    chosen = [name for name in names if name == request.split]
    chosen = chosen or [name for name in names if wanted in _words(name)]
    if not chosen and wanted == "train" and request.cfg.eval_split:
        chosen = [name for name in names if _usual(request.cfg.eval_split) not in _words(name)]
    if not chosen:
        if request.split_is_required:
            raise DataError(f"{owner} has no split {request.split}. It has: {_few(names)}.")
        return list(names)
    if wanted == "train":
        chosen = [n for n in names if n in chosen or not _words(n) & {"validation", "test"}]
    if others := [name for name in names if name not in chosen]:
        request.notes.append(f"Not in the {request.split} split, so left out: {_few(others)}.")
    return chosen


def _usual(word: str) -> str:
    return _USUAL.get(word.lower(), word.lower())


def _words(name: str) -> set[str]:
    return {_usual(word) for word in re.findall(r"[a-z]+", name.lower())}


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6:,} more" if len(names) > 6 else "")
