"""From a path to records, one at a time, with an account of all that happened to them."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from typing import Any

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.console import counted
from cogexp.core.errors import DataError
from cogexp.data.examples import ROWS_READ, Record
from cogexp.data.frames import spellings_of
from cogexp.data.read.rows import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    UNLABELLED,
    BadRow,
    Request,
    Row,
    as_text,
    whole_request,
)
from cogexp.data.read.sources import Source, find_sources
from cogexp.data.read.split_names import check_split, of_split, split_of
from cogexp.data.records.annotations import Form, Marks, form_of
from cogexp.data.records.calls import read_tool_list
from cogexp.data.records.chats import check_chat
from cogexp.data.records.columns import ASKED, Layout
from cogexp.data.records.opening import OpenSource, cells_of
from cogexp.data.records.shapes import is_kept, lacks_answer, to_record

_UNWANTED, _OF_OTHER_SPLITS = "as marked not to be trained", "as part of another split"
_SINGLE_LABELS = Form()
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
    left_out: dict[str, int] = field(default_factory=dict)  # by the reason
    bad: Tally = field(default_factory=Tally)
    is_text: bool = False
    labelled: bool = False  # the answers' column is one of labels
    recognised: list[str] = field(default_factory=list)  # the tool, the form of answer, the split
    parts: list[str] = field(default_factory=list)  # "validation" and "test", in a split column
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
    if request.may_lack_answer and len(sources) > 1 and not request.text_is_prompt:
        request.text_is_prompt = any(_has_chats(source, sources, request) for source in sources)
    reader = _Reader(path, sources, request, counts)
    for source in sources:
        yield from reader.items(OpenSource(source, sources, request))
    counts.notes, counts.guessed = list(dict.fromkeys(request.notes)), request.guessed
    if not counts.rows:
        if counts.left_out:
            raise DataError(f"{path}: every row is left out, {' or '.join(counts.left_out)}.")
        if counts.bad.count:
            raise DataError(f"{path} has only bad rows. The first is {counts.bad.first}.")
        raise DataError(f"{path} is empty: it has no rows of data. Fetch or save it again.")


def _has_chats(source: Source, sources: Sequence[Source], request: Request) -> bool:
    file = OpenSource(source, sources, replace(request, notes=[], guessed={}))
    return any(file.layouts.of(x).shape != "text" for x in islice(cells_of(file.first), 1))


class _Reader:
    """What holds for all the files of one path."""

    def __init__(
        self, path: str, sources: Sequence[Source], request: Request, counts: ReadCounts
    ) -> None:
        self._path, self._sources, self._request, self._counts = path, sources, request, counts
        self._tools = read_tool_list(request.cfg.tools) if request.cfg.tools else []
        self._form: Form | None = None
        self._splits: list[str] | None = None  # the values of a split column that are wanted

    def items(self, file: OpenSource) -> Iterator[Item]:
        request, counts, source = self._request, self._counts, file.source
        self._recognise(file.export.name)
        if file.split_column and self._splits is None:
            self._splits = self._choose_splits(file)
        check_split(request, self._path)
        if file.layouts.has_marks and self._form is None:
            self._form = self._find_form(file)
        is_object = self._form is not None and self._form.is_object
        counts.labelled |= file.layouts.has_labels and not is_object
        last = None
        for row in file.rows:
            try:
                item, layout = self._read(row, file)
            except BadRow as error:
                if not request.cfg.skip_bad_rows:
                    may_skip = request.needs_answer and self._has_a_sound_row(file)
                    raise error.at(f"{source.path}, {row.where}", may_skip) from error
                counts.bad.add(f"{source.name}, {row.where}: {error}")
                continue
            if isinstance(item, str):
                counts.left_out[item] = counts.left_out.get(item, 0) + 1
                continue
            if counts.rows and counts.is_text != (layout.shape == "text"):
                raise DataError(
                    f"{source.path}, {row.where}: plain text and questions with answers are mixed. "
                    "Name the files of one kind, with a glob such as '*.jsonl'."
                )
            if layout is not last:
                _note_layout(last := layout, request.cfg, counts)
            _count(item, counts)
            yield item
        counts.blank += file.blank

    def _read(self, row: Row, file: OpenSource) -> tuple[Item | str, Layout]:
        """The row's item, or why it is left out."""
        request, cells = self._request, row.cells
        if isinstance(cells, BadRow):
            raise cells
        why = "" if request.is_for_prediction else row.left_out
        if self._splits is not None:
            if split_of(cells.get(file.split_column or "")) not in self._splits:
                why = _OF_OTHER_SPLITS
            cells = file.without_split(cells)
        layout = file.layouts.of(cells)
        if not why and request.needs_answer and not is_kept(cells, layout):
            why = _UNWANTED
        if not why and self._form and file.layouts.has_marks and self._rewrites(cells, layout):
            answer = self._form.answer(file.layouts.marks(cells, layout, row.written))
            cells = {**cells, layout.columns["output"]: answer}
            why = UNLABELLED if answer is None and file.export.may_be_unlabelled else ""
        if why == UNLABELLED and request.may_lack_answer:
            cells, why = {**cells, layout.columns.get("output", ""): None}, ""
        if why:
            return why, layout
        record = _record(cells, row.continues, layout, self._tools, request)
        return _item(row, record, file.source.name), layout

    def _rewrites(self, cells: Mapping[str, Any], layout: Layout) -> bool:
        """One label in a cell is the answer as it stands, and the commonest case by far."""
        label = cells.get(layout.columns.get("output", ""))
        is_bare = isinstance(label, str) and label[:1].isalnum() and label[-1].isalnum()
        return layout.shape == "instruction" and not (is_bare and self._form == _SINGLE_LABELS)

    def _has_a_sound_row(self, file: OpenSource) -> bool:
        for row in file.first:
            with suppress(BadRow):
                return bool(self._read(row, file))
        return False

    def _recognise(self, what: str) -> None:
        if what and what not in self._counts.recognised:
            self._counts.recognised.append(what)

    def _all(self, open_one: OpenSource) -> Iterator[OpenSource]:
        for source in self._sources:
            is_open = source is open_one.source
            yield open_one if is_open else OpenSource(source, self._sources, replace(self._request))

    def _choose_splits(self, first: OpenSource) -> list[str]:
        sizes = Counter(
            split_of(cells.get(file.split_column or ""))
            for file in self._all(first)
            for cells in file.again()
        )
        listed = ", ".join(f"{name} {size:,}" for name, size in sizes.most_common(6))
        self._recognise(f'"{first.split_column}" as the split ({listed})')
        chosen = of_split(list(sizes), replace(self._request, notes=[]))
        if split_of(self._request.split) == "train":
            parts = [name for name in ("validation", "test") if name in sizes]
            if trained := [name for name in chosen if name not in parts]:
                chosen, self._counts.parts = trained, parts
        return chosen

    def _find_form(self, first: OpenSource) -> Form:
        """From all rows, since one with two labels may come late. Held-out data follows it."""

        def marks() -> Iterator[Marks]:
            for file in self._all(first):
                for cells in file.again() if file.layouts.has_marks else ():
                    with suppress(BadRow):  # reading it in earnest will say so
                        if (layout := file.layouts.of(cells)).shape == "instruction":
                            yield file.layouts.marks(cells, layout)

        layouts, request = first.layouts, self._request
        if layouts.are_single_labels and len(self._sources) == 1:
            form = _SINGLE_LABELS
        else:
            form = form_of(marks(), first.export.may_be_unlabelled, layouts.are_in_cells)
        if "form" in request.guessed:
            trained = Form(**json.loads(request.guessed["form"]))
            is_none = trained.blank_is_none or form.blank_is_none
            form = replace(
                trained, separator=form.separator or trained.separator, blank_is_none=is_none
            )
        request.guessed = request.guessed | {"form": json.dumps(asdict(form))}
        self._recognise(form.description)
        return form


