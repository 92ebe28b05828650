"""Applying the pick to the files that were scored on one set of examples."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from cogexp.core.config.rules import check_choice
from cogexp.core.config.shipping import PickConfig
from cogexp.core.metrics import ANSWERED, PER_TOKEN, describe
from cogexp.core.results import TEACHER, UNTRAINED, Pick, QuantResult
from cogexp.core.runs import Run
from cogexp.select.contest import LOSS, AgainstFull, Contest, Criterion, Entrant
from cogexp.select.rows import FILE, Row

PICK, SAFEST, WITHIN, OPEN = "pick", "pick, undecided", "within tolerance", "undecided"
WORSE, TOO_BIG, UNSCORED = "worse", "over budget", "not ranked"
NO_GAIN, NO_SKILL = "no better than untrained", "no better than a constant"
CONTRADICTED = "contradicted"
_TO_REFUTE = 10  # test rows. On fewer, one miss can tie with a constant
_NEXT_TO_NOTHING = 0.08  # of a share: the widest tolerance, within which a ruined file would lie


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
    metric: Criterion
    cfg: PickConfig
    rows: list[Row]  # files, and the untrained model
    examples: int = 0
    best: Row | None = None  # within the budget
    untrained: Row | None = None  # what the pick was trained from, or else the best
    pick: Row | None = None
    decided: bool = False
    open_files: list[Row] = field(default_factory=list)  # smaller, and not separated from the best
    fallback: str | None = None  # why the task's own metric is not used
    gain_shown: bool | None = None  # over the untrained model
    test: Confirmation | None = None
    failed_test: tuple[Row, Confirmation] | None = None  # chosen, but of no use on the test rows
    gave_way: tuple[Row, Confirmation] | None = None  # the file that the test rows contradicted
    scored: list[Row] = field(default_factory=list)
    falls_short: bool = False  # no task model held, so the pick is only the best of them

    @property
    def files(self) -> list[Row]:
        return [row for row in self.rows if row.kind == FILE]

    @property
    def tolerance(self) -> float:
        return self.metric.tolerance(self.cfg, self.examples)

    def value(self, row: Row) -> float:
        value = self.metric.of(row.scores)
        return math.nan if value is None else value

    def merit(self, row: Row) -> tuple[float, float]:
        """A sort key that puts the best first."""
        loss = math.inf if row.scores.eval_loss is None else row.scores.eval_loss
        return self.metric.sign * self.value(row), loss

    @property
    def stored_pick(self) -> Pick | None:
        """With its figures on the test rows, which chose nothing, wherever it has them."""
        if self.pick is None:
            return None
        file, split = self.pick.scores, "test" if self.test else "eval"
        quality = file.test if self.test and file.test else file
        scores = {self.metric.key: self.metric.estimate(quality, self.examples)} | quality.scores
        of_twin = split in file.scored_as_twin
        return Pick(file.path, file.bytes, self.metric.key, file.level, scores, split, of_twin)

    def row_of(self, quant: QuantResult) -> Row:
        return next(row for row in self.files if row.scores is quant)

    def holds(self, row: Row) -> bool:
        return row.verdict in (PICK, SAFEST, WITHIN) and not self.falls_short

    def constant(self, row: Row, on_test: bool = False) -> float | None:
        """What a file must beat to do the task at all: the best answer that ignores the prompt."""
        metric, result = self.metric, row.run.result
        is_trained = result.train is None or result.train.steps or self.cfg.against == "full"
        # Overlap with one answer in free text says too little, unless a search goes by it.
        is_loose = metric.key == "chrf" and self.cfg.against != "full"
        if metric.metric.per_token or is_loose or not is_trained:
            return None
        baseline = (result.task.test_baseline if on_test else result.task.baseline).get(metric.key)
        if not (metric.is_share and metric.sign < 0):
            return baseline.value if baseline else None
        # A fallback counts as wrong, so the constant holds back as many rows.
        answered = ((on_test and row.scores.test) or row.scores).scores.get(ANSWERED)
        bar = max(
            (baseline.value if baseline else 0) * (answered.value if answered else 1),
            _NEXT_TO_NOTHING,
        )
        return bar if bar < 1 else _NEXT_TO_NOTHING  # any constant is valid JSON, say

    def is_near(self, row: Row) -> bool:
        return row.gap is not None and row.gap <= 2 * self.tolerance

    def reference_of(self, row: Row) -> Row | None:
        same = (other for other in self.rows if other.run.model == row.run.model)
        return next((other for other in same if other.is_reference), None)


def rank(rows: Sequence[Row], cfg: PickConfig) -> list[Ranking]:
    """One ranking for each set of held-out examples. It fills in the rows' verdicts."""
    groups = list(_comparable_groups(rows, cfg))
    rankings = []
    for number, (metric, fallback, members) in enumerate(groups):
        letter = (
            None if len(groups) == 1 else chr(ord("A") + number) if number < 26 else str(number)
        )
        for row in members:
            row.data = letter
        rankings.append(Ranking(letter, metric, cfg, members, fallback=fallback))
        _decide(rankings[-1])
    return rankings


