"""`objective.teacher`, for a language model: finding it, and having it answer rows."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.config.training import ModelConfig
from cogexp.core.console import counted
from cogexp.core.errors import ConfigError, DataError, ModelError
from cogexp.core.results import RESULT_FILE, read_result
from cogexp.core.store import Store, content_hash, fingerprint, in_parts
from cogexp.data.examples import TRAINING, Data, Record
from cogexp.data.labels import without_invented
from cogexp.data.prepare import Needs, Parts
from cogexp.data.records.shapes import lacks_answer
from cogexp.data.records.stage import Records, extended, rewritten
from cogexp.making.export.stage import export
from cogexp.making.remote_teacher.fitting import with_answer
from cogexp.making.remote_teacher.prompts import question_of
from cogexp.making.remote_teacher.teacher import RemoteTeacher, frame_of
from cogexp.models.build import Blueprint, plan_model
from cogexp.runtime.asking import Replying, Said, asking, reply_to_all
from cogexp.runtime.llama.files import GgufFile, weigh
from cogexp.runtime.llama.header import check_metadata, shard_paths

VERSION = 2
_PART = 512  # rows
_LONG_REPLY = 4096  # tokens
_COMPARED_EXAMPLES, _LEAST_AGREEMENT = 32, 0.9


def teacher_of(cfg: Config, store: Store, folder: Path | None = None) -> "Teacher | None":
    is_taught = cfg.objective.name == "distill" or (
        cfg.objective.name == "sft" and cfg.shrink.search and cfg.objective.asks_a_server
    )
    return Teacher(cfg, store, folder) if is_taught else None


@dataclass
class Teacher:
    cfg: Config
    store: Store
    folder: Path | None = None  # the run's, which gets the rows of a server

    def __post_init__(self) -> None:
        name = str(self.cfg.objective.teacher)
        self.model: Blueprint | None = None
        self._remote: RemoteTeacher | None = None
        self._taught: dict[str, Record] = {}  # the server's training rows, by their questions
        self._written: list[Record] | None = None
        self._replaces = False  # its answers take the place of the user's
        if self.cfg.objective.asks_a_server:
            return
        if name.lower().endswith(".gguf"):
            self._path = shard_paths(Path(name).expanduser())[0]
            check_metadata(self._path)
            return
        try:
            self.model = plan_model(ModelConfig(name=name), 0, lambda: ((), ""), self.store)
        except ModelError as error:
            raise ModelError(f"objective.teacher: {error}") from error

    def needs(self, tokenizer: Any | None) -> Needs:
        """`tokenizer` is the student's, or None while it has yet to be trained."""
        alone = not (self.model and tokenizer and self._knows_the_tokens(tokenizer))
        answer = self._ask_the_server if self.cfg.objective.asks_a_server else self._answer
        return Needs(False, answer, alone, self._was_trained_on_chats() or not self.model)

    def with_written_rows(self, parts: Parts) -> Parts:
        """They come after the rows are divided, so none is held out."""
        if not self._remote:
            return parts
        training, others = parts.rows[TRAINING], [x for k, x in parts.rows.items() if k != TRAINING]
        is_first = self._written is None
        if self._written is None:
            scored = (record for part in others for record, _ in part.stream())
            self._written = self._remote.written(self._unanswered, scored)
        if self._written:
            more = [(x, f"the teacher's row {at}") for at, x in enumerate(self._written, 1)]
            training = extended(training, more, fingerprint(self._written), self.store)
            if parts.has_labels and parts.own:
                training = without_invented(training, [parts.own, *others], self.store)
        if is_first and self.folder:
            taught = {*self._taught, *map(question_of, self._written)}
            rows = [record for record, _ in training.stream() if question_of(record) in taught]
            self._remote.save(rows, self.folder)
        return replace(parts, rows=parts.rows | {TRAINING: training})

    def for_log_probs(self, tokenizer: Any, data: Data) -> Blueprint | None:
        """The teacher, if it reads text as the student does. Otherwise only its replies count."""
        if self.model and self._knows_the_tokens(tokenizer):
            texts = [
                tokenizer.decode(data.train.examples[at].ids)
                for at in data.train.sample(_COMPARED_EXAMPLES)
            ]
            same = [tokenizer.tokenize(x) == self.model.tokenizer.tokenize(x) for x in texts]
            if np.mean(same) < _LEAST_AGREEMENT:
                console.warn("the student splits words that the teacher is used to seeing whole.")
            return self.model
        kind = "a server" if self.cfg.objective.asks_a_server else "a GGUF file"
        why = "has another tokenizer" if self.model else f"is {kind}"
        if data.train.answers is None:
            raise ConfigError(
                f"objective.teacher {why}, so only its replies can be learnt, and "
                f"{self.cfg.data.path} is plain text. If its rows are prompts, pass "
                "+data.columns.prompt=text."
            )
        console.say(f"The teacher {why}, so its replies alone are learnt.")
        return None

    def _knows_the_tokens(self, tokenizer: Any) -> bool:
        assert self.model is not None
        return tokenizer.get_vocab().keys() <= self.model.tokenizer.get_vocab().keys()

    def _was_trained_on_chats(self) -> bool:
        run = self.model.source.folder.parent if self.model and self.model.source else None
        return bool(run and (run / RESULT_FILE).exists() and read_result(run).origin.prompt)

    def _ask_the_server(self, records: Records, replacing: bool) -> Records:
        """The training rows come first. Rows that join them later are never shown to it."""
        rows, cfg = [record for record, _ in records.stream()], self.cfg.objective
        unanswered = list(filter(lacks_answer, rows))
        if self._remote:
            known = {question_of(x) for x in rows if not lacks_answer(x)}
            given = self._remote.answered([x for x in unanswered if question_of(x) not in known])
        else:
            own, self._unanswered = [x for x in rows if not lacks_answer(x)], unanswered
            frame = frame_of(own, records.counts.labelled)
            self._remote = RemoteTeacher(cfg, self.store, own, frame)
            self._replaces = replacing and cfg.name == "distill" and not cfg.write_rows
            asked = rows if self._replaces else unanswered
            given = self._taught = self._remote.answered(asked, self._replaces)
        if not given and len(unanswered) == len(rows):
            raise DataError(f"{records.name} has no answers, and objective.teacher gave none.")
        replaced = self._taught if self._replaces else {}

        def change(record: Record) -> Record | None:
            if lacks_answer(record):
                return given.get(question_of(record))
            return replaced.get(question_of(record), record)

        return rewritten(records, change, fingerprint([given, replaced]), self.store)

    def _answer(self, records: Records, replacing: bool) -> Records:
        asked = records if replacing else records.where(records.unanswered)
        console.say(f"The teacher answers {counted(len(asked), 'row')} of {records.name}.")
        folder, key = self._replies(asked, self._limits(records))
        lost = sum(not _is_whole(said) for said in _read(folder))
        if lost:
            why = "empty, cut off (gguf_eval.max_reply_tokens raises the limit) or past its context"
            if lost == len(asked):
                raise DataError(f"{records.name}: every reply of objective.teacher is {why}.")
            console.warn(f"{counted(lost, 'row')} left out, as the teacher's reply is {why}.")
        replies, wanted = _read(folder), iter(np.isin(records.indices, asked.indices))

        def change(record: Record) -> Record | None:
            if not next(wanted):
                return record
            said = next(replies)
            return with_answer(record, said["text"]) if _is_whole(said) else None

        return rewritten(records, change, [key, replacing], self.store)

    def _limits(self, records: Records) -> list[int]:
        """A reply that is cut off is asked again with the next: room for all would cost memory."""
        if limit := self.cfg.gguf_eval.max_reply_tokens:
            return [limit]
        # A token has a byte at the least, and mostly several.
        own = (record["messages"][-1] for record, _ in records.where(~records.unanswered).stream())
        longest = max((len(turn["content"].encode()) for turn in own), default=0)
        return [Replying.max_tokens, max(_LONG_REPLY, longest)]

    def _replies(self, asked: Records, limits: list[int]) -> tuple[Path, str]:
        gguf, source = self.cfg.gguf_eval, self.model and self.model.source
        teacher = source.key if source else content_hash(self._path)
        inputs = {"version": VERSION, "teacher": teacher, "rows": asked.key, "tokens": limits}

        def make(folder: Path) -> None:
            path, chats = self.file().path, asked.mapped()

            def write(part: range, target: Path) -> None:
                said: dict[int, Said] = {}
                open_ones = list(part)
                for limit in limits:
                    how = Replying(limit, threads=gguf.threads, gpu_layers=gguf.gpu_layers)
                    replies = reply_to_all(path, [asking(chats[at]) for at in open_ones], how, None)
                    said.update(zip(open_ones, replies, strict=True))
                    open_ones = [at for at, x in said.items() if not (x.ended or x.trouble)]
                    if not open_ones:
                        break
                target.write_text(json.dumps(list(map(asdict, said.values()))), encoding="utf-8")

            work = self.store.work_folder("answers", inputs)
            in_parts(len(asked), _PART, write, work, folder, "The teacher's replies")

        entry = self.store.get("answers", inputs, make, "the teacher's replies", varying=".")
        return entry.path, entry.key

    def file(self) -> GgufFile:
        if not (self.model and (source := self.model.source)):
            return GgufFile(self._path, content_hash(self._path), weigh(self._path).level)
        cfg, tokenizer = self.cfg.gguf_eval, self.model.tokenizer
        return export(source.folder, source.key, cfg, self.store, tokenizer, "the teacher")


def _read(folder: Path) -> Iterator[dict[str, Any]]:
    for number in range(len(list(folder.glob("part-*")))):
        yield from json.loads((folder / f"part-{number}").read_text(encoding="utf-8"))


def _is_whole(said: dict[str, Any]) -> bool:
    return bool(said["ended"] and said["text"].strip())
