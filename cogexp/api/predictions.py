"""A reply for each row of a data file, in flat memory, and going on after a kill."""

import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from filelock import FileLock, Timeout

from cogexp.api.model import find_model
from cogexp.api.options import PredictOptions
from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.console import counted
from cogexp.core.errors import ConfigError
from cogexp.core.files import check_fits_sheet, replacing, write_csv, write_sheet
from cogexp.core.store import content_hash, fingerprint
from cogexp.data.read.rows import BadRow, as_text, json_text, whole_request
from cogexp.data.read.sources import find_sources
from cogexp.data.records.reading import Item, ReadCounts, Tally, read_items
from cogexp.launch.data_options import data_config
from cogexp.runtime.asking import Chat, Replying, Said, asking, report_replies
from cogexp.runtime.llama.child import Child

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_LINES, _SHEET = (".jsonl", ".ndjson"), ".xlsx"
_JOURNAL = 2  # the version of its lines


class Reply(str):
    """A model's reply."""

    confidence: float | None  # the product of its tokens' probabilities, with the end token's
    ended: bool  # False where it was cut off

    @classmethod
    def of(cls, said: Said) -> Self:
        reply = cls(said.text)
        reply.confidence, reply.ended = said.confidence, said.ended
        return reply


Take = Callable[[int, Reply | None], object]  # gets a row's number, from 1, and its reply


@dataclass
class Mishaps:
    failed: Tally = field(default_factory=Tally)
    cut_off: Tally = field(default_factory=Tally)

    def receive(self, batch: Sequence[Said], numbers: Iterator[int], take: Take) -> None:
        """Hands on the replies to the rows with the next `numbers`."""
        for said, number in zip(batch, numbers, strict=False):
            if said.trouble:
                self.failed.add(f"row {number}: {said.trouble}")
            elif not said.ended:
                self.cut_off.add(f"row {number}")
            take(number, None if said.trouble else Reply.of(said))

    def conclude(self, rows: int, how: Replying) -> str | None:
        """Warns of replies that were cut off, and says so if some rows got none."""
        if self.cut_off.count:
            console.warn(
                f"{counted(self.cut_off.count, 'row')} got a reply that was cut off at "
                f"{how.max_tokens} tokens (first: {self.cut_off.first}). --max-reply-tokens "
                "raises the limit."
            )
        if not self.failed.count:
            return None
        return (
            f"{self.failed.count:,} of {rows:,} rows got no reply (first: {self.failed.first}). "
            "All the others have theirs."
        )


def predict_rows(
    name: Any, path: str, overrides: Sequence[str], options: PredictOptions, take: Take
) -> str | None:
    """Replies go to `options.out`, or else to `take`. Says so if the model failed on some rows."""
    cfg, out = data_config(path, overrides), options.out and options.out.expanduser()
    if out and (out.suffix.lower() not in (*_SEPARATORS, *_LINES, _SHEET) or out.is_dir()):
        raise ConfigError(f"{out} must be a file that ends in .csv, .tsv, .xlsx or .jsonl.")
    if out and out.resolve() == Path(path).expanduser().resolve():
        raise ConfigError(f"{out} is the file that is read. Write to another.")
    with TemporaryDirectory(prefix="cogexp-") as folder, closing(Child()) as child:
        child.start("cogexp.runtime.asking", "cogexp.runtime.llama.generation")
        model, copy = find_model(name), Path(folder, "rows")
        prediction = Prediction(model.path, options.replying(model), copy, out, child)
        prediction.read(Rows(model.as_trained(cfg), own_columns=bool(cfg.columns)))
        if out:
            prediction.write(out)
        else:
            prediction.run(take)
    return prediction.mishaps.conclude(prediction.count, prediction.how)


@dataclass(frozen=True)
class Rows:
    cfg: DataConfig
    own_columns: bool = True  # False where `cfg.columns` are those of the training data

    def questions(self, counts: ReadCounts) -> Iterator[tuple[int, Chat | None, Item]]:
        """Each row's number, from 1, and its chat, unless it has nothing to ask."""
        request = whole_request(self.cfg.path, self.cfg)
        request = replace(request, needs_answer=False, may_have_other_columns=not self.own_columns)
        for item in read_items(
            self.cfg.path, find_sources(self.cfg.path, request), request, counts
        ):
            chat = asking(item.record)
            last = chat["messages"][-1]
            is_asked = last["role"] != "user" or last["content"].strip()
            yield counts.rows + counts.bad.count, chat if is_asked else None, item


