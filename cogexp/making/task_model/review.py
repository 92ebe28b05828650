"""The rows that a person's time is best spent on: doubtful answers, and unlabelled requests."""

from collections.abc import Mapping

import numpy as np
import torch
from torch.nn.functional import normalize

from cogexp.core.results import Doubt
from cogexp.making.task_model.probe import Choices, nearest
from cogexp.making.task_model.teacher import Answerer
from cogexp.making.task_model.teaching import School

_LISTED, _MOST_READ, _CONSIDERED = 25, 3000, 500
_SURE, _SURE_OF_COPIES, _TOO_ALIKE = 0.7, 0.8, 0.7


def doubted(school: School, sources: Mapping[str, str]) -> list[Doubt]:
    """Training rows that may have a wrong answer. `sources` is by request.

    A tuned teacher knows its rows' choices by heart, so heads that have not seen a row judge those.
    """
    frame, rows, answerer = school.frame, school.probed, Answerer(school.frame)
    choices, requests = Choices(frame), [row.request for row in rows]

    def find() -> list[tuple[int, tuple[str, float]]]:
        found: dict[int, tuple[str, float]] = {}
        if frame.copies:
            for at, reading in enumerate(school.teacher().read(requests[:_MOST_READ])):
                row, _, sure = answerer.answered(reading)
                if sure > _SURE_OF_COPIES and row[:2] != rows[at][:2] and not rows[at].texts:
                    found[at] = frame.write(row), sure
        if choices.is_open.any() and len(rows) > 1:
            wanted = choices.wanted(rows)
            chances = choices.cross_validated(school.meanings(requests), wanted)
            is_other = (choices.in_fields(wanted, "sum") - wanted) * choices.is_open
            likely, rivals = (chances * is_other).max(1)
            for at in torch.nonzero(likely > _SURE)[:, 0].tolist():
                wanted[at, rivals[at]] = 2
                row = rows[at]._replace(chosen=answerer.likeliest(wanted[at].numpy()))
                found[at] = frame.write(row), float(likely[at])
        return sorted(found.items(), key=lambda x: -x[1][1])[: 4 * _LISTED]

    doubts = [
        Doubt(requests[at], sources[requests[at]], reply, sure, frame.write(rows[at]))
        for at, (reply, sure) in school.kept("the teacher's doubts", None, find)
        if requests[at] in sources
    ]
    return [x for x in doubts if x.reply != x.expected][:_LISTED]


def to_label(school: School, sources: Mapping[str, str]) -> list[Doubt]:
    """Those that the teacher is unsure of and that many others are like, no two of them alike."""
    guesses, answerer = school.guesses, Answerer(school.frame)
    if not guesses.rows:
        return []
    confidence = guesses.sure * np.array(list(map(answerer.confidence, guesses.chances)))
    unsure, meanings = np.argsort(confidence)[:_CONSIDERED], school.meanings(school.unlabelled)
    meanings = normalize(meanings - meanings.mean(0), dim=1)  # some encoders find all texts alike
    typical = nearest(meanings[unsure], meanings, 10)[0].mean(1).numpy()
    listed: list[int] = []
    for at in unsure[np.argsort((confidence[unsure] - 1) * typical)].tolist():
        if len(listed) < _LISTED and not (meanings[listed] @ meanings[at] > _TOO_ALIKE).any():
            listed.append(at)
    rows = [(guesses.rows[at], float(confidence[at])) for at in listed]
    return [Doubt(x.request, sources[x.request], school.frame.write(x), sure) for x, sure in rows]