def _record(
    cells: Mapping[str, Any], continues: bool, layout: Layout, tools: list[Record], request: Request
) -> Record:
    if continues:  # inside a document, even a passage of blank lines is kept
        return {"text": as_text(cells["text"])}
    needs_answer = request.needs_answer and not request.may_lack_answer
    record = to_record(cells, layout, needs_answer, request.is_for_prediction)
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


def read_whole(request: Request, counts: ReadCounts) -> Iterator[Item]:
    """Every item of `data.path`, with its labels spelt as a run spells them, and then a word on
    what was read. For the tools, which store nothing."""
    path, digests = request.cfg.path, set()
    sources = find_sources(path, request)
    read = read_items(path, sources, request, counts)
    head = list(islice(read, 4 * ROWS_READ))
    spellings = spellings_of((item.record for item in head), counts.labelled)
    for item in console.progress("Reading", None, " rows", iterable=chain(head, read)):
        digests.add(item.digest())
        yield replace(item, record=spellings.record(item.record))
    name = sources[0].name if len(sources) == 1 else path
    for line in chain(reading_lines(name, counts, counts.rows - len(digests)), spellings.lines()):
        console.say(line)


def reading_lines(path: str, counts: ReadCounts, duplicates: int) -> Iterator[str]:
    """The lines to say. After the last, it warns of skipped rows, so that the run keeps that."""
    facts = [f"{counted(counts.rows, 'row')} read", counted(duplicates, "duplicate")]
    if counts.blank:
        facts.append(f"{counted(counts.blank, 'blank row')} left out")
    facts += [f"{counted(count, 'row')} left out {why}" for why, count in counts.left_out.items()]
    yield f"{path}: {', '.join(facts)}. Shape: {'; '.join(counts.shapes)}."
    if counts.recognised:
        yield f"  Recognised: {'; '.join(counts.recognised)}."
    yield from (f"  {note}" for note in counts.notes[:5])
    if len(counts.notes) > 5:
        yield f"  {counted(len(counts.notes) - 5, 'more note')} like these."
    if counts.bad.count:
        skipped = counted(counts.bad.count, "bad row")
        console.warn(f"{skipped} skipped. The first is {counts.bad.first}.")


def warn_of(tally: Tally, part: str, problem: str) -> None:
    if tally.count:
        console.warn(f"{counted(tally.count, f'{part} row')} {problem} (first: {tally.first}).")
