"""JSON Lines, JSON arrays and objects one after another, read a row at a time."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TextIO

from cogexp.core.errors import DataError
from cogexp.data.read.decoding import TextFile
from cogexp.data.read.rows import (
    DECODER,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    Request,
    Row,
    check_depth,
    invalid_json,
    parse_json,
)
from cogexp.data.read.split_names import of_split
from cogexp.data.records.chats import is_turn
from cogexp.data.records.columns import count_known

_BLOCK = 1 << 20
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_OF_A_TASK = {"annotations", "completions", "result"}  # Label Studio may save a file for each
# Where the tools that export a whole project as one object keep its examples.
_PROJECTS = {
    ("rasa_nlu_data", "common_examples"): "Rasa",
    ("utterances",): "LUIS",
    ("assets", "utterances"): "Azure's language service",
}


def starts_with_a_row(head: str) -> bool:
    """Whether a file whose name does not say so holds JSON rows."""
    return re.match(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:', head) is not None


def read(file: TextFile, request: Request) -> Iterator[Row]:
    with file.open() as stream:
        if _has_a_row_a_line(file):
            yield from _lines(stream)
        else:
            yield from _Values(stream, str(file.path)).rows(request)


def _has_a_row_a_line(file: TextFile) -> bool:
    """Only then can reading go on after a broken row."""
    lines = [line for line in file.head.split("\n") if line.strip()][:5]
    if len(lines) == 1 and lines[0].startswith("{"):  # the first row may be longer than the head
        return ".jsonl" in file.path.name.lower()

    def is_row(line: str) -> bool:
        try:
            return line[0] in "{[" and isinstance(parse_json(line), dict | list)
        except BadRow:
            return False

    if len(lines) < 2 or (lines[0].lstrip().startswith("[") and not is_row(lines[0])):
        return False
    opens_a_longer_value = lines[0].rstrip().endswith(("[", "{"))
    return not opens_a_longer_value and any(map(is_row, lines))


def _lines(stream: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        where = f"line {number}"
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield Row(where, BadRow(TOO_LARGE, "Split it"))
            while line and not line.endswith("\n"):
                line = stream.readline(_BLOCK)
        # Files that were joined end to end can have a byte-order mark on any line.
        elif line := line.strip().lstrip("\ufeff").removesuffix(","):
            try:
                yield _row(where, parse_json(line))
            except BadRow as error:
                yield Row(where, error)


def _row(where: str, value: Any) -> Row:
    if isinstance(value, dict):
        return Row(where, value)
    if isinstance(value, list) and value and is_turn(value[0]):
        return Row(where, {"messages": value})
    if isinstance(value, list) and [type(item) for item in value] == [str, dict]:
        return Row(where, {"text": value[0], **value[1]}, tool="spaCy")
    if isinstance(value, str | None):
        return Row(where, {"text": value})
    return Row(where, BadRow('the row is not an object such as {"prompt": …, "response": …}'))


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _project(whole: dict[str, Any]) -> tuple[str, list[Any]] | None:
    for keys, tool in _PROJECTS.items():
        inner: Any = whole
        for key in keys:
            inner = inner.get(key) if isinstance(inner, dict) else None
        if (
            _holds_objects(inner)
            and "text" in inner[0]
            and inner[0].keys() & {"intent", "entities"}
        ):
            return tool, inner
    return None


def _rows_inside(whole: dict[str, Any], request: Request) -> list[Any] | None:
    """The rows of a file that is one object: {"data": [rows]}, or one of pandas' layouts."""
    values = list(whole.values())
    if isinstance(whole.get("data") or whole.get("task"), dict) and whole.keys() & _OF_A_TASK:
        return None
    if whole.keys() == {"classes", "annotations"} and isinstance(whole["annotations"], list):
        return whole["annotations"]  # spaCy's pairs, as annotators for it save them
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        names = [str(name) for name in whole["columns"]]
        if all(isinstance(row, list) and len(row) == len(names) for row in whole["data"]):
            return [dict(zip(names, row, strict=True)) for row in whole["data"]]
    lists = [value for value in values if isinstance(value, list) and value]
    objects = [value for value in values if isinstance(value, dict) and value]
    if not count_known(whole, request.cfg.columns):
        tables = [name for name, value in whole.items() if _holds_objects(value)]
        if tables and len(chosen := of_split(tables, request)) == 1:
            return whole[chosen[0]]
        if len(objects) == len(values) and all(count_known(v, request.cfg.columns) for v in values):
            return objects or None
    columns = [value for value in lists if not _holds_objects(value)]
    if len(columns) == len(values) and len(set(map(len, columns))) == 1:
        return [dict(zip(whole, row, strict=True)) for row in zip(*lists, strict=True)]
    numbered = objects and all(key.isdigit() for key in objects[0])
    if numbered and len(objects) == len(values):
        return [{name: whole[name].get(key) for name in whole} for key in objects[0]]
    return None


