"""From replies to scores. Nothing here generates, so a new scorer costs no reply."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cogexp.core import console
from cogexp.core.metrics import GRAMMAR, METRICS, PREFERENCE
from cogexp.core.results import ExampleResult, FieldScore, Score
from cogexp.evaluate.estimates import score_of
from cogexp.evaluate.questions import Answered
from cogexp.evaluate.scorers import Mark, Scorer
from cogexp.evaluate.task import plain

_ALSO_UNDER_A_GRAMMAR = ("label_valid", "json_valid")


def mark(answered: Sequence[Answered], scorers: Sequence[Scorer], label: str) -> dict[str, int]:
    """Put each scorer's values on the lines. Returns how many replies each could not score."""
    failures: Counter[str] = Counter()
    for scorer in scorers:
        items = [item for item in answered if item.free and scorer.applies(item.free)]
        marks = scorer.mark_all([item.free for item in items if item.free])
        for item, found in zip(items, marks, strict=True):
            _note(item, found)
        failed = [(item.line, x) for item, x in zip(items, marks, strict=True) if not x.values]
        if failed:
            failures[scorer.name], (line, first) = len(failed), failed[0]
            console.warn(
                f"{scorer.name} could not score {len(failed):,} of {len(items):,} replies of "
                f"{label}, which are left out (first: {line.source}: {first.reason})."
            )
        held = [item for item in items if item.held and scorer.is_quick]
        for item, found in zip(
            held, scorer.mark_all([x.held for x in held if x.held]), strict=True
        ):
            kept = found.values.keys() & {scorer.metrics[0], *_ALSO_UNDER_A_GRAMMAR}
            item.line.scores |= {name + GRAMMAR: float(found.values[name]) for name in sorted(kept)}
            if item.line.correct_grammar is None:
                item.line.correct_grammar = found.correct
    return dict(failures)


def _note(item: Answered, found: Mark) -> None:
    line = item.line
    line.scores |= {name: float(value) for name, value in found.values.items()}
    if line.correct is None:  # the first scorer that tells right from wrong has the word
        line.correct, line.reason = found.correct, found.reason or line.reason
    if item.free and item.free.trouble:
        line.reason = item.free.trouble
    for name, value in found.details.items():
        setattr(line, name, value)


def scores_of(lines: Sequence[ExampleResult], scorers: Sequence[Scorer]) -> dict[str, Score]:
    """In the order of the scorers, and then of their metrics."""
    values = defaultdict(list)
    for line in lines:
        for name, value in line.scores.items():
            values[name].append(value)
    ours = {PREFERENCE, *(name for scorer in scorers for name in scorer.metrics)}
    others = [name for name in values if name.removesuffix(GRAMMAR) not in ours]
    order = [name for scorer in scorers for name in scorer.metrics or others]
    names = [name for name in dict.fromkeys([PREFERENCE, *order, *values]) if name in values]
    return {name: score_of(values[name], is_share=name in ours & METRICS.keys()) for name in names}


def field_scores(lines: Sequence[ExampleResult]) -> dict[str, FieldScore]:
    """For each key of JSON answers, with the recall of each value where it is a choice."""
    found = defaultdict(list)
    for line in lines:
        due = json.loads(plain(line.expected or "")) if line.fields else {}
        for key, right in line.fields.items():
            found[key].append((json.dumps(due.get(key) if isinstance(due, dict) else None), right))
    scores = {}
    for key, rows in found.items():
        values = sorted({value for value, _ in rows})
        recall = {x: score_of([right for value, right in rows if value == x]) for x in values}
        is_choice = len(values) <= min(20, len(rows) / 2)
        scores[key] = FieldScore(score_of([x for _, x in rows]), recall if is_choice else {})
    return scores


def baseline(
    answered: Sequence[Answered], scorers: Sequence[Scorer], reply: str
) -> dict[str, Score]:
    """The scores of a model that always gives `reply`."""
    quick = [scorer for scorer in scorers if scorer.is_quick]
    made_up = [
        Answered(ExampleResult("", ""), replace(item.free, raw=reply, ended=True, trouble=None))
        for item in answered
        if item.free and item.free.case.expected is None
    ]
    for scorer in quick:
        items = [item for item in made_up if item.free and scorer.applies(item.free)]
        for item, found in zip(
            items, scorer.mark_all([x.free for x in items if x.free]), strict=True
        ):
            _note(item, found)
    return scores_of([item.line for item in made_up], quick)
