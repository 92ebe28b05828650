"""From replies to scores. Nothing here generates, so a new scorer costs no reply."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from cogexp.core import console
from cogexp.core.errors import ScorerError
from cogexp.core.metrics import (
    ANSWERED,
    ANSWERED_ACCURACY,
    CALIBRATION,
    CAUGHT,
    GRAMMAR,
    METRICS,
    OF_A_FALLBACK,
    PREFERENCE,
    row_values,
)
from cogexp.core.results import NO_CALL, OFF_TOPIC, TOOL_STEPS, ExampleResult, FieldScore, Score
from cogexp.data.frames import labels_in, last_number, plain
from cogexp.evaluate.estimates import score_of
from cogexp.evaluate.questions import Answered
from cogexp.evaluate.scorers import Attempt, Mark, Scorer
from cogexp.evaluate.scorers.json import fields_of, is_filled, parsed
from cogexp.evaluate.task import Task
from cogexp.evaluate.tool_calls.calls import CallFormat, find_calls

_ALSO_UNDER_A_GRAMMAR = ("label_valid", "json_valid")
# These tell how an answer went wrong, and a fallback is no answer.
_OF_ANSWERS_ALONE = (*_ALSO_UNDER_A_GRAMMAR, *TOOL_STEPS, NO_CALL, "fields", "failed_step")
_FELL_BACK = "it is the fallback"
_MOST_FIELDS, _MOST_CHOICES = 64, 20


def mark(
    answered: Sequence[Answered], scorers: Sequence[Scorer], label: str, fallback: str | None = None
) -> dict[str, int]:
    """Put each metric's value on the lines. Returns how many replies each scorer could not mark."""
    if fallback is not None and scorers:
        _mark_fallbacks(answered, fallback)
    failures: Counter[str] = Counter()
    for scorer in scorers:
        marked = _mark_with(scorer, _on_topic(answered))
        if failed := [(item.line, found) for item, found in marked if found.failed]:
            failures[scorer.name] += len(failed)
            line, first = failed[0]
            console.warn(
                f"{scorer.name} could not mark {len(failed):,} of {len(marked):,} replies of "
                f"{label}, which count as wrong (first: {line.source}: {first.reason})."
            )
        if apart := sum(not found.values for _, found in marked):
            console.say(f"{scorer.name} does not apply to {apart:,} of {len(marked):,} rows.")
        held = [(item.line, item.held) for item, _ in marked if item.held and scorer.is_quick]
        for (line, _), found in zip(held, scorer.mark_all([x for _, x in held]), strict=True):
            kept = found.values.keys() & {scorer.metrics[0], *_ALSO_UNDER_A_GRAMMAR}
            line.scores |= {name + GRAMMAR: float(found.values[name]) for name in sorted(kept)}
            if line.correct_grammar is None:
                line.correct_grammar = found.correct
    for line in (item.line for item in _on_topic(answered)):
        if line.correct is not None and line.scores.get(ANSWERED):
            line.scores[ANSWERED_ACCURACY] = float(line.correct)
        if line.correct is not None and line.confidence is not None and not line.fell_back:
            line.scores[CALIBRATION] = abs(line.confidence - line.correct)
    return dict(failures)


def _on_topic(answered: Sequence[Answered]) -> list[Answered]:
    return [item for item in answered if item.line.split != OFF_TOPIC]


def _mark_fallbacks(answered: Sequence[Answered], fallback: str) -> None:
    for line, attempt in ((item.line, item.free) for item in answered if item.free):
        gave_it = attempt.ended and attempt.reply == plain(fallback)
        if line.split == OFF_TOPIC:
            line.expected, line.correct, line.scores[CAUGHT] = fallback, gave_it, float(gave_it)
        else:  # it may be one of the labels too
            line.scores[ANSWERED] = float(not gave_it or attempt.reply == attempt.expected)


def _as_marked(item: Answered, scorer: Scorer) -> Attempt:
    """A fallback earns what no reply earns. Only a user's own function says what it is worth."""
    assert item.free is not None
    is_void = item.line.fell_back and scorer.metrics
    return replace(item.free, raw="", trouble=_FELL_BACK) if is_void else item.free


def _mark_with(scorer: Scorer, answered: Sequence[Answered]) -> list[tuple[Answered, Mark]]:
    items = [item for item in answered if item.free and scorer.applies(item.free)]
    marks = scorer.mark_all([_as_marked(item, scorer) for item in items])
    for item, found in zip(items, marks, strict=True):
        line = item.line
        if line.fell_back:
            found.correct, found.reason = None if found.correct is None else False, _FELL_BACK
            for name in _OF_ANSWERS_ALONE:
                found.values.pop(name, None)
                found.details.pop(name, None)
        line.scores |= {name: float(value) for name, value in found.values.items()}
        if line.correct is None:  # the first scorer that tells right from wrong has the word
            line.correct, line.reason = found.correct, found.reason or line.reason
        if item.free and item.free.trouble:
            line.reason = item.free.trouble
        line.counts = line.counts | found.counts
        for name, value in found.details.items():
            setattr(line, name, value)
    return list(zip(items, marks, strict=True))