class _Values:
    """Reads values off a stream, holding little more than one of them in memory."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._position, self._line = "", 0, 1

    def rows(self, request: Request) -> Iterator[Row]:
        first = True
        while start := self._peek():
            if start == "[":
                yield from self._items()
            else:
                where, value = f"line {self._line}", self._value()
                alone = first and isinstance(value, dict) and not self._peek()
                tool, inside = (
                    (_project(value) or ("", _rows_inside(value, request))) if alone else ("", None)
                )
                if inside is None:
                    yield _row(where, value)
                for number, item in enumerate(inside or (), 1):
                    row = _row(f"item {number}", item)
                    yield replace(row, tool=tool) if tool else row
            first = False

    def _items(self) -> Iterator[Row]:
        self._advance(self._position + 1)
        count = 0
        turns: list[Any] = []
        while (start := self._peek()) != "]":
            if not start:
                raise DataError(
                    f"{self._name} ends at line {self._line}, before its array is closed. "
                    "The file is cut short: fetch or save it again."
                )
            count += 1
            where, value = f"item {count} (line {self._line})", self._value()
            if is_turn(value) and len(turns) == count - 1:
                turns.append(value)  # the array is one chat
            else:
                yield from (_row(f"item {n}", turn) for n, turn in enumerate(turns, 1))
                turns = []
                yield _row(where, value)
        self._advance(self._position + 1)
        if turns:
            yield _row("line 1", turns)

    def _peek(self) -> str:
        """The first character of what comes next, or "" at the end of the file."""
        while True:
            gap = _BETWEEN_VALUES.match(self._text, self._position)
            self._advance(gap.end() if gap else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
                if end - self._position > MAX_ROW_CHARACTERS:
                    raise BadRow(TOO_LARGE, "Split it")
                check_depth(value)
            except json.JSONDecodeError as error:
                self._read_on_or_raise(error)
            except RecursionError as error:
                raise self._fatal(BadRow(TOO_DEEP, "Flatten it")) from error
            except BadRow as error:
                raise self._fatal(error) from error
            except ValueError as error:
                raise self._fatal(BadRow("a number has thousands of digits")) from error
            else:
                self._advance(end)
                return value

    def _read_on_or_raise(self, error: json.JSONDecodeError) -> None:
        at_the_edge = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
        if at_the_edge and len(self._text) - self._position > MAX_ROW_CHARACTERS:
            raise self._fatal(BadRow(TOO_LARGE, "Save the rows as JSON Lines, or split it"))
        if not (at_the_edge and self._read_more()):
            self._advance(error.pos)
            raise self._fatal(invalid_json(error)) from error

    def _fatal(self, error: BadRow) -> DataError:
        """Nothing marks where the next row starts, so this one cannot be skipped."""
        return DataError(f"{self._name}, line {self._line}: {error}. {error.remedy}.")

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        more = self._stream.read(max(_BLOCK, len(self._text) - self._position))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