def _comparable_groups(
    rows: Sequence[Row], cfg: PickConfig
) -> Iterator[tuple[Criterion, str | None, list[Row]]]:
    scored = [row for row in rows if row.kind in (FILE, UNTRAINED) and row.run.result.quants]
    for members in _grouped(scored, with_tokens=False):
        metric, fallback = _criterion([row for row in members if row.kind == FILE], cfg)
        # A loss per token means something else under another tokenizer, which the counts give away.
        for part in _grouped(members, with_tokens=bool(metric.metric.per_token)):
            yield metric, fallback, part


def _grouped(rows: Sequence[Row], with_tokens: bool) -> list[list[Row]]:
    @cache
    def what_was_scored(run: Run) -> object:
        return run.result.eval_data or run.folder, frozenset(
            (example.id, example.tokens)
            for example in (run.examples if with_tokens else ())
            if example.split == "eval" and example.level == run.result.reference and example.tokens
        )

    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault(what_was_scored(row.run), []).append(row)
    return [members for members in groups.values() if any(row.kind == FILE for row in members)]


def _criterion(files: Sequence[Row], cfg: PickConfig) -> tuple[Criterion, str | None]:
    """What to rank by, and why that is not the task's own metric, if it is not."""
    references = [row.run.result.quants[0] for row in files]
    own = [name for quant in references for name in list(quant.scores)[:1]]
    if cfg.metric != "auto":
        known = {name for quant in references for name in quant.scores}
        check_choice("pick.metric", cfg.metric, [*PER_TOKEN, *sorted(known)])
        return _described(LOSS.key if cfg.metric == "perplexity" else cfg.metric, files), None
    if all(row.teacher for row in files):
        # One slip among a row's many labels fails it, so 2 points of matches are far too strict.
        own = [{"labels_match": "labels_micro_f1"}.get(name, name) for name in own]
    name = next((name for name in own if all(name in quant.scores for quant in references)), None)
    if name is None:
        return LOSS, f"not every run has a score for {describe(own[0]).title}" if own else None
    metric = _described(name, files)
    best = max(metric.of(row.scores) or 0 for row in files)
    # Where next to nothing is right, even a ruined file is within tolerance. A trained model then
    # gets no pick, unless it may be right in other words than the answer's.
    trained = any(row.run.result.train is None or row.run.result.train.steps for row in files)
    too_low = metric.is_share and metric.sign < 0 and best <= _NEXT_TO_NOTHING
    may_reword = name in ("exact_match", "chrf")
    if (
        too_low
        and references[0].eval_loss is not None
        and cfg.against != "full"
        and (may_reword or not trained)
    ):
        return LOSS, f"no file's {metric.title} is above {metric.show(best)}"
    return metric, None


def _described(name: str, files: Sequence[Row]) -> Criterion:
    costs = {key for row in files for key in row.run.result.task.lower_is_better}
    metric = describe(name, [row.scores for row in files], costs)
    if metric.is_share or metric.per_token:
        return Criterion(metric)
    values = [abs(metric.of(row.scores) or 0) for row in files if row.is_reference]
    return Criterion(metric, scale=max(values, default=0) or 1.0)


def _decide(ranking: Ranking) -> None:
    metric, budget = ranking.metric, 1e6 * (ranking.cfg.max_mb or math.inf)
    counted = [set(metric.counted(row.examples)) for row in ranking.files]
    # A judge fails on some replies of one file, and on others of the next.
    fullest = max(map(len, counted))
    ids = sorted(set.intersection(*(each for each in counted if 2 * len(each) >= fullest)))
    ranking.scored = [row for row in ranking.files if _is_scored(row, metric, ids)]
    for row in ranking.files:
        row.verdict = TOO_BIG if row in ranking.scored else UNSCORED
    files = [row for row in ranking.scored if row.scores.bytes <= budget]
    if files and ranking.cfg.against == "full":  # it is the measure, whatever its size
        files += [row for row in ranking.scored if row.is_reference and row not in files]
        teachers = [x.teacher for x in files if x.teacher and _is_scored(x.teacher, metric, ids)]
        if teachers and not any(row.is_reference for row in files):
            files.append(min(teachers, key=ranking.merit))
    if not files:
        return
    one_tokenizer = len({tuple(row.examples[key].tokens for key in ids) for row in files}) == 1
    flaws = [_flaw(ranking, row, budget) for row in files]
    candidates = [
        Entrant(
            row.run.model,
            sys.maxsize if row.kind == TEACHER else row.scores.bytes,
            metric.costs(row.examples, ids),
            loss=ranking.merit(row)[1] if one_tokenizer else 0.0,
            eligible=flaw is None,
            unlike=[row.examples[key].unlike for key in ids if row.kind == TEACHER],
        )
        for row, flaw in zip(files, flaws, strict=True)
    ]
    weights = metric.weights(files[0].examples, ids)
    ranking.examples = len(weights)
    rule = AgainstFull if ranking.cfg.against == "full" else Contest
    contest = metric.contest(candidates, weights, ranking.tolerance, rule)
    ranking.best = files[contest.best]
    ranking.untrained = _start_of(ranking.best, metric)
    for index, row in enumerate(files):
        row.verdict = flaws[index] or _verdict(contest, index)
        row.gap, row.gap_interval = contest.gap(index), contest.interval(index)
    if not any(candidate.eligible for candidate in candidates):
        return
    chosen, ranking.decided = contest.pick()
    pick, ranking.falls_short = (
        files[chosen],
        ranking.best.kind == TEACHER and not contest.shown(chosen),
    )
    ranking.open_files = [files[file] for file in contest.open_files()]
    ranking.test = _confirm(ranking, pick)
    if ranking.test and ranking.test.outcome == CONTRADICTED:
        safe = (ranking.reference_of(ranking.best), ranking.best, ranking.reference_of(pick))
        sound = [row for row, flaw in zip(files, flaws, strict=True) if flaw is None]
        if (safest := next((row for row in safe if row in sound), pick)) is not pick:
            pick.verdict, ranking.gave_way, ranking.open_files = (
                CONTRADICTED,
                (pick, ranking.test),
                [],
            )
            pick, ranking.decided, ranking.test = safest, False, _confirm(ranking, safest)
    bar = ranking.constant(pick, on_test=True)
    test = ranking.test
    if (
        test
        and test.examples >= _TO_REFUTE
        and bar is not None
        and not metric.beats(test.score, bar)
    ):
        pick.verdict, ranking.failed_test, ranking.test = NO_SKILL, (pick, test), None
        return
    ranking.pick, pick.verdict = pick, PICK if ranking.decided else SAFEST
    ranking.untrained = _start_of(pick, metric)
    ranking.gain_shown = _gain_is_shown(ranking, pick, ids)


