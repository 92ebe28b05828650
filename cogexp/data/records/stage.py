"""The first stage: a path's rows as records, kept in the store."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cogexp.core import console
from cogexp.core.files import read_json, write_json
from cogexp.core.store import Entry, Store, fingerprint
from cogexp.data.examples import Record
from cogexp.data.read.rows import Request
from cogexp.data.read.sources import find_sources
from cogexp.data.records.calls import read_tool_list
from cogexp.data.records.reading import Item, ReadCounts, Tally, read_items
from cogexp.data.records.shapes import lacks_answer
from cogexp.data.stored import MappedRows, TableWriter, stream_rows

VERSION = 5
_SCHEMA = pa.schema({"record": pa.binary(), "source": pa.string()})


@dataclass(frozen=True)
class Records:
    """Some or all of the rows that were read from one path."""

    name: str  # of the file, or the path as it was given
    entry: Entry
    counts: ReadCounts  # of the whole path
    # One row for each record of the path: its digest, its prompt's, whether it continues, and
    # its answer's digest.
    marks: NDArray[np.uint64]
    indices: NDArray[np.intp]  # the records that belong to this part, in rising order

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def digests(self) -> NDArray[np.uint64]:
        return self.marks[self.indices, 0]

    @property
    def prompts(self) -> NDArray[np.uint64]:
        return self.marks[self.indices, 1]

    @property
    def answers(self) -> NDArray[np.uint64]:
        return self.marks[self.indices, 3]

    @property
    def continues(self) -> NDArray[np.bool_]:
        """Whether each record's text goes on from the one before it in this part."""
        adjacent = np.diff(self.indices, prepend=-2) == 1
        return adjacent & (self.marks[self.indices, 2] == 1)

    @cached_property
    def unanswered(self) -> NDArray[np.bool_]:
        return np.fromiter((lacks_answer(record) for record, _ in self.stream()), bool)

    @property
    def key(self) -> str:
        return hashlib.sha256(self.digests.tobytes() + self.continues.tobytes()).hexdigest()[:20]

    def where(self, chosen: NDArray[np.bool_]) -> Self:
        return replace(self, indices=self.indices[chosen])

    def stream(self) -> Iterator[tuple[Record, str]]:
        """Each record with its source."""
        keep = np.zeros(len(self.marks), bool)
        keep[self.indices] = True
        for row in stream_rows(self.entry.path / "records.arrow", keep):
            yield json.loads(row["record"]), row["source"]

    def mapped(self) -> Sequence[Record]:
        return MappedRows(self.entry.path / "records.arrow", self.indices, _record)

    def sources(self) -> Sequence[str]:
        return MappedRows(self.entry.path / "records.arrow", self.indices, _source)


def _source(row: Any) -> str:
    return row["source"][0].as_py()


def _record(row: Any) -> Record:
    return json.loads(row["record"][0].as_py())


def read_records(path: str, request: Request, store: Store) -> Records:
    sources = find_sources(path, request)
    cfg = request.cfg
    inputs = {
        "version": VERSION,
        "sources": [[source.name, source.content_key()] for source in sources],
        "notes": list(request.notes),  # on files that were left out
        "part": [request.split, request.split_is_required, request.subset, cfg.eval_split],
        "columns": [cfg.columns, bool(cfg.columns) and request.may_have_other_columns],
        "tools": cfg.tools and fingerprint(json.dumps(read_tool_list(cfg.tools))),
        "guessed": dict(request.guessed),
        "system": cfg.system,
        "answers": [request.needs_answer, request.may_lack_answer, request.text_is_prompt],
        "encoding": cfg.encoding,
        "skip_bad_rows": cfg.skip_bad_rows,
    }
    name = sources[0].name if len(sources) == 1 else path

    def make(folder: Path) -> None:
        counts = ReadCounts()
        _write(folder, read_items(path, sources, request, counts), counts)

    return _opened(name, store.get("records", inputs, make, f"the rows of {name}"))


def rewritten(
    records: Records, change: Callable[[Record], Record | None], key: Any, store: Store
) -> Records:
    """`change` meets the records in their order, and gives None for one to leave out."""

    rows = ((change(old), source) for old, source in records.stream())
    return _in_place_of(records, rows, key, store)


def extended(
    records: Records, more: Iterable[tuple[Record, str]], key: Any, store: Store
) -> Records:
    """With `more` after them: records with their sources, for which `key` stands."""
    return _in_place_of(records, chain(records.stream(), more), ["and", key], store)


def _in_place_of(
    records: Records, rows: Iterable[tuple[Record | None, str]], key: Any, store: Store
) -> Records:
    items = (
        Item(new, json.dumps(new, ensure_ascii=False).encode(), source, False, None)
        for new, source in rows
        if new is not None
    )
    inputs = {"version": VERSION, "of": [records.entry.key, records.key], "change": key}
    label = f"the changed rows of {records.name}"
    entry = store.get("records", inputs, lambda x: _write(x, items, records.counts), label)
    return _opened(records.name, entry)


def _opened(name: str, entry: Entry) -> Records:
    saved = read_json(entry.path / "counts.json")
    counts = ReadCounts(**saved | {"bad": Tally(**saved["bad"])})
    marks = np.load(entry.path / "marks.npy")
    return Records(name, entry, counts, marks, np.arange(len(marks)))


def _write(folder: Path, items: Iterable[Item], counts: ReadCounts) -> None:
    marks = array("Q")
    with TableWriter(folder / "records.arrow", _SCHEMA) as table:
        for item in console.progress("Reading", None, " rows", iterable=items):
            source = item.source.encode(errors="replace")  # a file's name may be any bytes
            table.add(item.json, source, size=len(item.json))
            marks.extend(
                (item.digest(), item.prompt_digest(), item.continues, item.answer_digest())
            )
    np.save(folder / "marks.npy", np.frombuffer(marks, np.uint64).reshape(-1, 4))
    write_json(folder / "counts.json", asdict(counts))
