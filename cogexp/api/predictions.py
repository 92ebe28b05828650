"""A reply for each row of a data file, in flat memory, and going on after a kill."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.errors import ConfigError
from cogexp.core.files import replacing, write_csv
from cogexp.core.store import content_hash, fingerprint
from cogexp.data.read.rows import as_text, json_text, whole_request
from cogexp.data.read.sources import find_sources
from cogexp.data.records.reading import Item, ReadCounts, Tally, counted, read_items
from cogexp.runtime.asking import Replying, Said, asking, report_replies
from cogexp.runtime.llama.child import run_in_child

_TABLES = {".csv": ",", ".tsv": "\t"}
_LINES = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class Rows:
    """The file's rows, read anew at each use. It may be passed to a child process."""

    cfg: DataConfig
    own_columns: bool = True  # False where `cfg.columns` are those of the training data

    def items(self, counts: ReadCounts | None = None) -> Iterator[Item]:
        request = whole_request(self.cfg.path, self.cfg)
        request = replace(request, needs_answer=False, may_have_other_columns=not self.own_columns)
        sources = find_sources(self.cfg.path, request)
        return read_items(self.cfg.path, sources, request, counts or ReadCounts())


class Prediction:
    def __init__(self, model: Path, rows: Rows, how: Replying) -> None:
        """Reads the whole file once, so that a bad row stops it before any reply."""
        self.model, self.rows, self.how = model, rows, how
        counts, self.columns, digest = ReadCounts(), dict[str, None](), 0
        for item in console.progress("Reading", None, " rows", iterable=rows.items(counts)):
            self.columns.update(dict.fromkeys(item.cells))
            digest = hash((digest, item.digest()))  # of integers, so the same in every process
        self.count, self._digest = counts.rows, digest
        console.say(
            f"{rows.cfg.path}: {counted(self.count, 'row')}. Shape: {'; '.join(counts.shapes)}."
        )
        if counts.bad.count:
            console.warn(
                f"{counted(counts.bad.count, 'bad row')} left out (first: {counts.bad.first})."
            )
        self.unanswered, self._cut_off = Tally(), 0

    def run(self, take: Callable[[int, str | None], None], done: int = 0) -> None:
        """`take` gets each row's number, from 1, and its reply, or None if it cannot be asked."""
        numbers = count(done + 1)

        def received(batch: list[Said]) -> None:
            for said, number in zip(batch, numbers, strict=False):
                if said.trouble:
                    self.unanswered.add(f"row {number}: {said.trouble}")
                self._cut_off += not (said.ended or said.trouble)
                take(number, None if said.trouble else said.text)
            bar.update(len(batch))

        with console.progress("Predicting", self.count, " rows", initial=done) as bar:
            arguments = self.model, self.rows, self.how, done
            run_in_child(_reply, *arguments, doing="predicting", on_progress=received)
        if self._cut_off:
            console.warn(
                f"{counted(self._cut_off, 'row')} got a reply that was cut off at "
                f"{self.how.max_tokens} tokens. --max-reply-tokens raises the limit."
            )

    def write(self, out: Path) -> None:
        """Replies gather in a journal beside `out`, which appears only when it is whole."""
        journal = out.with_name(f"{out.name}.partial")
        try:
            with FileLock(journal.with_suffix(".lock"), blocking=False) as lock:
                done = self._resume(journal)
                with journal.open("a", encoding="utf-8", buffering=1) as file:
                    self.run(lambda _, reply: print(json.dumps(reply), file=file), done)
                self._join(journal, out)
                journal.unlink()
                Path(lock.lock_file).unlink(missing_ok=True)
        except Timeout as error:
            raise ConfigError(f"Another process is writing {out}. Name another file.") from error

    def _resume(self, journal: Path) -> int:
        how = replace(self.how, threads=None)
        heading = f"{fingerprint([content_hash(self.model), self._digest, how])}\n".encode()
        journal.touch()
        with journal.open("r+b") as file:
            done, size = 0, len(heading)
            if file.readline() == heading:
                for line in file:
                    if line.endswith(b"\n"):  # a kill may have cut the last one
                        done, size = done + 1, size + len(line)
                        if line == b"null\n":
                            self.unanswered.add(f"row {done}")
            file.seek(0)
            file.write(heading)
            file.truncate(size)
        if done:
            console.say(f"Going on after row {done:,}.")
        return done

    def _join(self, journal: Path, out: Path) -> None:
        names = chain(["reply", "model_reply"], (f"model_reply_{number}" for number in count(2)))
        name = next(name for name in names if name not in self.columns)
        with journal.open(encoding="utf-8") as file:
            pairs = zip(self.rows.items(), islice(file, 1, None), strict=True)
            rows: Iterator[Mapping[str, Any]] = (
                {**item.cells, name: json.loads(line)} for item, line in pairs
            )
            if separator := _TABLES.get(out.suffix.lower()):
                header = [*self.columns, name]
                cells = ([as_text(row.get(column)) for column in header] for row in rows)
                write_csv(out, chain([header], cells), separator)
                return
            with replacing(out) as temporary, temporary.open("w", encoding="utf-8") as lines:
                lines.writelines(json_text(row) + "\n" for row in rows)


def check_output(out: Path, *inputs: str | Path) -> None:
    if out.suffix.lower() not in (*_TABLES, *_LINES) or out.is_dir():
        raise ConfigError(f"{out} must be a file that ends in .csv, .tsv or .jsonl.")
    if any(out.resolve() == Path(path).expanduser().resolve() for path in inputs):
        raise ConfigError(f"{out} is the file that is read. Write to another.")


def _reply(model: Path, rows: Rows, how: Replying, done: int) -> None:
    report_replies(model, (asking(item.record) for item in islice(rows.items(), done, None)), how)
