"""Trying the teacher on the user's own rows, and then having it answer and write others."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cogexp.core import console
from cogexp.core.config.training import ObjectiveConfig
from cogexp.core.console import counted
from cogexp.core.errors import CogexpError, DataError
from cogexp.core.files import write_text
from cogexp.core.runs import TEACHER_ROWS_FILE
from cogexp.core.store import Store, fingerprint
from cogexp.data.examples import Record
from cogexp.data.frames import plain
from cogexp.data.framing import Frame, NoFrame
from cogexp.making.remote_teacher import prompts
from cogexp.making.remote_teacher.fitting import Fitter, answer_of, calls_of, with_answer
from cogexp.making.remote_teacher.prompts import Examples, question_of
from cogexp.runtime.asking import Chat, asking
from cogexp.runtime.stored_replies import StoredReplies

if TYPE_CHECKING:
    from cogexp.runtime.remote import RemoteModel

VERSION = 1
KEY_VARIABLE = "COGEXP_TEACHER_API_KEY"
_MOST_TRIED, _SHARE_TRIED = 100, 1 / 3
_SPARE = 1.25  # some of the requests that it writes are repeats

Reply = dict[str, Any]  # as it is stored
# From the rows to learn and the rows to ask, the answers that a teacher must be as good as.
Bar = Callable[[Sequence[Record], Sequence[Record]], list[str]]
# For the questions at these places: each one's chat, and the rows that the chat shows.
Compose = Callable[[list[int]], Iterable[tuple[Chat, Sequence[Record]]]]


def taught_rows(
    teacher: "RemoteTeacher", unanswered: Sequence[Record], scored: Sequence[Record], folder: Path
) -> list[Record]:
    """All that may be learnt from it. `scored` are the held-out and test rows: none is sent."""
    kept_apart = set(map(question_of, scored))
    answered = teacher.answered([x for x in unanswered if question_of(x) not in kept_apart])
    rows = [*answered.values(), *teacher.written(unanswered, scored)]
    teacher.save(rows, folder)
    return rows


def frame_of(own: Sequence[Record], labelled: bool) -> Frame | None:
    with suppress(NoFrame):
        return Frame(own, labelled)
    return None


class RemoteTeacher:
    def __init__(
        self,
        cfg: ObjectiveConfig,
        store: Store,
        own: Sequence[Record],
        frame: Frame | None,
        bar: Bar | None = None,
    ) -> None:
        """`own` are the training rows that the user answered. `bar` is the encoder's."""
        self._cfg, self._store, self._own, self._bar = cfg, store, own, bar
        self._fitter, self._examples = Fitter(frame, own) if frame else None, Examples(own)
        self._questions, self._was_asked = set(map(question_of, own)), False
        self._written: set[str] = set()

    def answered(self, records: Sequence[Record], anew: bool = False) -> dict[str, Record]:
        """By their questions. Those that the user has answered are asked only `anew`."""
        new = {question_of(record): record for record in records}
        if known := set() if anew else new.keys() & self._questions:
            console.say(f"You have answered {counted(len(known), 'unlabelled request')} elsewhere.")
            new = {key: record for key, record in new.items() if key not in known}
        if not new or not self._is_good_enough:
            return {}
        return self._labelled(new, "row")

    def written(self, unanswered: Sequence[Record], scored: Iterable[Record]) -> list[Record]:
        """New requests with their answers. None asks what another row does."""
        if not self._cfg.write_rows or not self._is_good_enough:
            return []
        seeds, frame = self._own or unanswered, self._fitter.frame if self._fitter else None
        topics = prompts.topics_of(seeds, frame, self._cfg.write_rows)
        sets = [
            (topic, number)
            for topic in topics
            for number in range(ceil(topic.wanted * _SPARE / prompts.WRITTEN_AT_ONCE))
        ]

        def compose(places: list[int]) -> Iterator[tuple[Chat, Sequence[Record]]]:
            for topic, number in (sets[at] for at in places):
                yield topic.writing(number, shown := topic.seeds(number)), shown

        keys, digests = [topic.key(number) for topic, number in sets], set(map(fingerprint, seeds))
        why = f"to write {counted(self._cfg.write_rows, 'row')}"
        taken = {*self._questions, *map(question_of, unanswered), *map(question_of, scored)}
        new: dict[str, Record] = {}
        for (topic, _), reply in zip(sets, self._ask(keys, compose, digests, why), strict=True):
            for record in map(
                topic.asked, prompts.requests_written(reply["text"]) * reply["ended"]
            ):
                if topic.wanted and (key := question_of(record)) not in taken and key not in new:
                    new[key], topic.wanted = record, topic.wanted - 1
        if len(new) < self._cfg.write_rows:
            console.warn(
                f"the teacher wrote {len(new):,} new requests of {self._cfg.write_rows:,}. "
                "The rest were missing from its replies, or asked what another row asks."
            )
        self._written |= new.keys()
        return list(self._labelled(new, "written row").values()) if new else []

    def save(self, rows: Sequence[Record], folder: Path) -> None:
        if not self._was_asked:
            console.warn(
                "objective.teacher is not asked, since every request has its answer. Give it "
                "data.unlabelled, or objective.write_rows."
            )
        if not rows:
            return
        marks = ({"written": question_of(x) in self._written} for x in rows)
        lines = (
            json.dumps(row | {"labelled_by": self._server.model} | mark, ensure_ascii=False) + "\n"
            for row, mark in zip(rows, marks, strict=True)
        )
        write_text(folder / TEACHER_ROWS_FILE, "".join(lines))
        console.say(f"Learning {counted(len(rows), 'row')} by the teacher ({TEACHER_ROWS_FILE}).")

    @cached_property
    def _server(self) -> "RemoteModel":
        from cogexp.runtime.remote import RemoteModel  # its client is slow to import

        url, model = str(self._cfg.teacher), self._cfg.teacher_model
        try:
            return RemoteModel(url, model, KEY_VARIABLE, "objective.teacher_model")
        except CogexpError as error:
            raise type(error)(f"objective.teacher: {error}") from error

    @cached_property
    def _stored(self) -> StoredReplies:
        identity = [fingerprint(self._server.address), self._server.model]
        return StoredReplies(self._store, "answers", {"version": VERSION, "server": identity})

    @cached_property
    def _is_good_enough(self) -> bool:
        """Free text has no right answer to hold it to."""
        if not (fitter := self._fitter):
            return True
        rest, tried = _set_apart(self._own, fitter.frame)
        if not tried:
            console.warn("the teacher is not scored, as no choice has a row to spare.")
            return True
        examples = Examples(rest)
        replies = self._answers(tried, examples, f"to score it on {len(tried):,} of your rows")
        right = sum(
            reply["ended"] and fitter.is_right(row, reply["text"])
            for row, reply in zip(tried, replies, strict=True)
        )
        said = f"teacher gets {right / len(tried):.1%} of {len(tried):,} of your own rows right"
        if right == len(tried):  # and the encoder need not be tuned to know that it is no better
            console.say(f"The {said}.")
            return True
        if self._bar:
            rival, answers = "the encoder", self._bar(rest, tried)
        else:
            rival = "copying the nearest row's answer"
            answers = [answer_of(rows[0]) if rows else "" for rows in examples.nearest(tried)]
        bar = sum(map(fitter.is_right, tried, answers))
        said += f", and {rival} {bar / len(tried):.1%}"
        if is_good := right >= max(bar, 1):
            console.say(f"The {said}.")
        else:
            console.warn(
                f"the {said}, so it is asked nothing more, and nothing is learnt from it. Choose "
                "a stronger one, or describe the task in data.system."
            )
        return is_good

    def _labelled(self, asked: dict[str, Record], noun: str) -> dict[str, Record]:
        records, what = list(asked.values()), counted(len(asked), noun)
        replies = self._answers(records, self._examples, f"to answer {what}")
        rows, lost, unfit = {}, Counter[str](), Counter[str]()
        for key, record, reply in zip(asked, records, replies, strict=True):
            if isinstance(row := self._row(record, reply), str):
                lost[row] += 1
                unfit[plain(reply["text"])[:80] or reply["trouble"] or ""] += 1
            else:
                rows[key] = row
        why = ", ".join(f"{count:,} {reason}" for reason, count in lost.most_common())
        if not rows and not self._own:
            raise DataError(f"objective.teacher gives no answer to learn for {what}: {why}.")
        if lost:
            console.warn(f"{lost.total():,} of the teacher's answers to {what} left out: {why}.")
            # Apart from the warning, which loggers may get.
            console.say(f"  The commonest is {unfit.most_common(1)[0][0]!r}.")
        return rows

    def _row(self, record: Record, reply: Reply) -> Record | str:
        """Or why there is none."""
        if not reply["ended"]:
            return "refused by the server" if reply["trouble"] else "cut off by the server"
        if not (text := plain(reply["text"])):
            return "empty"
        if self._fitter:
            return self._fitter.fitted(record, text) or "not in the frame of your answers"
        row = with_answer(record, text)
        return row if len(calls_of(row)) >= reply["calls"] else "with a broken or unknown call"

    def _answers(self, records: Sequence[Record], examples: Examples, why: str) -> list[Reply]:
        def compose(places: list[int]) -> Iterator[tuple[Chat, Sequence[Record]]]:
            asked = [records[at] for at in places]
            for record, shown in zip(asked, examples.nearest(asked), strict=True):
                yield prompts.answering(record, shown, self._fitter), shown

        keys = [prompts.answering(asking(record), [], self._fitter) for record in records]
        return self._ask(keys, compose, examples.digests, why)

    def _ask(self, keys: list[Any], compose: Compose, rows: set[str], why: str) -> list[Reply]:
        """`rows` are the digests of those that may be shown.

        One more of them changes the nearest ones of many a request. So a stored reply stands
        until a row that it was shown is changed or held out, or there are twice as many.
        """

        def standing(key: Any) -> Reply | None:
            stored = self._stored.get(key) or []
            stand = (x for x in stored if len(rows) <= 2 * x["rows"] and rows >= set(x["shown"]))
            return next(stand, None)

        self._was_asked = True
        with self._stored.lock():
            replies = {at: reply for at, key in enumerate(keys) if (reply := standing(key))}
            places = [at for at in range(len(keys)) if at not in replies]
            console.say(
                f"The teacher, {self._server.model} at {self._server.address}, is sent "
                f"{counted(len(places), 'request')} {why}"
                + (f" (the store has the other {len(replies):,})." if replies else ".")
            )
            chats = list(compose(places)) if places else []
            try:
                for at, said in self._server.replies([chat for chat, _ in chats], "Asking"):
                    reply = vars(said) | {"shown": list(map(fingerprint, chats[at][1]))}
                    replies[places[at]], key = reply | {"rows": len(rows)}, keys[places[at]]
                    if not said.trouble:  # a refusal costs nothing, and its cause may be mended
                        self._stored.put(key, [*(self._stored.get(key) or []), replies[places[at]]])
            except CogexpError as error:
                raise CogexpError(
                    f"The teacher stopped: {error} Its replies so far are kept."
                ) from error
        if all(reply["trouble"] for reply in replies.values()):
            raise CogexpError(f"The teacher answers no request: {replies[0]['trouble']}.")
        return [replies[at] for at in range(len(keys))]


def _set_apart(own: Sequence[Record], frame: Frame) -> tuple[list[Record], list[Record]]:
    """The rows to learn from, which keep every choice, and those to be scored on."""
    asked = {question_of(x): (x, row.chosen) for x in own if (row := frame.read(x))}
    left = Counter(option for _, chosen in asked.values() for option in chosen)
    tried: dict[str, Record] = {}
    for key in sorted(asked):  # by a digest, so that a few new rows move few others
        record, chosen = asked[key]
        has_room = len(tried) < min(_MOST_TRIED, int(len(asked) * _SHARE_TRIED))
        if has_room and all(left[option] > 1 for option in chosen):
            left.subtract(chosen)
            tried[key] = record
    return [x for x in own if question_of(x) not in tried], list(tried.values())
