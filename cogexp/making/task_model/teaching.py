"""From rows to a teacher, and to the pool of rows that it answers. Each is kept in the store."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from cogexp.core import console
from cogexp.core.files import read_json, write_json
from cogexp.core.store import Entry, Store, fingerprint
from cogexp.data.examples import Record
from cogexp.data.framing import TEXT, Frame, Row, request_of
from cogexp.making.task_model.encoder import Encoder
from cogexp.making.task_model.pool import Guesses, Pool, guessed, taught
from cogexp.making.task_model.probe import Choices
from cogexp.making.task_model.strategy import Size
from cogexp.making.task_model.teacher import Answerer, Teacher
from cogexp.making.task_model.variation import Varier
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.heap import release_memory
from cogexp.models.parts import trainable

VERSION = 3
WEIGHTS, _KEPT, _MEANINGS = "weights.safetensors", "kept.json", "meanings.npy"
_USUAL_TOKENS, _MOST_EPOCHS, _MOST_POOLED, _PROBED_ROWS = 135_000, 25, 300_000, 20_000
_AGAIN, _TEACHER_AGAIN_RATE, _NEW_SHARE, _OWN_SHARE = 0.25, 0.4, 0.3, 0.2
# A second encoder's opinion counts up to so many rows, and reads at most so many tokens.
_FEW_ROWS, _MOST_READ_TWICE = 3000, 250_000
_FEW_REQUESTS, _LITTLE_TEXT = 1500, 50_000  # the latter in tokens
_LEAST_FOR_WORDS = 4e6  # a student's tokens: the fewer the rows, the more words are left to learn
_MADE_A_ROW, _MOST_MADE = 7, 70_000  # rows; tokens


@dataclass(frozen=True)
class Budget:
    """In tokens: the teacher's tuning, its reading of the pool, and a student's training."""

    tuning: float
    pool: float
    student: float

    @classmethod
    def of(cls, frame: Frame, rows: int, length: float) -> "Budget":
        """It grows far more slowly than the data, but for the teacher's seeing every row."""
        tokens = rows * length
        scale = (tokens / _USUAL_TOKENS) ** 0.35
        breadth = min(max(len(frame.fields) / 20, 1), 2)  # each field is a task of its own
        tuning = 400_000 * scale * (breadth**0.5 if frame.copies else 1)
        tuning = min(max(tuning, tokens), _MOST_EPOCHS * max(tokens, 3000))
        if frame.spells:  # learning to copy takes its time, however few the rows
            return cls(tuning, 450_000 * scale, 8e6 * max(scale, 0.35))
        return cls(tuning, 1.15e6 * scale * breadth, 5.5e6 * scale * breadth)

    def times(self, factor: float) -> "Budget":
        return Budget(*(factor * tokens for tokens in vars(self).values()))


@dataclass(frozen=True)
class Fallback:
    reply: str
    rate: float
    off_topic: Sequence[str] = ()  # the user's own, to learn from


