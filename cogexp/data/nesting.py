"""Rows inside a row, as SQuAD keeps questions inside paragraphs inside articles."""

from collections.abc import Mapping
from typing import Any

from cogexp.data.chats import is_turn
from cogexp.data.columns import UnknownShape, recognise

Cells = Mapping[str, Any]
_DEEPEST = 3


def way_in(cells: Cells, chosen: Mapping[str, str], needs_answer: bool) -> tuple[str, ...]:
    """The nested columns to open, in order, to come to questions and answers. Empty for none."""
    level: list[tuple[tuple[str, ...], Cells]] = [((), cells)]
    for _ in range(_DEEPEST + 1):
        if found := [way for way, row in level if _is_whole(row, chosen, needs_answer, bool(way))]:
            return found[0] if len(found) == 1 else ()
        level = [
            ((*way, name), inner)
            for way, row in level[:16]
            for name, value in row.items()
            if _holds_rows(value)
            for inner in opened(row, (name,))[:1]
        ]
    return ()


def opened(cells: Cells, way: tuple[str, ...]) -> list[Cells]:
    """The inner rows, each with the columns of those around it."""
    if not way or not _holds_rows(inner := cells.get(way[0])):
        return [cells]
    outer = {name: value for name, value in cells.items() if name != way[0]}
    rows: list[Any] = inner if isinstance(inner, list) else [inner]
    return [row for each in rows for row in opened(outer | each, way[1:])]


def _holds_rows(value: Any) -> bool:
    rows = value if isinstance(value, list) else [value]
    return bool(rows) and all(isinstance(row, dict) and not is_turn(row) for row in rows)


def _is_whole(cells: Cells, chosen: Mapping[str, str], needs_answer: bool, nested: bool) -> bool:
    try:
        layout = recognise(list(cells), chosen, needs_answer)
    except UnknownShape:
        return False
    asked = cells.get(layout.columns.get("instruction") or layout.columns.get("text", ""))
    if layout.shape == "text":
        return isinstance(asked, str) and not nested  # a nested "text" may be anything
    return not _wraps_a_chat(asked)


def _wraps_a_chat(value: Any) -> bool:
    """As OpenAI's preference and batch files do."""
    return isinstance(value, dict) and "messages" in value
