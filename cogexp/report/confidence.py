"""What a threshold on the confidence gives: the share of rows answered, and how many are right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from cogexp.select.rows import Row

_AIMS = (0.9, 0.95, 0.98, 0.99)
_ROUND_THRESHOLDS = (0.0, 0.5, 0.8, 0.9, 0.99)
_MOST_DIGITS = 9


@dataclass(frozen=True)
class Cut:
    """The replies whose confidence is at least `threshold`."""

    threshold: float
    answered: float  # as a share of all rows
    right: float
    aims: Sequence[float] = ()  # the shares of right replies at which no cut answers more


def cuts_of(file: Row | None, on_test: bool) -> list[Cut]:
    """From the surest reply down. A fallback answers nothing, whatever its confidence."""
    examples = (file.test_examples if on_test else file.examples) if file else {}
    judged = [line for line in examples.values() if line.correct is not None]
    answers = [x for x in judged if not x.fell_back]
    replies = sorted(
        ((x.confidence, x.correct) for x in answers if x.confidence is not None), reverse=True
    )
    cuts, count, right = [], 0, 0
    for confidence, alike in groupby(replies, key=lambda reply: reply[0]):
        for _, correct in alike:
            count, right = count + 1, right + bool(correct)
        cuts.append(Cut(confidence, count / len(judged), right / count))
    return cuts


def choices(cuts: Sequence[Cut]) -> list[Cut]:
    """A few to choose from, each with a threshold that is short to write."""
    thresholds = {_widest([x.threshold >= t for x in cuts]): t for t in _ROUND_THRESHOLDS[::-1]}
    reached = {aim: _widest([x.right >= aim for x in cuts]) for aim in _AIMS}
    chosen = []
    for at in sorted({*thresholds, *reached.values()} - {-1}, reverse=True):
        cut, aims = cuts[at], [aim for aim, place in reached.items() if place == at]
        threshold = thresholds[at] if at in thresholds else _between(cuts[at + 1], cut)
        chosen.append(Cut(threshold, cut.answered, cut.right, aims))
    return chosen


def missed_aims(cuts: Sequence[Cut]) -> list[float]:
    return [aim for aim in _AIMS if all(cut.right < aim for cut in cuts)]


def _widest(holding: Sequence[bool]) -> int:
    return max((at for at, holds in enumerate(holding) if holds), default=-1)


def _between(below: Cut, cut: Cut) -> float:
    rounded = (math.floor(cut.threshold * 10**n) / 10**n for n in range(1, _MOST_DIGITS))
    return next((x for x in rounded if below.threshold < x <= cut.threshold), cut.threshold)