@dataclass(frozen=True)
class School:
    frame: Frame
    rows: Sequence[Row]
    encoder: Encoder
    hardware: Hardware
    store: Store
    seed: int
    effort: float
    unlabelled: Sequence[str] = ()
    fallback: Fallback | None = None
    before: "School | None" = None  # whose teacher and students this one trains further
    is_first: bool = False  # its teacher knows the user's answers alone
    pile: str = "unlabelled"  # what to call the rows without answers

    def with_rows(self, new: Sequence[Row], unlabelled: Sequence[str]) -> "School":
        """The others have been learnt, so the new rows come more often than their share."""
        repeats = max(round(_NEW_SHARE / (1 - _NEW_SHARE) * len(self.rows) / len(new)), 1)
        rows = [*self.rows, *list(new) * repeats]
        return replace(self, rows=rows, unlabelled=[*self.unlabelled, *unlabelled], before=self)

    @cached_property
    def distinct(self) -> list[Row]:
        return list(dict.fromkeys(self.rows))

    @property
    def fallback_reply(self) -> str | None:
        return self.fallback.reply if self.fallback else None

    @property
    def has_little_text(self) -> bool:
        """Then most words of new requests are new, and only the encoder can teach them."""
        first = self.before or self
        requests = len(first.rows) + len(first.unlabelled)
        return requests <= _FEW_REQUESTS and requests * first.length <= _LITTLE_TEXT

    @cached_property
    def length(self) -> float:
        """Of a request, in the encoder's tokens."""
        some = [row.request for row in self.rows[:: len(self.rows) // 500 + 1]]
        return sum(len(x) for own in self.encoder.windows(some) for x in own) / len(some)

    @cached_property
    def budget(self) -> Budget:
        if self.before:
            return self.before.budget.times(_AGAIN)
        usual = Budget.of(self.frame, len(self.rows) + len(self.unlabelled), self.length)
        if self.has_little_text:  # to meet words that the rows lack
            least = 0 if self.frame.spells else _LEAST_FOR_WORDS
            usual = Budget(usual.tuning, 3 * usual.pool, max(1.3 * usual.student, least))
        return usual.times(self.effort)

    @cached_property
    def words(self) -> int:
        requests = [*(row.request for row in self.distinct), *self.unlabelled]
        return len({x for request in requests for x in self.encoder.words_in(request.lower())})

    def work(self, size: Size) -> float:
        """In FLOP, up to a student that has learnt all rows. Small products count double."""
        budget = self.budget.times(1 + _AGAIN)
        teaching = (6 * budget.tuning + 2 * budget.pool) * self.encoder.multiplied
        return teaching + 12 * size.effort * budget.student * size.shape.weights

    def answers(self, records: Sequence[Record]) -> list[tuple[str, float]]:
        """The teacher's, with its confidence. It is given the values that are learnt as text."""
        frame, answerer = self.frame, Answerer(self.frame)
        requests, due = list(map(request_of, records)), list(map(frame.read, records))

        def answer(found: tuple[Row, np.ndarray, float], right: Row | None) -> tuple[str, float]:
            row, chances, sure = found
            wanted = {frame.options[x][0] for x in row.chosen if frame.options[x][1] == TEXT}
            wanted = wanted.intersection(frame.written).difference(row.tags)
            texts = tuple(x for x in (right.texts if right else ()) if x[0] in wanted)
            return frame.write(row._replace(texts=texts)), sure * answerer.confidence(chances)

        def answers() -> list[tuple[str, float]]:
            return list(map(answer, map(answerer.answered, self.teacher().read(requests)), due))

        return list(map(tuple, self.kept("the teacher's replies", [requests, due], answers)))

    def kept(self, what: str, asked: Any, compute: Callable[[], Any]) -> Any:
        """JSON that follows from this school's rows and teacher, and from `asked`."""
        inputs = {"teacher": self._teacher.key, "what": what, "asked": fingerprint(asked)}
        entry = self.store.get(
            "teacher_replies", inputs, lambda x: write_json(x / _KEPT, compute()), what
        )
        return read_json(entry.path / _KEPT)

    def teacher(self, entry: Entry | None = None) -> Teacher:
        teacher = Teacher(self.encoder, self.frame, self.hardware)
        teacher.load_state_dict(load_file((entry or self._teacher).path / WEIGHTS), strict=False)
        return teacher

    def meanings(self, requests: Sequence[str], encoder: Encoder | None = None) -> Tensor:
        """By an encoder that is not tuned."""
        own = encoder or self.encoder

        def make(folder: Path) -> None:
            readings = Teacher(own, self.frame, self.hardware).read(requests, own.name)
            np.save(folder / _MEANINGS, np.stack([x.meaning for x in readings]).astype(np.float16))

        inputs = {"encoder": own.key, "rows": fingerprint(requests), "in": self.hardware.precision}
        entry = self.store.get("meanings", inputs, make, f"what {own.name} makes of the rows")
        release_memory()
        return torch.from_numpy(np.load(entry.path / _MEANINGS)).float()

    @cached_property
    def _names(self) -> list[Row]:
        """A label's own name is one more request for it."""
        frame, rows = self.frame, []
        if not frame.spells and all(x.member or not x.path for x in frame.fields):
            for at, (_, literal) in enumerate(frame.options):
                name = " ".join(self.encoder.words_in(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", literal)))
                rows += [Row((name.lower(),), (), (at,))] * (len(name.encode()) > 2)
        names = Counter(row.request for row in rows)  # as of LABEL_1 and LABEL_2, which say nothing
        return [row for row in rows if names[row.request] == 1]

    @cached_property
    def probed(self) -> list[Row]:
        if len(self.distinct) <= _PROBED_ROWS:
            return self.distinct + self._names
        return Random(0).sample(self.distinct, _PROBED_ROWS)

    @cached_property
    def guesses(self) -> Guesses:
        if self.unlabelled:
            return Guesses.load(self._guesses.path)
        return Guesses([], np.zeros((0, len(self.frame.options)), np.float32), np.zeros(0))

    @cached_property
    def varier(self) -> Varier:
        """Over the user's rows, and then the usable guesses."""
        guessed = self.guesses.usable().rows
        repeats = round(_OWN_SHARE / (1 - _OWN_SHARE) * len(guessed) / len(self.rows))
        rows = [*[*self.rows, *self._names] * max(repeats, 1), *guessed]
        return Varier(
            self.frame, rows, self.encoder, self.meanings if self.has_little_text else None
        )

    @cached_property
    def pool(self) -> Entry:
        count = min(math.ceil(self.budget.pool / self.length), _MOST_POOLED)
        off_topic = list(self.fallback.off_topic) if self.fallback else None

        def make(folder: Path) -> None:
            console.say(f"Having the teacher answer roughly {count:,} varied rows.")
            self.varier.take_values(self.varier.rows)
            soft = self.guesses.usable().chances
            taught(self.teacher(), self.varier, soft, count, off_topic, self.seed).save(folder)

        inputs = {"teacher": self._teacher.key, "rows": count, "off_topic": fingerprint(off_topic)}
        entry = self.store.get("pool", inputs, make, "the teacher's rows", varying="arrays.npz")
        release_memory()
        return entry

    def pooled(self) -> Pool:
        pool = Pool.load(self.pool.path)
        return pool.joined(Pool.load(self.before.pool.path)) if self.before else pool

    @cached_property
    def _alone(self) -> "School":
        """Without the unlabelled rows."""
        return replace(
            self, unlabelled=(), before=self.before and self.before._alone, is_first=True
        )

    @cached_property
    def _with_made_rows(self) -> "School | None":
        """Where there are no unlabelled rows, varied ones carry the second encoder's opinion."""
        if self.before:
            earlier = None if self.is_first else self.before._with_made_rows
            return earlier and replace(
                self, unlabelled=earlier.unlabelled, before=earlier, pile=earlier.pile
            )
        is_wanted = self.has_little_text and self.encoder.second and self.effort >= 1
        if self.unlabelled or self.is_first or self.frame.spells or not is_wanted:
            return None
        random, most = Random(self.seed), int(_MOST_MADE / self.length)
        made = (self.varier.loose(random) for _ in range(min(_MADE_A_ROW * len(self.rows), most)))
        return replace(self, unlabelled=list(dict.fromkeys(filter(None, made))), pile="varied")

    @cached_property
    def _teacher(self) -> Entry:
        if self._with_made_rows:
            return self._with_made_rows._teacher
        if not self.unlabelled:
            return self._tuned(self.before._teacher if self.before else None, None)
        return self._tuned((self.before or self._alone)._teacher, self._guesses)

    def _tuned(self, start: Entry | None, guesses: Entry | None) -> Entry:
        inputs = {
            "version": VERSION,
            "encoder": self.encoder.key,
            "rows": fingerprint([self.frame.fields, self.frame.options, self.rows]),
            "form": fingerprint(self.frame.fixed_texts()),
            "how": [self.budget.tuning, self.seed, self.hardware.precision],
            "start": start and start.key,
            "guesses": guesses and guesses.key,
        }

        def make(folder: Path) -> None:
            soft = self.guesses.usable().chances
            more = f", and on {len(soft):,} {self.pile} ones" * bool(guesses)
            console.say(
                f"Tuning the teacher, {self.encoder.name}, on {len(self.distinct):,} rows{more}."
            )
            if start:
                teacher = self.teacher(start)
            else:
                teacher = Teacher(self.encoder, self.frame, self.hardware)
                teacher.probe(self.meanings([row.request for row in self.probed]), self.probed)
            work = self.store.work_folder("teacher", inputs)
            rate = _TEACHER_AGAIN_RATE if self.before else 1.0
            teacher.tune(self.varier, soft, self.budget.tuning, self.length, rate, self.seed, work)
            weights = trainable(teacher) | dict(teacher.tags.named_parameters("tags"))
            save_file({name: x.detach().cpu() for name, x in weights.items()}, folder / WEIGHTS)

        entry = self.store.get("teacher", inputs, make, "the teacher", varying=WEIGHTS)
        release_memory()
        return entry

    @cached_property
    def _guesses(self) -> Entry:
        """What a teacher that knows the user's answers alone makes of the unlabelled rows."""
        first, choices, own = self._alone._teacher, Choices(self.frame), self.probed
        tokens = (len(own) + len(self.unlabelled)) * self.length
        is_cheap = len((self.before or self).rows) <= _FEW_ROWS and tokens <= _MOST_READ_TWICE
        second = self.encoder.second if is_cheap and self.effort >= 1 else None

        def make(folder: Path) -> None:
            console.say(f"Guessing the answers of {len(self.unlabelled):,} {self.pile} rows.")
            readings = list(self.teacher(first).read(self.unlabelled))
            if choices.is_open.any():
                parts = [row.request for row in own], self.unlabelled
                encoders = [self.encoder, *([Encoder(second)] if second else [])]
                views = [torch.cat([self.meanings(part, x) for part in parts]) for x in encoders]
                tuned = torch.from_numpy(np.stack([x.chances for x in readings]))
                meanings = normalize(torch.cat(views, 1), dim=1)
                chances = choices.spread(meanings, choices.wanted(own), tuned).numpy()
                readings = [replace(x, chances=y) for x, y in zip(readings, chances, strict=True)]
            guessed(Answerer(self.frame), readings).save(folder)
            release_memory()

        inputs = {"teacher": first.key, "rows": fingerprint(self.unlabelled), "second": second}
        return self.store.get("guesses", inputs, make, "the unlabelled rows' answers", "arrays.npz")
