"""What a student learns from: the user's rows and many varied ones, as the teacher reads them."""

from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cogexp.core.files import read_json, write_json
from cogexp.data.framing import TEXT, Row
from cogexp.making.task_model.teacher import Answerer, Teacher
from cogexp.making.task_model.variation import Varier

RIVALS = 7  # the options that are kept beside those that an answer has
_STRAY, _LOOSE_WITH_COPIES, _SURE = 0.012, 0.3, 0.85
_ROWS, _ARRAYS = "rows.json", "arrays.npz"


@dataclass(frozen=True)
class Pool:
    rows: list[Row]
    own: int  # the first rows are the user's
    meanings: NDArray[np.float16]  # [rows, width]
    rivals: NDArray[np.int32]  # [rows, RIVALS]: options that the teacher finds likely too
    odds: NDArray[np.float32]  # [rows, RIVALS]: of each, against the one that its field has

    def save(self, folder: Path) -> None:
        write_json(folder / _ROWS, [self.own, self.rows])
        np.savez(folder / _ARRAYS, meanings=self.meanings, rivals=self.rivals, odds=self.odds)

    @classmethod
    def load(cls, folder: Path) -> Self:
        own, saved = read_json(folder / _ROWS)
        rows = [Row._make([*map(tuple, row[:3]), tuple(map(tuple, row[3]))]) for row in saved]
        with np.load(folder / _ARRAYS) as arrays:
            return cls(rows, own, **arrays)


def taught(teacher: Teacher, varier: Varier, count: int, seed: int) -> Pool:
    """The user's rows, and about `count` more."""
    frame, random, answerer = varier.frame, Random(seed), Answerer(varier.frame)
    loose = round(count * (0 if frame.written else _LOOSE_WITH_COPIES if frame.copies else 1))
    known = [
        *varier.rows,
        *(varier.kept(random.choice(varier.rows), random) for _ in range(count - loose)),
    ]
    strays = [varier.stray(random) for _ in range(round(_STRAY * count))]
    requests = [
        *(row.request for row in known),
        *strays,
        *(varier.loose(random) for _ in range(loose)),
    ]
    values = {value for row in varier.rows for value in row.parts[1::2]}
    texts = {field: text for row in varier.rows for field, text in row.texts}
    rows, meanings, chances = [], [], []
    for at, reading in enumerate(teacher.read(requests)):
        if at < len(known):
            is_new = [x not in values and x[0].isalpha() for x in known[at].parts[1::2]]
            row, own = answerer.confirmed(reading, known[at], is_new)
        else:
            row, own, sure = answerer.answered(reading)
            lacking = answerer.missing(row) if frame.spells else set()
            lacking |= {frame.options[x][0] for x in row.chosen if frame.options[x][1] == TEXT} - {
                *row.tags
            }
            if at >= len(known) + len(strays) and (sure < _SURE or lacking):
                continue
            if sure < _SURE:  # of a stray request, little is worth copying
                row = Row((row.request,), (), row.chosen)
                lacking |= answerer.missing(row)
            blanks = [x for x in sorted(lacking) if frame.fields[x].copied or x in texts]
            numbers = {x for x in blanks if frame.fields[x].path and not frame.fields[x].quoted}
            row = row._replace(texts=tuple((x, "0" * (x in numbers)) for x in blanks))
        rows.append(row)
        meanings.append(reading.meaning.astype(np.float16))
        chances.append(_rivals(own, answerer.fields, answerer.starts))
    rivals, odds = (np.stack(part) for part in zip(*chances, strict=True))
    return Pool(rows, len(varier.rows), np.stack(meanings), rivals, odds)


def _rivals(
    chances: NDArray[np.float32], fields: NDArray[np.intp], starts: NDArray[np.intp]
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    odds = chances / (np.maximum.reduceat(chances, starts)[fields] + 1e-30)
    odds[odds >= 1] = 0
    odds = np.concatenate([odds, np.zeros(RIVALS, np.float32)])
    best = np.argpartition(-odds, RIVALS - 1)[:RIVALS]
    return best.astype(np.int32), odds[best].astype(np.float32)
