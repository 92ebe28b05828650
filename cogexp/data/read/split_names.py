"""Choosing among files, sheets or a column's values by names such as train, valid and test."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cogexp.core.errors import DataError
from cogexp.data.read.rows import Request, is_blank, simplify

_USUAL = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
_SPLIT_COLUMN = re.compile(r"(.*_)?(split|partition|ml_use)")


def of_split(names: Sequence[str], request: Request) -> list[str]:
    """Those of `names` that belong to the requested split: all, if none is named for it."""
    request.offered.update(dict.fromkeys(names))
    wanted = _usual(request.split)
    chosen = _named_for(request.split, names)
    if not chosen and wanted == "train" and request.cfg.eval_split:
        chosen = [name for name in names if _usual(request.cfg.eval_split) not in _words(name)]
    if not chosen:
        return [x for x in names if wanted == "train" or "train" not in _words(x)] or list(names)
    if wanted == "train":
        chosen = [n for n in names if n in chosen or not _words(n) & {"validation", "test"}]
    if others := [name for name in names if name not in chosen]:
        request.notes.append(f"Not in the {request.split} split, so left out: {_few(others)}.")
    return chosen


def check_split(request: Request, path: str) -> None:
    """Once a path's files, sheets and columns have all had their turn to offer it."""
    if not request.split_is_required or _named_for(request.split, list(request.offered)):
        return
    if request.offered:
        raise DataError(f"{path} has no split {request.split}. It has: {_few([*request.offered])}.")
    raise DataError(
        f"{path} is one file or table with no column of splits, so it has no split "
        f"{request.split}. Remove data.split and data.eval_split; data.eval_path names a file to "
        "hold out."
    )


def split_of(value: Any) -> str:
    """A row whose cell is blank is trained on."""
    return "train" if is_blank(value) else _usual(str(value).strip())


def split_column(
    first: Sequence[Mapping[str, Any]],
    again: Callable[[], Iterable[Mapping[str, Any]]],
    request: Request,
) -> str | None:
    """Whatever its name. But "train" may be a class too, so then all its values are looked at."""
    usual, named = set(_USUAL.values()), set(map(simplify, request.cfg.columns.values()))
    for name in first[0] if first and not request.is_for_prediction else ():
        values = [x for cells in first if isinstance(x := cells.get(name), str) and 0 < len(x) < 30]
        if simplify(name) in named or not (seen := set(map(split_of, values))) & usual:
            continue
        if _SPLIT_COLUMN.fullmatch(simplify(name)):
            return name
        if seen <= usual and 2 * len(values) > len(first):
            seen = {split_of(cells.get(name)) for cells in again()}
            if {"train"} < seen <= usual:
                return name
    return None


def _named_for(split: str, names: Sequence[str]) -> list[str]:
    exact = [name for name in names if name == split]
    return exact or [x for x in names if _usual(split) in {_usual(x), *_words(x)}]


def are_splits(names: Iterable[str]) -> bool:
    return all(name.lower() in _USUAL for name in names)


def _usual(word: str) -> str:
    return _USUAL.get(word.lower(), word.lower())


def _words(name: str) -> set[str]:
    return {_usual(word) for word in re.findall(r"[a-z]+", name.lower())}


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6:,} more" if len(names) > 6 else "")