def _flaw(ranking: Ranking, row: Row, budget: float) -> str | None:
    """The verdict of a file that cannot ship, however it compares with the others."""
    if row.kind == TEACHER:
        return TEACHER
    if row.scores.bytes > budget:
        return TOO_BIG
    if not _has_learned(ranking, row):
        return NO_GAIN
    bar = ranking.constant(row)
    return (
        NO_SKILL if bar is not None and not ranking.metric.beats(ranking.value(row), bar) else None
    )


def _is_scored(row: Row, metric: Criterion, ids: Sequence[str]) -> bool:
    if (
        not ids
        or metric.of(row.scores) is None
        or not set(ids) <= set(metric.counted(row.examples))
    ):
        return False
    return bool(np.isfinite(metric.costs(row.examples, ids)).all())


def _start_of(row: Row, metric: Criterion) -> Row | None:
    return row.start if row.start and metric.of(row.start.scores) is not None else None


def _has_learned(ranking: Ranking, row: Row) -> bool:
    """Each run is held to the model that it started from, and to no other run's."""
    # Overlap with one answer in free text can fall while a model learns to answer as the data does.
    ways = [ranking.metric, LOSS] if ranking.metric.key == "chrf" else [ranking.metric]
    ways = [way for way in ways if _start_of(row, way)] or [LOSS]
    if row.start is None or not _start_of(row, ways[0]):
        train = row.run.result.train
        if train is None or not train.steps:  # the user asks only which level to ship
            return True
        # It had no GGUF. Training measured it, on its own sample.
        if train.eval_loss is None or train.eval_loss_before is None:
            return True
        return LOSS.beats(train.eval_loss, train.eval_loss_before)

    def wins(way: Criterion, file: Row) -> bool:
        value, bar = (way.of(each.scores) for each in (file, row.start or file))
        return value is not None and bar is not None and way.beats(value, bar)

    # Its reference must win too, or rounding noise alone could pass for learning.
    files = (row, ranking.reference_of(row) or row)
    return any(all(wins(way, file) for file in files) for way in ways)


def _verdict(contest: Contest, file: int) -> str:
    if contest.shown(file):
        return WITHIN
    return WORSE if contest.ruled_out(file) else OPEN


def _gain_is_shown(ranking: Ranking, pick: Row, ids: Sequence[str]) -> bool | None:
    metric, untrained = ranking.metric, ranking.untrained
    if untrained is None or not _is_scored(untrained, metric, ids):
        return None
    pair = [Entrant("", 0, metric.costs(row.examples, ids)) for row in (pick, untrained)]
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
        if _test_rows(row.run) == _test_rows(pick.run)
    ]
    # One file is on trial, and it was chosen beforehand, so each pair is judged at the full 5%.
    pairs = [
        metric.contest(
            [Entrant("", 0, metric.costs(row.test_examples, ids)) for row in (pick, rival)],
            weights,
            ranking.tolerance,
        )
        for rival in rivals
    ]
    pairs = [pair for pair in pairs if np.isfinite(pair.costs).all()]
    if not pairs:
        return Confirmation(score, len(weights), [], None)
    if any(pair.ruled_out(0) for pair in pairs):
        return Confirmation(score, len(weights), rivals, CONTRADICTED)
    shown = all(pair.shown(0) for pair in pairs)
    return Confirmation(score, len(weights), rivals, "confirmed" if shown else "inconclusive")


def _test_rows(run: Run) -> object:
    return run.result.test_data or run.config.get("data.test_path")