def scores_of(lines: Sequence[ExampleResult], scorers: Sequence[Scorer]) -> dict[str, Score]:
    """In the order of the scorers, and then of their metrics."""
    scored = defaultdict(list)
    for line in lines:
        for name in line.scores:
            scored[name].append(line)
    last = [*OF_A_FALLBACK, CALIBRATION]  # so that none of them is the one to pick by
    ours = {PREFERENCE, *last, *(name for scorer in scorers for name in scorer.metrics)}
    others = [name for name in scored if name.removesuffix(GRAMMAR) not in ours]
    order = [name for scorer in scorers for name in scorer.metrics or others]
    return {
        name: score_of(row_values(name, scored[name]), is_share=name in ours & METRICS.keys())
        for name in dict.fromkeys(
            [PREFERENCE, *order, *(x for x in scored if x not in last), *last]
        )
        if name in scored
    }


def field_scores(lines: Sequence[ExampleResult]) -> dict[str, FieldScore]:
    """For each field of JSON answers, with the recall of each value where it is a choice."""
    found = defaultdict(list)
    for line in lines:
        due = fields_of(parsed(plain(line.expected or ""))) if line.fields else {}
        given = fields_of(parsed(plain(line.reply or ""))) if line.fields else {}
        for key, right in line.fields.items():
            # Rightly empty fields would hide that a sparse one is never found.
            if is_filled(due.get(key)) or is_filled(given.get(key)):
                found[key].append((due.get(key), right))
    commonest = set(sorted(found, key=lambda key: -len(found[key]))[:_MOST_FIELDS])
    return {
        key: FieldScore(score_of([right for _, right in rows]), _recall(rows))
        for key, rows in found.items()
        if key in commonest
    }


def _recall(rows: Sequence[tuple[Any, bool]]) -> dict[str, Score]:
    verdicts = defaultdict(list)
    for value, right in rows:
        if is_filled(value):
            verdicts[json.dumps(value, ensure_ascii=False)].append(right)
    few = min(_MOST_CHOICES, sum(map(len, verdicts.values())) / 2)
    is_choice = len(verdicts) <= few or verdicts.keys() <= {"true", "false"}
    return {value: score_of(verdicts[value]) for value in sorted(verdicts)} if is_choice else {}


def constant_answer(answered: Sequence[Answered], task: Task) -> str | None:
    """The commonest answer of the scored rows: a model that learnt nothing can do no better.

    Training's commonest may be a teacher's, or rare among these rows. None for plain text.
    """
    attempts = [x.free for x in _on_topic(answered) if x.free and x.free.case.is_answered]
    alike = defaultdict(list)
    for attempt in [x for x in attempts if x.case.expected is not None] or attempts:
        calls = [item.call for item in attempt.case.expected or ()]
        text = CallFormat().write(calls) if calls else attempt.expected
        alike[_meaning(attempt, task)].append(text or "No.")  # an empty reply declines nothing
    texts: list[str] = max(alike.values(), key=len, default=[])
    return Counter(texts).most_common(1)[0][0] if texts else None


def _meaning(attempt: Attempt, task: Task) -> Hashable:
    """The same for answers that one reply matches."""
    if attempt.case.expected is not None:
        calls = (json.dumps(vars(item.call), sort_keys=True) for item in attempt.case.expected)
        return tuple(sorted(calls))
    if task.kind == "labels":
        return frozenset(labels_in(attempt.expected))
    if task.kind == "json" and isinstance(value := parsed(attempt.expected), dict):
        return json.dumps(value, sort_keys=True)
    return last_number(attempt.expected) if task.kind == "number" else attempt.expected


def baseline(
    answered: Sequence[Answered], scorers: Sequence[Scorer], reply: str
) -> dict[str, Score]:
    """The scores of a model that always gives `reply`."""
    attempts = [item.free for item in _on_topic(answered) if item.free]
    made_up = [Answered(ExampleResult("", ""), _with(reply, attempt)) for attempt in attempts]
    for scorer in scorers:
        try:
            _mark_with(scorer, made_up)
        except ScorerError as error:  # the files' own scores stand without it
            console.warn(f"{scorer.name} has no score for a constant answer. {error}")
    return scores_of([item.line for item in made_up], scorers)


def _with(reply: str, attempt: Attempt) -> Attempt:
    """Calls are put between the tags that the case asks for. In any dialect, they stay JSON."""
    form = attempt.format and replace(attempt.format, dialect="")
    if form and (calls := find_calls(reply, ())):
        reply = form.write(calls)
    return replace(attempt, raw=reply, ended=True, format=form, trouble=None)
