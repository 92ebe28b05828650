"""From rows to a task model, by way of a teacher and a pool of rows. Each is kept in the store."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from cogexp.core import console
from cogexp.core.config.training import OptimizerConfig
from cogexp.core.files import read_json, write_json, write_text
from cogexp.core.results import METRICS_FILE, TrainResult, finite, from_json, json_line
from cogexp.core.store import Entry, Store, fingerprint
from cogexp.data.examples import Record
from cogexp.data.framing import TEXT, Frame, Row, request_of
from cogexp.making.task_model.encoder import Encoder
from cogexp.making.task_model.optimizer import StudentOptimizer
from cogexp.making.task_model.pool import Pool, taught
from cogexp.making.task_model.steps import fit
from cogexp.making.task_model.strategy import Size
from cogexp.making.task_model.student import Learning, Lessons, new_student
from cogexp.making.task_model.teacher import Answerer, Teacher
from cogexp.making.task_model.tokens import Speller, new_tokenizer
from cogexp.making.task_model.variation import Varier
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.heap import release_memory
from cogexp.models.parts import Witness, count_parameters, trainable
from cogexp.models.save import save_model
from cogexp.models.tokenizer import load_tokenizer
from cogexp.training.job import WITNESS_FILE
from cogexp.training.setup import summarize
from cogexp.training.stage import SavedModel

VERSION, _STUDENT_VERSION = 1, 1
_WEIGHTS, _SUMMARY = "weights.safetensors", "train.json"
_USUAL_TOKENS, _MOST_EPOCHS, _MOST_POOLED = 135_000, 25, 300_000
_AGAIN, _AGAIN_RATE, _NEW_SHARE = 0.25, 0.4, 0.3
_ROUNDED, _WHOLE_SOFTMAX = 0.25, 0.1  # the last shares of a student's steps
_CONTEXT, _TOKENS_A_WORD = 4096, 4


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
class Student:
    model: SavedModel
    tokenizer: Any
    result: TrainResult
    folder: Path  # with its metrics, and what it takes to train it further


@dataclass(frozen=True)
class School:
    frame: Frame
    rows: Sequence[Row]
    encoder: Encoder
    hardware: Hardware
    store: Store
    seed: int
    effort: float
    before: "School | None" = None  # whose teacher and students this one trains further

    def with_rows(self, new: Sequence[Row]) -> "School":
        """The others have been learnt, so the new rows come more often than their share."""
        repeats = max(round(_NEW_SHARE / (1 - _NEW_SHARE) * len(self.rows) / len(new)), 1)
        return replace(self, rows=[*self.rows, *list(new) * repeats], before=self)

    @cached_property
    def length(self) -> float:
        """Of a request, in the encoder's tokens."""
        some = [row.request for row in self.rows[:: len(self.rows) // 500 + 1]]
        return sum(len(x) for own in self.encoder.windows(some) for x in own) / len(some)

    @cached_property
    def budget(self) -> Budget:
        if self.before:
            return self.before.budget.times(_AGAIN)
        return Budget.of(self.frame, len(self.rows), self.length).times(self.effort)

    @property
    def words(self) -> int:
        return len(self._varier.words)

    def work(self, size: Size) -> float:
        """In FLOP, up to a student that has learnt all rows. Small products count double."""
        budget = self.budget.times(1 + _AGAIN)
        teaching = (6 * budget.tuning + 2 * budget.pool) * self.encoder.multiplied
        return teaching + 12 * size.effort * budget.student * size.shape.weights

    def answers(self, records: Sequence[Record]) -> list[str]:
        """The teacher's. It cannot write a value that is learnt as text, so it is given those."""
        frame, answerer = self.frame, Answerer(self.frame)
        requests, due = list(map(request_of, records)), list(map(frame.read, records))

        def answer(row: Row, right: Row | None) -> str:
            wanted = {frame.options[x][0] for x in row.chosen if frame.options[x][1] == TEXT}
            wanted = wanted.intersection(frame.written).difference(row.tags)
            texts = tuple(x for x in (right.texts if right else ()) if x[0] in wanted)
            return frame.write(row._replace(texts=texts))

        def make(folder: Path) -> None:
            rows = (answerer.answered(x)[0] for x in self._loaded().read(requests))
            write_json(folder / _SUMMARY, list(map(answer, rows, due)))

        inputs = {"teacher": self._teacher.key, "asked": fingerprint([requests, due])}
        return read_json(
            self.store.get("teacher_replies", inputs, make, "the teacher's replies").path / _SUMMARY
        )

    def student(self, size: Size, is_rounded: bool) -> Student:
        """With `is_rounded`, it ends on Q4_0's grid."""
        start = self.before.student(size, is_rounded) if self.before else None
        inputs = {
            "version": _STUDENT_VERSION,
            "pool": self._pool.key,
            "size": size,
            "tokens": self.budget.student,
            "rounded": is_rounded,
            "start": start and start.model.key,
        }

        def make(folder: Path) -> None:
            self._teach(size, is_rounded, start, self.store.work_folder("student", inputs), folder)
            release_memory()

        entry = self.store.get("student", inputs, make, f"the {size.shape} model", varying="model")
        result = from_json(TrainResult, read_json(entry.path / _SUMMARY))
        result.reused, result.key = entry.reused, entry.key
        saved = SavedModel(entry.path / "model", entry.key, entry.path / WITNESS_FILE)
        return Student(saved, load_tokenizer(saved.folder), result, entry.path)

    @cached_property
    def _varier(self) -> Varier:
        return Varier(self.frame, self.rows, self.encoder)

    @cached_property
    def _teacher(self) -> Entry:
        inputs = {
            "version": VERSION,
            "encoder": self.encoder.key,
            "rows": fingerprint([self.frame.fields, self.frame.options, self.rows]),
            "how": [self.budget.tuning, self.seed, self.hardware.precision],
            "start": self.before and self.before._teacher.key,
        }

        def make(folder: Path) -> None:
            console.say(
                f"Tuning the teacher, {self.encoder.name}, on {len(set(self.rows)):,} rows."
            )
            teacher = (
                self.before._loaded()
                if self.before
                else Teacher(self.encoder, self.frame, self.hardware)
            )
            if not self.before:
                teacher.probe(self.rows)
            work, rate = (
                self.store.work_folder("teacher", inputs),
                _AGAIN_RATE if self.before else 1.0,
            )
            teacher.tune(self._varier, self.budget.tuning, self.length, rate, self.seed, work)
            weights = trainable(teacher) | dict(teacher.tags.named_parameters("tags"))
            save_file({name: x.detach().cpu() for name, x in weights.items()}, folder / _WEIGHTS)

        return self.store.get("teacher", inputs, make, "the teacher", varying=_WEIGHTS)

    def _loaded(self) -> Teacher:
        teacher = Teacher(self.encoder, self.frame, self.hardware)
        teacher.load_state_dict(load_file(self._teacher.path / _WEIGHTS), strict=False)
        return teacher

    @cached_property
    def _pool(self) -> Entry:
        count = min(math.ceil(self.budget.pool / self.length), _MOST_POOLED)

        def make(folder: Path) -> None:
            console.say(f"Asking the teacher about {count:,} varied rows.")
            self._varier.take_values(self.rows)
            taught(self._loaded(), self._varier, count, self.seed).save(folder)
            release_memory()

        inputs = {"teacher": self._teacher.key, "rows": count}
        return self.store.get("pool", inputs, make, "the teacher's rows", varying="arrays.npz")

    def _teach(
        self, size: Size, is_rounded: bool, start: Student | None, work: Path, folder: Path
    ) -> None:
        frame, hardware, pool = self.frame, self.hardware, Pool.load(self._pool.path)
        if self.before:
            pool = _joined(pool, Pool.load(self.before._pool.path))
        self._varier.take_values(pool.rows)
        if start:
            tokenizer = start.tokenizer
        else:
            requests = [row.request for row in pool.rows[: pool.own] * 2 + pool.rows[pool.own :]]
            tokens = min(size.tokens, 400 + _TOKENS_A_WORD * self.words)
            tokenizer = new_tokenizer(frame, requests, tokens, self.encoder)
        speller = Speller(tokenizer, frame)
        lessons = Lessons(pool, self._varier, speller, self.seed + bool(start))
        longest = max(
            len(speller(row.request))
            for row in sorted(self.rows, key=lambda x: -len(x.request))[:20]
        )
        torch.manual_seed(self.seed)
        model = new_student(size.shape, tokenizer, max(_CONTEXT, 2 * longest))
        objective = Learning(model, hardware.device, pool.meanings.shape[1], len(frame.fields))
        heads = [objective.meaning.weight, objective.tagging.weight]
        optimizer = StudentOptimizer(
            model,
            heads,
            speller.features(self.encoder),
            speller.twins(),
            hardware.dtype,
            _AGAIN_RATE if start else 1.0,
        )
        steps = math.ceil(size.effort * self.budget.student / lessons.step_tokens)
        lessons.whole_from = steps - math.ceil(_WHOLE_SOFTMAX * steps)
        if is_rounded:
            optimizer.rounds_from = steps - math.ceil(_ROUNDED * steps * (2 if start else 1))
        if start:
            saved = load_file(start.folder / _WEIGHTS)
            optimizer.load_latents([saved[str(at)] for at in range(len(saved))])
        console.say(
            f"Training {count_parameters(model):,} parameters for {steps:,} steps, "
            f"on {hardware.device} in {hardware.precision}."
        )
        schedule = OptimizerConfig(schedule="wsd", warmup_ratio=0.02, decay_ratio=0.8)
        progress = fit(objective, optimizer, lessons.step, steps, hardware, work, schedule)
        result = summarize(progress, hardware, count_parameters(model))
        result.examples = len(set(self.rows))
        write_json(folder / _SUMMARY, finite(asdict(result)))
        write_text(
            folder / METRICS_FILE,
            "".join(map(json_line, progress.history[:: -(steps // 200 + 1)][::-1])),
        )
        save_file(
            {str(at): x.detach().cpu() for at, x in enumerate(optimizer.latents())},
            folder / _WEIGHTS,
        )
        ids = [speller.start, *speller(self.rows[0].request), speller.reply]
        Witness.of(model, ids, "").save(folder / WITNESS_FILE)
        save_model(model, tokenizer, folder / "model")


def _joined(pool: Pool, earlier: Pool) -> Pool:
    """With some of the varied rows of an earlier pool, which are as many more at no cost."""
    varied = range(earlier.own, len(earlier.rows))
    some = Random(0).sample(varied, min(len(varied), len(pool.rows)))
    arrays = (
        np.concatenate([getattr(pool, x), getattr(earlier, x)[some]])
        for x in ("meanings", "rivals", "odds")
    )
    return Pool(pool.rows + [earlier.rows[at] for at in some], pool.own, *arrays)
