"""From a path to records, one at a time, with an account of all that happened to them."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError
from cogexp.data.examples import Record
from cogexp.data.read.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    BadRow,
    Request,
    Row,
    as_text,
    is_blank,
    whole_request,
)
from cogexp.data.read.sources import Source, find_sources
from cogexp.data.records.calls import read_tool_list
from cogexp.data.records.chats import check_chat
from cogexp.data.records.columns import ASKED, Layout
from cogexp.data.records.layouts import layouts_of
from cogexp.data.records.shapes import is_kept, lacks_answer, opened, to_record, way_in

_ROWS_THAT_SHOW_THE_SHAPE, _ROWS_PAST_A_BAD_ONE = 100, 20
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
    unwanted: int = 0  # they say that they are not to be trained
    bad: Tally = field(default_factory=Tally)
    is_text: bool = False
    labelled: bool = False  # the answers' column is one of labels
    shapes: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)  # what a chat template must show
    notes: list[str] = field(default_factory=list)
    guessed: dict[str, str] = field(default_factory=dict)
    asked: dict[str, str] = field(default_factory=dict)  # role -> column, of what the model reads


@dataclass(frozen=True, slots=True)
class Item:
    """A record, and what is stored with it."""

    record: Record
    json: bytes
    source: str
    continues: bool
    cells: Any  # the row as the file has it

    def digest(self) -> int:
        return _digest(self.json)

    def answer_digest(self) -> int:
        last = self.record.get("messages", [{}])[-1]
        return _digest(_ENCODE([last.get("content"), last.get("tool_calls")]).encode())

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
    if request.may_lack_answer and len(sources) > 1 and not request.text_is_prompt:
        request.text_is_prompt = any(_has_chats(source, request) for source in sources)
    for source in sources:
        yield from _read_source(source, tools, request, counts)
    counts.notes, counts.guessed = list(dict.fromkeys(request.notes)), request.guessed
    if not counts.rows:
        if counts.unwanted:
            raise DataError(f"{path}: every row is marked as not to be trained. Check its flags.")
        if counts.bad.count:
            raise DataError(f"{path} has only bad rows. The first is {counts.bad.first}.")
        raise DataError(f"{path} is empty: it has no rows of data. Fetch or save it again.")


def _has_chats(source: Source, request: Request) -> bool:
    items = _read_source(source, [], replace(request, notes=[], guessed={}), ReadCounts())
    return any("messages" in item.record for item in islice(items, 1))


def _read_source(
    source: Source, tools: list[Record], request: Request, counts: ReadCounts
) -> Iterator[Item]:
    rows = source.rows() if request.is_for_prediction else _without_blanks(source.rows(), counts)
    first = list(_first_rows(rows))
    way = (
        way_in(sound[0], request.cfg.columns, request.needs_answer)
        if (sound := _cells(first))
        else ()
    )
    if way:
        request.notes.append(f'The rows of {source.name} lie inside "{".".join(way)}".')
        first, rows = list(_opened(first, way)), _opened(rows, way)

    def again() -> Iterator[Mapping[str, Any]]:
        notes = list(request.notes)
        try:
            yield from (
                x.cells for x in _opened(source.rows(), way) if not isinstance(x.cells, BadRow)
            )
        finally:
            request.notes[:] = notes  # the first reading makes them

    layouts = layouts_of(_cells(first), again, request, source.path)

    def read(row: Row) -> tuple[Item | None, Layout]:
        if isinstance(row.cells, BadRow):
            raise row.cells
        layout = layouts.of(row.cells)
        if request.needs_answer and not is_kept(row.cells, layout):
            return None, layout
        return _item(row, _record(row, layout, tools, request), source.name), layout

    def is_sound(row: Row) -> bool:
        with suppress(BadRow):
            return bool(read(row))
        return False

    last = None
    for row in chain(first, rows):
        try:
            item, layout = read(row)
        except BadRow as error:
            if not request.cfg.skip_bad_rows:
                may_skip = request.needs_answer and any(map(is_sound, first))
                raise error.at(f"{source.path}, {row.where}", may_skip) from error
            counts.bad.add(f"{source.name}, {row.where}: {error}")
            continue
        if item is None:
            counts.unwanted += 1
            continue
        if counts.rows and counts.is_text != (layout.shape == "text"):
            raise DataError(
                f"{source.path}, {row.where}: plain text and questions with answers are mixed. "
                "Name the files of one kind, with a glob such as '*.jsonl'."
            )
        if layout is not last:
            _note_layout(last := layout, request.cfg, counts)
        _count(item, counts)
        counts.labelled = counts.labelled or layouts.has_labels
        yield item


def _cells(rows: Iterable[Row]) -> list[Mapping[str, Any]]:
    return [row.cells for row in rows if not isinstance(row.cells, BadRow)]


def _opened(rows: Iterable[Row], way: tuple[str, ...]) -> Iterator[Row]:
    for row in rows:
        if not way or isinstance(row.cells, BadRow):
            yield row
        else:
            inner = enumerate(opened(row.cells, way), 1)
            yield from (Row(f"{row.where}, part {number}", cells) for number, cells in inner)


def _without_blanks(rows: Iterable[Row], counts: ReadCounts) -> Iterator[Row]:
    for row in rows:
        if isinstance(row.cells, BadRow) or row.continues:
            yield row
        elif all(map(is_blank, row.cells.values())):
            counts.blank += 1
        else:
            yield row


def _first_rows(rows: Iterator[Row]) -> Iterator[Row]:
    """A few past a bad row at most, where reading on for the shape might take long."""
    for row in islice(rows, _ROWS_THAT_SHOW_THE_SHAPE):
        yield row
        if isinstance(row.cells, BadRow):
            yield from islice(rows, _ROWS_PAST_A_BAD_ONE)
            return


def _record(row: Row, layout: Layout, tools: list[Record], request: Request) -> Record:
    assert not isinstance(row.cells, BadRow)
    if row.continues:  # inside a document, even a passage of blank lines is kept
        return {"text": as_text(row.cells["text"])}
    needs_answer = request.needs_answer and not request.may_lack_answer
    record = to_record(row.cells, layout, needs_answer, request.is_for_prediction)
    if request.may_lack_answer and "messages" in record and not lacks_answer(record):
        check_chat(record["messages"])
    if "messages" in record:
        if tools:
            record.setdefault("tools", tools)
        if request.cfg.system and record["messages"][0]["role"] != "system":
            record["messages"].insert(0, {"role": "system", "content": request.cfg.system})
    return record


def _item(row: Row, record: Record, name: str) -> Item:
    text = _ENCODE(record)
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE, "Split it")
    try:
        cells = row.written or row.cells
        return Item(record, text.encode(), f"{name}, {row.where}", row.continues, cells)
    except UnicodeEncodeError as error:
        before = re.sub(r".*\"", "", text[max(0, error.start - 20) : error.start])
        raise BadRow(
            f"there is a broken character after {before!r}",
            "Save the file as UTF-8 or set data.encoding",
        ) from error


def _note_layout(layout: Layout, cfg: DataConfig, counts: ReadCounts) -> None:
    if layout.description not in counts.shapes and len(counts.shapes) < 3:
        counts.shapes.append(layout.description)
    if not counts.asked or ("messages" in counts.asked) == (layout.shape == "chat"):
        ignored = {role: "" for role in ASKED if cfg.columns.get(role) == ""}
        counts.asked = ignored | layout.asked | counts.asked


def _count(item: Item, counts: ReadCounts) -> None:
    counts.rows += 1
    counts.is_text = "text" in item.record
    found = ["tools"] if "tools" in item.record else []
    for turn in item.record.get("messages", ()):
        if "tool_calls" in turn:
            found.append("calls")
        elif turn["role"] in ("system", "tool"):
            found.append("system" if turn["role"] == "system" else "results")
    counts.features += [name for name in dict.fromkeys(found) if name not in counts.features]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def reading_lines(path: str, counts: ReadCounts, duplicates: int) -> Iterator[str]:
    """The lines to say. After the last, it warns of skipped rows, so that the run keeps that."""
    facts = [f"{counted(counts.rows, 'row')} read", counted(duplicates, "duplicate")]
    if counts.blank:
        facts.append(f"{counted(counts.blank, 'blank row')} left out")
    if counts.unwanted:
        facts.append(f"{counted(counts.unwanted, 'row')} left out as marked not to be trained")
    yield f"{path}: {', '.join(facts)}. Shape: {'; '.join(counts.shapes)}."
    yield from (f"  {note}" for note in counts.notes[:5])
    if len(counts.notes) > 5:
        yield f"  {counted(len(counts.notes) - 5, 'more note')} like these."
    if counts.bad.count:
        skipped = counted(counts.bad.count, "bad row")
        console.warn(f"{skipped} skipped. The first is {counts.bad.first}.")


def warn_of(tally: Tally, part: str, problem: str) -> None:
    if tally.count:
        console.warn(f"{counted(tally.count, f'{part} row')} {problem} (first: {tally.first}).")
