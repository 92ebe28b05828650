"""What a student learns from: the user's rows and many varied ones, as the teacher reads them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from cogexp.core.files import read_json, write_json
from cogexp.data.framing import Row
from cogexp.making.task_model.probe import nearest
from cogexp.making.task_model.teacher import Answerer, Floats, Reading, Teacher
from cogexp.making.task_model.variation import Varier

RIVALS = 7  # the options that are kept beside those that an answer has
_STRAY, _LONG, _FOREIGN, _OFF_TOPIC = 0.0095, 0.0025, 0.08, 0.03
_LOOSE_WITH_COPIES, _LOOSE_FOR_WORDS = 0.3, 0.7
_SURE, _SURE_OF_A_REAL_ROW, _GUESS_WEIGHT = 0.85, 0.6, 0.7
_COMPARED, _STILL_ON_TOPIC = 2000, 0.05
_ROWS, _ARRAYS = "rows.json", "arrays.npz"


class _Saved:
    """Rows, and arrays with an entry for each."""

    rows: list[Row]

    def save(self, folder: Path) -> None:
        write_json(folder / _ROWS, self.rows)
        np.savez(folder / _ARRAYS, **{k: x for k, x in vars(self).items() if k != "rows"})

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved, make = read_json(folder / _ROWS), cls
        rows = [Row._make([*map(tuple, row[:3]), tuple(map(tuple, row[3]))]) for row in saved]
        with np.load(folder / _ARRAYS) as arrays:
            values: Any = {name: x if x.ndim else x.item() for name, x in arrays.items()}
        return make(rows, **values)  # type: ignore[call-arg]


@dataclass(frozen=True)
class Guesses(_Saved):
    """The answers of unlabelled rows."""

    rows: list[Row]
    chances: Floats  # [rows, options]
    sure: NDArray[np.floating]  # of the copies. 0 where one is lacking

    def usable(self) -> "Guesses":
        """Doubt about a choice is learnt as it is. That about a copy cannot be."""
        kept = np.flatnonzero(self.sure >= _SURE_OF_A_REAL_ROW)
        return Guesses([self.rows[at] for at in kept], self.chances[kept], self.sure[kept])


@dataclass(frozen=True)
class Pool(_Saved):
    rows: list[Row]
    own: int  # the first rows are the user's
    meanings: NDArray[np.float16]  # [rows, width]
    rivals: NDArray[np.int32]  # [rows, RIVALS]: options that the teacher finds likely too
    odds: Floats  # [rows, RIVALS]: of each, against the one that its field has
    confidence: Floats  # the teacher's in the whole answer. 0 where the fallback is due

    def joined(self, earlier: "Pool") -> "Pool":
        """With some of the varied rows of an earlier pool, which are as many more at no cost."""
        varied = range(earlier.own, len(earlier.rows))
        some = Random(0).sample(varied, min(len(varied), len(self.rows)))
        arrays: Any = {
            name: np.concatenate([own, getattr(earlier, name)[some]])
            for name, own in vars(self).items()
            if isinstance(own, np.ndarray)
        }
        return replace(self, rows=self.rows + [earlier.rows[at] for at in some], **arrays)


def guessed(answerer: Answerer, readings: Iterable[Reading]) -> Guesses:
    rows, chances, sure = zip(*map(answerer.answered, readings), strict=True)
    is_whole = [not answerer.missing(row) for row in rows]
    return Guesses(list(rows), np.stack(chances), np.array(sure) * is_whole)


def taught(
    teacher: Teacher,
    varier: Varier,
    soft: Floats,
    count: int,
    off_topic: Sequence[str] | None,
    seed: int,
) -> Pool:
    """The varier's rows, the last of which are guesses with `soft` chances, and about `count` more.

    `off_topic` is None where there is no fallback, and every request gets an answer.
    """
    frame, random, answerer = varier.frame, Random(seed), Answerer(varier.frame)
    own, has_fallback = len(varier.rows), off_topic is not None
    # Only a loose row can tell what a new word says of a choice.
    lacks_words = bool(varier.lexicon.topics) and bool(teacher.options.is_open.any())
    with_copies = _LOOSE_FOR_WORDS if lacks_words else _LOOSE_WITH_COPIES
    loose = round(count * (0 if frame.written else with_copies if frame.copies else 1))
    drawn = [*range(own), *random.choices(range(own), k=count - loose)]
    known = [*varier.rows, *(varier.kept(varier.rows[at], random) for at in drawn[own:])]
    strays = [varier.stray(random) for _ in range(round(_STRAY * count))]
    if off_topic:
        more = random.choices(off_topic, k=round(_OFF_TOPIC * count))
        strays += [*off_topic, *(varier.kept(Row((x,)), random).request for x in more)]
    kinds = {
        "known": [row.request for row in known],
        "stray": strays,
        "long": [varier.long(random) for _ in range(round(_LONG * count))],
        "loose": [varier.loose(random) for _ in range(loose)],
        "foreign": [varier.foreign(random) for _ in range(round(_FOREIGN * count) * has_fallback)],
    }
    values = {value for row in varier.rows for value in row.parts[1::2]}
    texts = {field for row in varier.rows for field, _ in row.texts}
    rows: list[Row] = []
    meanings, rivals, confidence, foreign = [], [], [], []
    readings = teacher.read([request for some in kinds.values() for request in some])
    for at, kind in enumerate(kind for kind, some in kinds.items() for _ in some):
        reading, sure = next(readings), 1.0
        if kind == "known":
            is_new = [x not in values and x[0].isalpha() for x in known[at].parts[1::2]]
            if (guess := drawn[at] - own + len(soft)) >= 0:
                mixed = _GUESS_WEIGHT * soft[guess] + (1 - _GUESS_WEIGHT) * reading.chances
                reading = replace(reading, chances=mixed)
            row, chances = answerer.confirmed(reading, known[at], is_new, guess >= 0)
            if has_fallback and frame.copies:
                found, _, sure = answerer.answered(reading)
                sure = max(sure, 0.5) if found[:2] == row[:2] else 0.5
        elif has_fallback and kind in ("stray", "foreign"):
            row, chances, sure = Row((reading.request,)), reading.chances * 0, 0.0
            foreign += [len(rows)] * (kind == "foreign")
        else:
            row, chances, sure = answerer.answered(reading)
            lacking = answerer.missing(row)
            if kind == "loose" and (sure < _SURE or lacking):
                continue
            if sure < _SURE:  # of a stray request, little is worth copying
                row, sure = Row((row.request,), (), row.chosen), 0.3
            row = _with_blanks(row, lacking | answerer.missing(row), texts, answerer)
        rows.append(row)
        meanings.append(reading.meaning.astype(np.float16))
        rivals.append(_rivals(chances, answerer.fields, answerer.starts))
        confidence.append(sure and max(sure * answerer.confidence(chances), 1e-3))
    arrays = [np.stack(x) for x in (meanings, *zip(*rivals, strict=True))]
    arrays.append(np.array(confidence, np.float32))
    kept = np.delete(np.arange(len(rows)), _on_topic(arrays[0], rows[:own], foreign))
    return Pool([rows[at] for at in kept], own, *(x[kept] for x in arrays))


def _with_blanks(row: Row, lacking: set[int], texts: set[int], answerer: Answerer) -> Row:
    """Any request gets an answer with the keys that all answers have."""
    fields = answerer.frame.fields
    blanks = [x for x in sorted(lacking) if fields[x].copied or x in texts]
    numbers = {x for x in blanks if fields[x].path and not fields[x].quoted}
    return row._replace(texts=tuple((x, "0" * (x in numbers)) for x in blanks))


def _on_topic(meanings: NDArray[np.float16], own: list[Row], foreign: list[int]) -> list[int]:
    """The foreign rows that are as near to one of the user's as some of those are to another."""
    distinct = list({row.request: at for at, row in enumerate(own)}.values())
    if not foreign or len(distinct) < 2:
        return []
    real, made = (torch.from_numpy(meanings[x]).float() for x in (distinct, foreign))
    usual = nearest(real[:: len(real) // _COMPARED + 1], real, 2)[0][:, 1]
    is_near = nearest(made, real, 1)[0][:, 0] > usual.quantile(_STILL_ON_TOPIC)
    return np.array(foreign)[is_near.numpy()].tolist()


def _rivals(
    chances: Floats, fields: NDArray[np.intp], starts: NDArray[np.intp]
) -> tuple[NDArray[np.int32], Floats]:
    odds = chances / (np.maximum.reduceat(chances, starts)[fields] + 1e-30)
    odds[odds >= 1] = 0
    odds = np.concatenate([odds, np.zeros(RIVALS, np.float32)])
    best = np.argpartition(-odds, RIVALS - 1)[:RIVALS]
    return best.astype(np.int32), odds[best].astype(np.float32)
