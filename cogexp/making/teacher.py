"""The teacher of `objective=distill`: finding it, and having it answer rows."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.config.training import ModelConfig
from cogexp.core.console import counted
from cogexp.core.errors import ConfigError, DataError, ModelError
from cogexp.core.results import RESULT_FILE, read_result
from cogexp.core.store import Store, content_hash, in_parts
from cogexp.data.examples import Data, Record
from cogexp.data.prepare import Needs
from cogexp.data.records.stage import Records, rewritten
from cogexp.evaluate.tool_calls.calls import find_calls
from cogexp.making.export.stage import export
from cogexp.models.build import Blueprint, plan_model
from cogexp.runtime.asking import Replying, asking, reply_to_all
from cogexp.runtime.llama.files import GgufFile, weigh
from cogexp.runtime.llama.header import check_metadata, shard_paths

VERSION = 1
_PART = 512  # rows
_COMPARED_EXAMPLES, _LEAST_AGREEMENT = 32, 0.9


@dataclass
class Teacher:
    cfg: Config
    store: Store

    def __post_init__(self) -> None:
        name = str(self.cfg.objective.teacher)
        self.model: Blueprint | None = None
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
        return Needs(False, self._answer, alone, self._was_trained_on_chats() or not self.model)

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
        why = "has another tokenizer" if self.model else "is a GGUF file"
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

    def _answer(self, records: Records, replacing: bool) -> Records:
        asked = records if replacing else records.where(records.unanswered)
        console.say(f"The teacher answers {counted(len(asked), 'row')} of {records.name}.")
        folder, key = self._replies(asked)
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
            said, chat = next(replies), asking(record)
            chat["messages"] = [*chat["messages"], _turn(said["text"], chat)]
            return chat if _is_whole(said) else None

        return rewritten(records, change, [key, replacing], self.store)

    def _replies(self, asked: Records) -> tuple[Path, str]:
        gguf, source = self.cfg.gguf_eval, self.model and self.model.source
        limit = gguf.max_reply_tokens or Replying.max_tokens
        how = Replying(limit, threads=gguf.threads, gpu_layers=gguf.gpu_layers)
        teacher = source.key if source else content_hash(self._path)
        inputs = {"version": VERSION, "teacher": teacher, "rows": asked.key, "tokens": limit}

        def make(folder: Path) -> None:
            path, chats = self.file().path, asked.mapped()

            def write(part: range, target: Path) -> None:
                said = reply_to_all(path, [asking(chats[at]) for at in part], how, None)
                target.write_text(json.dumps(list(map(asdict, said))), encoding="utf-8")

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


def _turn(reply: str, chat: Record) -> Record:
    """Calls are taken out of the teacher's format, since the student's template has its own."""
    known = {tool["function"]["name"] for tool in chat.get("tools", ())}
    calls = [
        {
            "type": "function",
            "function": {"name": x.name, "arguments": json.dumps(x.arguments, ensure_ascii=False)},
        }
        for x in find_calls(reply, known)
        if x.name in known
    ]
    turn: Record = {"role": "assistant", "content": "" if calls else reply.strip()}
    return turn | ({"tool_calls": calls} if calls else {})
