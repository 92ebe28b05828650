"""Applying the pick to the files that were scored on one set of examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cogexp.config.pick import PickConfig
from cogexp.report.metrics import ACCURACY, LOSS, Metric
from cogexp.report.pick import Candidate, Contest
from cogexp.report.rows import FILE, Row
from cogexp.report.runs import Run
from cogexp.results import UNTRAINED

PICK, SAFEST, WITHIN, OPEN = "pick", "pick, undecided", "within tolerance", "undecided"
WORSE, NO_GAIN, TOO_BIG, UNSCORED = "worse", "no better than untrained", "over budget", "not ranked"


@dataclass
class Confirmation:
    """The pick on `data.test_path`, against files that were chosen without it."""

    score: float
    examples: int
    rivals: list[Row]
    outcome: str | None  # "confirmed", "contradicted", "inconclusive"; None without a rival


@dataclass
class Ranking:
    data: str | None  # a letter, where there are several rankings
    metric: Metric
    cfg: PickConfig
    rows: list[Row]  # files, and the untrained model
    examples: int = 0
    best: Row | None = None  # within the budget
    untrained: Row | None = None  # the one to beat
    pick: Row | None = None
    decided: bool = False
    open_file: Row | None = None
    more_examples: int | None = None
    gain_shown: bool | None = None  # over the untrained model
    test: Confirmation | None = None
    scored: list[Row] = field(default_factory=list)

    @property
    def files(self) -> list[Row]:
        return [row for row in self.rows if row.kind == FILE]

    @property
    def tolerance(self) -> float:
        return self.metric.tolerance(self.cfg)

    def value(self, row: Row) -> float:
        value = self.metric.of(row.scores)
        return math.nan if value is None else value

    def merit(self, row: Row) -> tuple[float, float]:
        """A sort key that puts the best first."""
        loss = math.inf if row.scores.eval_loss is None else row.scores.eval_loss
        return -self.value(row) if self.metric.is_accuracy else self.value(row), loss

    def reference_of(self, row: Row) -> Row | None:
        same = (other for other in self.rows if other.run.model == row.run.model)
        return next((other for other in same if other.is_reference), None)


def rank(rows: Sequence[Row], cfg: PickConfig) -> list[Ranking]:
    """One ranking for each set of held-out examples. It fills in the rows' verdicts."""
    groups = _comparable_groups(rows, cfg)
    rankings = []
    for number, (metric, members) in enumerate(groups):
        letter = (
            None if len(groups) == 1 else chr(ord("A") + number) if number < 26 else str(number)
        )
        for row in members:
            row.data = letter
        rankings.append(Ranking(letter, metric, cfg, members))
        _decide(rankings[-1])
    return rankings


def _comparable_groups(rows: Sequence[Row], cfg: PickConfig) -> list[tuple[Metric, list[Row]]]:
    groups: dict[tuple[Metric, object], list[Row]] = {}
    for row in rows:
        if row.kind in (FILE, UNTRAINED) and row.run.result.quants:
            groups.setdefault(_what_was_scored(row.run, cfg), []).append(row)
    return [
        (metric, members)
        for (metric, _), members in groups.items()
        if any(row.kind == FILE for row in members)
    ]


def _makes_too_few_calls(run: Run, cfg: PickConfig) -> bool:
    """Of an untrained model with next to no right calls, even a ruined file is within tolerance."""
    train, reference = run.result.train, run.result.quants[0]
    if train is None or train.steps or reference.eval_loss is None:
        return False
    return (reference.tool_accuracy or 0) <= cfg.accuracy_tolerance


def _what_was_scored(run: Run, cfg: PickConfig) -> tuple[Metric, object]:
    judged = any(quant.tool_accuracy is not None for quant in run.result.quants)
    judged = judged and not _makes_too_few_calls(run, cfg)
    # A loss per token means something else under another tokenizer, which the counts give away.
    sample = frozenset(
        (example.id, None if judged else example.tokens)
        for example in run.examples
        if example.split == "eval" and example.level == run.result.reference
    )
    return ACCURACY if judged else LOSS, (run.result.eval_data or run.folder, sample)