class Prediction:
    """Works from a copy of the rows, as their file may be sorted or added to in the meantime."""

    def __init__(
        self, model: Path, how: Replying, copy: Path, out: Path | None, child: Child
    ) -> None:
        self._child = child
        self.model, self.how, self._copy, self._out = model, how, copy, out
        self.count, self.mishaps = 0, Mishaps()
        self._columns: dict[str, None] = {}
        self._asked, self._digest = array("Q"), 0  # the numbers of the rows that ask something

    def read(self, rows: Rows) -> None:
        """All of them, so that a bad row stops it before any reply."""
        counts, empty = ReadCounts(), Tally()
        with self._copy.open("w", encoding="utf-8") as copy:
            read = console.progress("Reading", None, " rows", iterable=rows.questions(counts))
            for number, chat, item in read:
                if chat:
                    self._asked.append(number)
                    # Of integers, so the same in every process.
                    self._digest = hash((self._digest, number, item.digest()))
                else:
                    empty.add(item.source)
                cells = self._cells(item, counts.rows)
                print(json.dumps([number, chat, cells]), file=copy)
        self.count = counts.rows + counts.bad.count
        name, shapes = Path(rows.cfg.path).name, "; ".join(counts.shapes)
        console.say(f"{name}: {counted(self.count, 'row')}. Shape: {shapes}.")
        for note in counts.notes:
            console.say(f"  {note}")
        for tally, problem in ((counts.bad, "left out as bad"), (empty, "with nothing to ask")):
            if tally.count:
                console.warn(f"{counted(tally.count, 'row')} {problem} (first: {tally.first}).")

    def _cells(self, item: Item, number: int) -> dict[str, str]:
        """As the output will have them, so that what it cannot hold costs no replies."""
        if self._out is None:
            return {}
        kind = self._out.suffix.lower()
        try:
            written = json_text if kind in _LINES else _cell_text
            cells = {str(name): written(value) for name, value in item.cells.items()}
        except BadRow as error:
            raise error.at(item.source, may_skip=False) from error
        self._columns.update(dict.fromkeys(cells))
        if kind == _SHEET:
            check_fits_sheet(self._out, number + 1, list(cells.values()))
        return cells

    def run(self, take: Take) -> None:
        """`take` gets every row, with None where there is no reply."""
        numbers = iter(range(1, self.count + 1))

        def in_place(number: int, reply: Reply | None) -> None:
            while (unasked := next(numbers)) < number:
                take(unasked, None)
            take(number, reply)

        self._ask(in_place)
        for unasked in numbers:
            take(unasked, None)

    def _ask(self, take: Take, done: int = 0) -> None:
        numbers = islice(self._asked, done, None)

        def received(batch: list[Said]) -> None:
            self.mishaps.receive(batch, numbers, take)
            bar.update(len(batch))

        with console.progress("Predicting", len(self._asked), " rows", initial=done) as bar:
            arguments = self.model, self._copy, self.how, done
            self._child.call(_report_replies, *arguments, doing="predicting", on_progress=received)

    def write(self, out: Path) -> None:
        """Replies gather in a journal beside `out`, which appears only when it is whole."""
        journal = out.with_name(f"{out.name}.partial")
        try:
            with FileLock(journal.with_suffix(".lock"), blocking=False) as lock:
                done = self._resume(journal)
                with journal.open("a", encoding="utf-8", buffering=1) as file:
                    self._ask(lambda *line: file.write(_journal_line(*line)), done)
                self._join(journal, out)
                journal.unlink()
                Path(lock.lock_file).unlink(missing_ok=True)
        except Timeout as error:
            raise ConfigError(f"Another process is writing {out}. Name another file.") from error
        console.say(f"Wrote {out}.")

    def _resume(self, journal: Path) -> int:
        how = replace(self.how, threads=None)
        heading = (
            f"{fingerprint([_JOURNAL, content_hash(self.model), self._digest, how])}\n".encode()
        )
        journal.touch()
        with journal.open("r+b") as file:
            done, number, size = 0, 0, len(heading)
            if file.readline() == heading:
                for line in file:
                    if line.endswith(b"\n"):  # a kill may have cut the last one
                        number, reply, _ = json.loads(line)
                        done, size = done + 1, size + len(line)
                        if reply is None:
                            self.mishaps.failed.add(f"row {number}")
            file.seek(0)
            file.write(heading)
            file.truncate(size)
        if done:
            console.say(f"Going on after row {number:,}.")
        return done

    def _free_name(self, name: str) -> str:
        names = chain([name, f"model_{name}"], (f"model_{name}_{number}" for number in count(2)))
        return next(name for name in names if name not in self._columns)

    def _join(self, journal: Path, out: Path) -> None:
        names, kind = list(map(self._free_name, ("reply", "confidence"))), out.suffix.lower()
        replies = (added for _, *added in _lines(journal, 1))
        pairs = (
            (cells, next(replies) if chat else [None, None])
            for _, chat, cells in _lines(self._copy)
        )
        if kind in _LINES:
            with (
                replacing(out) as temporary,
                temporary.open("w", encoding="utf-8", errors="backslashreplace") as file,
            ):
                for cells, added in pairs:
                    row = cells | dict(zip(names, map(json_text, added), strict=True))
                    parts = (f"{json_text(key)}: {value}" for key, value in row.items())
                    print("{" + ", ".join(parts) + "}", file=file)
            return
        rows = (
            [*(cells.get(x, "") for x in self._columns), reply or "", confidence]
            for cells, (reply, confidence) in pairs
        )
        table: Iterator[list[Any]] = chain([[*self._columns, *names]], rows)
        if kind == _SHEET:
            write_sheet(out, table)
        elif marked := write_csv(out, table, _SEPARATORS[kind]):
            console.say(
                f"{counted(marked, 'cell')} that a spreadsheet could run as a formula got a ' in "
                "front. In .xlsx and .jsonl every cell stays as it is."
            )


def _journal_line(number: int, reply: Reply | None) -> str:
    return json.dumps([number, reply, None if reply is None else reply.confidence]) + "\n"


def _cell_text(value: Any) -> str:
    if isinstance(value, dict | list):
        return json_text(value)
    return value if isinstance(value, str) else as_text(value)


def _lines(path: Path, skipped: int = 0) -> Iterator[Any]:
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, islice(file, skipped, None))


def _report_replies(model: Path, copy: Path, how: Replying, done: int) -> None:
    """In a child."""
    report_replies(model, islice((chat for _, chat, _ in _lines(copy) if chat), done, None), how)
