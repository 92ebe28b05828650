"""From a path to records, one at a time, with a count of all that happened on the way."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice, product
from typing import Any

from cogexp.config.data import DataConfig
from cogexp.data.columns import Layout, UnknownShape, recognise
from cogexp.data.examples import Record
from cogexp.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Request, Row, whole_request
from cogexp.data.shapes import to_record
from cogexp.data.sources import Source, find_sources
from cogexp.data.tool_lists import read_tool_list
from cogexp.data.values import as_text, is_blank
from cogexp.errors import DataError

_ROWS_THAT_SHOW_THE_SHAPE = 100
_ENCODE = json.JSONEncoder(ensure_ascii=False).encode


@dataclass
class Tally:
    """How often something happened, and where it first did."""

    count: int = 0
    first: str = ""

    def add(self, place: str) -> None:
        self.count, self.first = self.count + 1, self.first or place


@dataclass
class ReadCounts:
    rows: int = 0
    blank: int = 0
    bad: Tally = field(default_factory=Tally)
    is_text: bool = False
    shapes: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)  # what a chat template must show
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Item:
    """A record, and what is stored with it."""

    record: Record
    json: bytes
    source: str
    continues: bool

    def digest(self) -> int:
        return _digest(self.json)

    def prompt_digest(self) -> int:
        """The same for rows that ask the same, whatever their answers, case and spacing."""
        if "text" in self.record:
            asked = self.record["text"]
        else:
            asked = " \0 ".join(
                turn["content"] for turn in self.record["messages"] if turn["role"] != "assistant"
            )
        return _digest(b" ".join(asked.lower().encode().split()))


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def read_path(cfg: DataConfig) -> Iterator[Record]:
    """The records of `cfg.path`, with no tokenizer, no store and nothing printed."""
    request = whole_request(cfg.path, cfg)
    items = read_items(cfg.path, find_sources(cfg.path, request), request, ReadCounts())
    return (item.record for item in items)


def read_items(
    path: str, sources: Sequence[Source], request: Request, counts: ReadCounts
) -> Iterator[Item]:
    """Every usable row of `sources`. `counts` is complete once they have all been taken."""
    tools = read_tool_list(request.cfg.tools) if request.cfg.tools else []
    for source in sources:
        yield from _read_source(source, tools, request, counts)
    counts.notes = request.notes
    if not counts.rows:
        if counts.bad.count:
            raise DataError(f"{path} has only bad rows. The first is {counts.bad.first}.")
        raise DataError(f"{path} is empty: it has no rows of data. Fetch or save it again.")


def _read_source(
    source: Source, tools: list[Record], request: Request, counts: ReadCounts
) -> Iterator[Item]:
    rows = _without_blanks(source.rows(), counts)
    # A bad row is reported at once, where reading on for the shape might take long.
    first = list(_until_bad(islice(rows, _ROWS_THAT_SHOW_THE_SHAPE), request))
    layouts = _Layouts(first, request, source.path)
    for row in chain(first, rows):
        try:
            if isinstance(row.cells, BadRow):
                raise row.cells
            layout = layouts.of(row.cells)
            item = _item(row, _record(row.cells, row.continues, layout, tools), source.name)
        except BadRow as error:
            if not request.cfg.skip_bad_rows:
                raise error.at(f"{source.path}, {row.where}") from error
            counts.bad.add(f"{source.name}, {row.where}: {error}")
            continue
        if counts.rows and counts.is_text != (layout.shape == "text"):
            raise DataError(
                f"{source.path}, {row.where}: plain text and questions with answers are mixed. "
                "Name the files of one kind, with a glob such as '*.jsonl'."
            )
        _count(item, layout.description, counts)
        yield item


def _without_blanks(rows: Iterable[Row], counts: ReadCounts) -> Iterator[Row]:
    for row in rows:
        if isinstance(row.cells, BadRow) or row.continues:
            yield row
        elif all(map(is_blank, row.cells.values())):
            counts.blank += 1
        else:
            yield row


def _until_bad(rows: Iterable[Row], request: Request) -> Iterator[Row]:
    for row in rows:
        yield row
        if isinstance(row.cells, BadRow) and not request.cfg.skip_bad_rows:
            return


def _record(
    cells: Mapping[str, Any], continues: bool, layout: Layout, tools: list[Record]
) -> Record:
    if continues:  # inside a document, even a passage of blank lines is kept
        return {"text": as_text(cells["text"])}
    record = to_record(cells, layout)
    if tools and "messages" in record:
        record.setdefault("tools", tools)
    return record


def _item(row: Row, record: Record, name: str) -> Item:
    text = _ENCODE(record)
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE, "Split it")
    try:
        return Item(record, text.encode(), f"{name}, {row.where}", row.continues)
    except UnicodeEncodeError as error:
        before = re.sub(r".*\"", "", text[max(0, error.start - 20) : error.start])
        raise BadRow(
            f"there is a broken character after {before!r}",
            "Save the file as UTF-8 or set data.encoding",
        ) from error


def _count(item: Item, shape: str, counts: ReadCounts) -> None:
    counts.rows += 1
    counts.is_text = "text" in item.record
    if shape not in counts.shapes and len(counts.shapes) < 3:
        counts.shapes.append(shape)
    found = ["tools"] if "tools" in item.record else []
    for turn in item.record.get("messages", ()):
        if "tool_calls" in turn:
            found.append("calls")
        elif turn["role"] in ("system", "tool"):
            found.append("system" if turn["role"] == "system" else "results")
    counts.features += [name for name in dict.fromkeys(found) if name not in counts.features]


class _Layouts:
    """Each row's layout. Rows of a JSON file may differ, but one that lacks a key is just bad."""

    def __init__(self, first: Sequence[Row], request: Request, path: str) -> None:
        self._chosen, self._path = request.cfg.columns, path
        self._for_names = lru_cache(maxsize=1024)(self._choose)
        self._usual: Layout | None = None
        seen = Counter(tuple(row.cells) for row in first if not isinstance(row.cells, BadRow))
        mappings = [self._chosen, {}] if request.may_have_other_columns else [self._chosen]
        failures = []
        for chosen, (names, _) in product(mappings, seen.most_common()):
            try:
                self._usual, self._chosen = recognise(names, chosen), chosen
                return
            except UnknownShape as error:
                failures.append(error)
        if failures:
            raise DataError(f"{path}: {failures[0]}")

    def of(self, cells: Mapping[str, Any]) -> Layout:
        return self._for_names(tuple(cells))

    def _choose(self, names: tuple[str, ...]) -> Layout:
        try:
            own = recognise(names, self._chosen)
        except UnknownShape as error:
            if self._usual is None:
                raise DataError(f"{self._path}: {error}") from error
            return self._usual
        usual = self._usual = self._usual or own
        only_lacks_keys = set(own.columns.values()) <= set(usual.columns.values())
        other_kind = (own.shape == "text") != (usual.shape == "text")
        return usual if only_lacks_keys or other_kind else own