def _decide(ranking: Ranking) -> None:
    metric, budget = ranking.metric, 1e6 * (ranking.cfg.max_mb or math.inf)
    ids = max((metric.counted(row.examples) for row in ranking.files), key=len)
    ranking.scored = [row for row in ranking.files if _is_scored(row, metric, ids)]
    for row in ranking.files:
        row.verdict = TOO_BIG if row in ranking.scored else UNSCORED
    files = [row for row in ranking.scored if row.scores.bytes <= budget]
    if not files:
        return
    ranking.untrained = _untrained_to_beat(ranking, files)
    one_tokenizer = len({tuple(row.examples[key].tokens for key in ids) for row in files}) == 1
    candidates = [
        Candidate(
            row.run.model,
            row.scores.bytes,
            metric.costs(row.examples, ids),
            loss=ranking.merit(row)[1] if one_tokenizer else 0.0,
            eligible=_has_learned(ranking, row),
        )
        for row in files
    ]
    weights = metric.weights(files[0].examples, ids)
    contest = metric.contest(candidates, weights, ranking.tolerance)
    ranking.examples = len(weights)
    ranking.best = files[contest.best]
    for index, row in enumerate(files):
        row.verdict = _verdict(contest, index)
        row.gap, row.gap_interval = contest.gap(index), contest.interval(index)
    if not any(candidate.eligible for candidate in candidates):
        return
    chosen, ranking.decided = contest.pick()
    pick = ranking.pick = files[chosen]
    pick.verdict = PICK if ranking.decided else SAFEST
    if question := contest.open_question():
        ranking.open_file, ranking.more_examples = files[question[0]], question[1]
    ranking.gain_shown = _gain_is_shown(ranking, pick, ids)
    ranking.test = _confirm(ranking, pick)


def _is_scored(row: Row, metric: Metric, ids: Sequence[str]) -> bool:
    if not ids or metric.of(row.scores) is None or metric.counted(row.examples) != ids:
        return False
    return bool(np.isfinite(metric.costs(row.examples, ids)).all())


def _untrained_to_beat(ranking: Ranking, files: Sequence[Row]) -> Row | None:
    starts = [row.run.result.untrained for row in files]
    rows = [row for row in ranking.rows if row.kind == UNTRAINED]
    rows = [row for row in rows if ranking.metric.of(row.scores) is not None]
    in_budget = [row for row in rows if row.run.result.untrained in starts]
    return min(in_budget or rows, key=ranking.merit, default=None)


def _has_learned(ranking: Ranking, row: Row) -> bool:
    if ranking.untrained is None:
        train = row.run.result.train
        if train is None or not train.steps:  # the user asks only which level to ship
            return True
        # It had no GGUF, as with random weights. Training measured it, on its own sample.
        if train.eval_loss is None or train.eval_loss_before is None:
            return True
        return LOSS.beats(train.eval_loss, train.eval_loss_before)
    # Its reference must win too, or rounding noise alone could pass for learning.
    bar, files = ranking.value(ranking.untrained), (row, ranking.reference_of(row) or row)
    return all(ranking.metric.beats(ranking.value(file), bar) for file in files)


def _verdict(contest: Contest, file: int) -> str:
    if not contest.files[file].eligible:
        return NO_GAIN
    if contest.shown(file):
        return WITHIN
    return WORSE if contest.ruled_out(file) else OPEN


def _gain_is_shown(ranking: Ranking, pick: Row, ids: Sequence[str]) -> bool | None:
    metric, untrained = ranking.metric, ranking.untrained
    if untrained is None or not _is_scored(untrained, metric, ids):
        return None
    pair = [Candidate("", 0, metric.costs(row.examples, ids)) for row in (pick, untrained)]
    return metric.contest(pair, metric.weights(pick.examples, ids), tolerance=0.0).shown(0)


def _confirm(ranking: Ranking, pick: Row) -> Confirmation | None:
    metric = ranking.metric
    score = metric.of(pick.scores.test) if pick.scores.test else None
    if score is None:
        return None
    ids = metric.counted(pick.test_examples)
    weights = metric.weights(pick.test_examples, ids) if ids else np.zeros(0)
    rivals = [
        row
        for row in dict.fromkeys([ranking.best, ranking.reference_of(pick)])
        if row is not None and row is not pick and row.verdict != TOO_BIG
        if ids and metric.counted(row.test_examples) == ids
        if row.run.config.get("data.test_path") == pick.run.config.get("data.test_path")
    ]
    # One file is on trial, and it was chosen beforehand, so each pair is judged at the full 5%.
    pairs = [
        metric.contest(
            [Candidate("", 0, metric.costs(row.test_examples, ids)) for row in (pick, rival)],
            weights,
            ranking.tolerance,
        )
        for rival in rivals
    ]
    pairs = [pair for pair in pairs if np.isfinite(pair.costs).all()]
    if not pairs:
        return Confirmation(score, len(weights), [], None)
    if any(pair.ruled_out(0) for pair in pairs):
        return Confirmation(score, len(weights), rivals, "contradicted")
    shown = all(pair.shown(0) for pair in pairs)
    return Confirmation(score, len(weights), rivals, "confirmed" if shown else "inconclusive")
