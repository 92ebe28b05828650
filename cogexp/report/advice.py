"""The pick in words: the same sentences for the terminal, the page and the dashboard."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cogexp.core import console
from cogexp.core.metrics import OF_A_FALLBACK
from cogexp.core.results import TEACHER, TF_IDF, Score
from cogexp.core.runs import UNFINISHED
from cogexp.report.replies import clip, find_replies
from cogexp.select.rows import FOLDER, LR, SEED, Row, Settings, of_training, over_seeds, show
from cogexp.select.verdicts import NO_SKILL, TOO_BIG, WORSE, Confirmation, Ranking

_TRAIN_AGAIN = "Try more trainer.epochs, or another optimizer.lr."
_MORE_ROWS = "Check the rows with `cogexp preview`, add more, or try more trainer.epochs."
_MORE_EFFORT = "Check the rows with `cogexp preview`, add more, or raise shrink.effort."
_LEARN_MORE = "give the teacher more rows to answer, or train a larger student for longer."
_WEAK = 0.7  # a full model that gets less right has a problem of its own


@dataclass
class Advice:
    status: str  # "decided", "undecided" or "none"
    headline: str
    reason: str
    notes: list[str] = field(default_factory=list)


def advise(ranking: Ranking, rows: Sequence[Row]) -> Advice:
    """`rows` are all of the comparison's, with the jobs that failed."""
    pick, stored = ranking.pick, ranking.stored_pick
    on = f" on data {ranking.data}" if ranking.data else ""
    if pick is None or stored is None:
        return Advice("none", f"No pick{on}", why_none(ranking), [*_on_replies(ranking)])
    score = f"{ranking.metric.title} {ranking.metric.show(stored.scores[stored.metric].value)}"
    what = f"{pick.name}, {console.size(stored.bytes)}, {score} {stored.rows}"
    notes = [
        *filter(None, [on_the_fallback(stored.scores)]),
        *_on_test(ranking),
        *_on_shrinking(ranking, pick),
        *_on_edge(ranking, rows),
        *_cautions(ranking, pick, rows),
    ]
    notes += [*_on_task(ranking, pick), *_on_replies(ranking)]
    if ranking.gave_way:
        reason = _why_it_gave_way(ranking, *ranking.gave_way)
        return Advice("undecided", f"Pick{on} (the safe file): {what}", reason, notes)
    if ranking.decided:
        notes = [*_on_open_files(ranking), *notes]
        return Advice("decided", f"Pick{on}: {what}", _why_decided(ranking, pick), notes)
    reason = " ".join([_why_undecided(ranking), *_on_open_files(ranking)])
    return Advice("undecided", f"Pick{on} (undecided): {what}", reason, notes)


def on_the_fallback(scores: Mapping[str, Score]) -> str | None:
    answered, right, caught = map(scores.get, OF_A_FALLBACK)
    if answered is None:
        return None
    words = f"It answers {answered.value:.1%} of the {answered.n:,} scored rows"
    words += f", and {right.value:.1%} of those answers are right" if right else ""
    words += ". The others get the fallback"
    return words + (
        f", as do {caught.value:.1%} of {caught.n:,} off-topic rows." if caught else "."
    )


def near(path: Path) -> str:
    """The shortest way to name `path` from where the user is."""
    path = path.absolute()
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def why_none(ranking: Ranking) -> str:
    metric = ranking.metric
    if not ranking.scored:
        return f"No file has a {metric.title} for each example, so none can be ranked."
    if ranking.best is None:
        smallest = min(ranking.scored, key=lambda row: row.scores.bytes)
        return (
            f"No file fits pick.max_mb={show(ranking.cfg.max_mb)}. "
            f"The smallest is {smallest.name}, at {console.size(smallest.scores.bytes)}."
        )
    if ranking.failed_test:
        file, test = ranking.failed_test
        return (
            f"{file.name} has a {metric.title} of {metric.show(ranking.value(file))} on the "
            f"validation rows, but {metric.show(test.score)} on the test rows, where a constant "
            "answer would do. Check that both files are of one task, and train on rows like those."
        )
    files = "file within the budget" if ranking.cfg.max_mb else "file"
    if unskilled := [row for row in ranking.scored if row.verdict == NO_SKILL]:
        best_file = min(unskilled, key=ranking.merit)
        task, score = best_file.run.result.task, metric.show(ranking.value(best_file))
        bar = task.baseline.get(metric.key)
        always = (
            f" Always giving the commonest answer scores {metric.show(bar.value)}." if bar else ""
        )
        return (
            f"No {files} does the task: the best, {best_file.name}, has a {metric.title} of "
            f"{score}.{always} {_MORE_EFFORT if best_file.run.result.rivals else _MORE_ROWS}"
        )
    if ranking.untrained is None:
        return f"Training did not lower the held-out loss. {_TRAIN_AGAIN}"
    best, before = ranking.value(ranking.best), ranking.value(ranking.untrained)
    noise = ", but its unquantized model does not win" if metric.beats(best, before) else ""
    return (
        f"Nothing beats the untrained model's {metric.title} of {metric.show(before)}: the best "
        f"{files} has {metric.show(best)}{noise}. {_TRAIN_AGAIN}"
    )


def _why_it_gave_way(ranking: Ranking, file: Row, test: Confirmation) -> str:
    return (
        f"The validation rows chose {file.name}, but the test rows contradict that: it has "
        f"{ranking.metric.show(test.score)} on them, too far behind {_rivals(ranking, test)}."
    )


def _the_best(ranking: Ranking) -> str:
    budget = ranking.cfg.max_mb
    return f"the best under {show(budget)} MB" if budget else "the best"


def _why_decided(ranking: Ranking, pick: Row) -> str:
    metric, best = ranking.metric, ranking.best
    if best and best.kind == TEACHER:
        return _why_against_teacher(ranking, pick, best)
    if sum(row.verdict != TOO_BIG for row in ranking.scored) == 1:
        return f"It is the only file{' within the budget' if ranking.cfg.max_mb else ''}."
    assert best is not None and pick.gap is not None and pick.gap_interval is not None
    if ranking.cfg.against == "full":
        return _why_against_full(ranking, pick, best)
    if best is pick:
        standing = "It scored best itself"
    elif pick.gap < 1e-9:
        standing = f"It ties with {best.name}"
    else:
        standing = f"It is {metric.show_gap(pick.gap)} behind {best.name}"
    return (
        f"It is the smallest file shown to be within {metric.show_gap(ranking.tolerance)} of "
        f"{_the_best(ranking)}. {standing} on {ranking.examples:,} examples; at 95% confidence, "
        f"its true gap is at most {metric.show_gap(pick.gap_interval[1])}."
    )


def _why_against_full(ranking: Ranking, pick: Row, full: Row) -> str:
    metric, rows = ranking.metric, f"{ranking.examples:,} validation rows"
    bar = f"{metric.show_gap(ranking.tolerance)} of the full model's "
    bar += metric.show(ranking.value(full))
    if (pick.gap or 0) > ranking.tolerance:
        return f"No file within the budget is within {bar}, on {rows}."
    if pick.scores.shape is None:
        return f"No shrunk model stayed within {bar} on {rows}, so the full one ships."
    return (
        f"It stayed within {bar} on {rows}, and no smaller file did so with a margin for chance. "
        "Those rows chose it, so their figure flatters it."
    )


def _why_against_teacher(ranking: Ranking, pick: Row, teacher: Row) -> str:
    metric, unlike = ranking.metric, [key for key, x in teacher.examples.items() if x.unlike]
    bar = f"within {metric.show_gap(ranking.tolerance)} of its teacher"
    verdict = (
        f"No model came {bar}, and this is the best"
        if ranking.falls_short
        else f"It is the smallest model tried that is {bar}"
    )
    ours, theirs = (metric.show(ranking.value(row)) for row in (pick, teacher))
    reason = f"{verdict}: {ours} against {theirs} on {ranking.examples:,} validation rows."
    if not (ids := [key for key in metric.counted(pick.examples) if key in unlike]):
        return reason
    ours, theirs = (
        metric.show(metric.sign * metric.costs(x.examples, ids).mean()) for x in (pick, teacher)
    )
    return f"{reason} On the third least like the training rows, it has {ours} against {theirs}."


def _on_rivals(ranking: Ranking, pick: Row) -> Iterator[str]:
    metric, rows = ranking.metric, "test" if ranking.test else "validation"
    scores = rival_scores(ranking)
    figures = (f"{name} has {metric.show(value)}" for name, value in scores.items())
    yield f"On the {rows} rows, {' and '.join(figures)}."
    if (
        TF_IDF in scores
        and metric.sign * (scores[f"the {TEACHER}"] - scores[TF_IDF]) > ranking.tolerance
    ):
        yield "The teacher loses to TF-IDF. A shrink.encoder that knows these words may do better."
    if ranking.falls_short:
        yield "More rows, a higher shrink.effort or shrink.method=prune may close the gap."
    if pick.scores.scored_as_twin:
        yield "Once it was chosen, it was trained on the rows that had been held back too."
    yield "This file does this task alone. It reads only the last request of a chat."


def rival_scores(ranking: Ranking) -> dict[str, float]:
    """Those of a task model's teacher and of TF-IDF, on the rows of the pick's own figure."""
    rivals = ranking.pick.run.result.rivals if ranking.pick else []
    found = {
        "the " * (x.level == TEACHER) + x.level: ranking.metric.of(
            x.test if ranking.test and x.test else x
        )
        for x in rivals
    }
    return {name: value for name, value in found.items() if value is not None}


def _on_shrinking(ranking: Ranking, pick: Row) -> Iterator[str]:
    result, metric = pick.run.result, ranking.metric
    if result.out_of_time:
        gain = "the file may be better" if result.rivals else "a smaller file may hold"
        yield f"shrink.minutes cut the search short. With more time, {gain}."
    if rival_scores(ranking):
        yield from _on_rivals(ranking, pick)
        return
    if ranking.cfg.against == "full":
        yield from _on_near_miss(ranking, pick)
    if pick.scores.scored_as_twin:
        yield (
            "With so few rows, the pick was made again on all of them, so that it loses no fact. "
            "Its figures on rows that it has now seen are those from before."
        )
    full = result.full or result.quants[0]
    is_right_or_wrong = metric.is_share and metric.sign < 0 and metric.key != "chrf"
    is_shrinking = any(row.scores.shape for row in ranking.files)
    if is_weak := is_shrinking and is_right_or_wrong and (metric.of(full) or 0) < _WEAK:
        yield (
            f"The full model itself has only {metric.metric.cell(full)}, before any shrinking. "
            + _MORE_ROWS
        )
    if pick.scores.shape is None:
        if not is_weak and any(row.scores.shape for row in ranking.files):
            yield (
                "A shrunk model knows little beyond its training rows. Add rows in other words, or "
                "raise shrink.common_tokens, shrink.effort or pick.accuracy_tolerance."
            )
        return
    yield "This file is now good for this task alone: it has lost the model's general ability."
    if result.full and not metric.metric.per_token and (value := metric.of(full)) is not None:
        gap = metric.sign * (ranking.value(pick) - value)
        lost = f" Shrinking lost {metric.show_gap(gap)}: keep more layers, width or "
        lost += "shrink.common_tokens, or raise shrink.effort."
        yield (
            f"Before shrinking, the model had {metric.show(value)}, at {console.size(full.bytes)}."
            + lost * (gap > ranking.tolerance)
        )
    if full.replies_per_s and (speed := pick.scores.replies_per_s):
        ratio = speed / full.replies_per_s
        times = f"{ratio:,.{int(ratio < 10)}f}× the full {full.level} file's"
        yield f"It gives {speed:,.1f} replies a second, {times}."


def _on_near_miss(ranking: Ranking, pick: Row) -> Iterator[str]:
    """A user may gladly give a little more of the score for half the size."""
    small = [row for row in ranking.scored if 2 * row.scores.bytes <= pick.scores.bytes]
    miss = min(small, key=lambda row: (row.gap is None, row.gap, row.scores.bytes), default=None)
    if miss and miss.verdict == WORSE and miss.gap and miss.gap > 0 and ranking.is_near(miss):
        yield (
            f"{miss.name}, {console.size(miss.scores.bytes)}, came near: "
            f"{ranking.metric.show_gap(miss.gap)} behind the full model on the validation rows. "
            f"If that will do, run again with pick.accuracy_tolerance={1.5 * miss.gap:.2g}, "
            "which reuses all the work."
        )


def _why_undecided(ranking: Ranking) -> str:
    count = f"{ranking.examples:,} example{'s' * (ranking.examples != 1)}"
    return (
        f"On {count}, no smaller file is shown to be within "
        f"{ranking.metric.show_gap(ranking.tolerance)} of {_the_best(ranking)}, so this is the "
        "safest one: the least quantized file of the model that scores best unquantized."
    )


def _on_open_files(ranking: Ranking) -> Iterator[str]:
    metric = ranking.metric
    for file in sorted(ranking.open_files, key=lambda row: row.gap or 0)[:2]:
        assert file.gap is not None and file.gap_interval is not None
        low, high = (metric.show_gap(end) for end in file.gap_interval)
        what, best = f"{file.name}, {console.size(file.scores.bytes)},", _the_best(ranking)
        doubt = (
            f"{what} is behind {best}, perhaps by more than {metric.show_gap(ranking.tolerance)}"
            if file.gap_interval[0] > 0
            else f"These examples cannot separate {what} from {best}"
        )
        yield (
            f"{doubt}: it scored {metric.show_gap(file.gap)} behind, and its true gap "
            f"may be anywhere from {low.split()[0]} to {high}."
        )


def _on_task(ranking: Ranking, file: Row) -> Iterator[str]:
    if ranking.fallback:
        yield f"Files are ranked by {ranking.metric.title}, since {ranking.fallback}."
    task, teacher = file.run.result.task, file.run.result.teacher
    if (
        teacher
        and not file.teacher
        and not ranking.metric.metric.per_token
        and (taught := ranking.metric.of(teacher)) is not None
    ):
        gap = ranking.metric.sign * (ranking.value(file) - taught)
        short = f" {file.name} falls {ranking.metric.show_gap(gap)} short of it: {_LEARN_MORE}"
        yield (
            f"The teacher has {ranking.metric.show(taught)} on the validation rows."
            + short * (gap > ranking.tolerance)
        )
    metric = ranking.metric
    if task.commonest is None or not (bar := task.baseline.get(metric.key)):
        return
    always = f"Always answering {clip(task.commonest, 40)} scores {metric.show(bar.value)}"
    always += " on the validation rows" * bool(ranking.test)
    if not metric.beats(ranking.value(file), bar.high if metric.sign < 0 else bar.low):
        yield f"{always}, so {file.name} is not shown to have learnt the task."
    else:
        yield f"{always}."


def _on_replies(ranking: Ranking) -> Iterator[str]:
    replies = find_replies(ranking)
    if replies is None:
        return
    for key, value, score in replies.missed_values[:3]:
        yield (
            f"Of the {score.n:,} rows where {clip(key, 40)} is {clip(value, 40)}, "
            f"{replies.file.name} gets {round(score.value * score.n):,} right."
        )
    if replies.all_empty:
        yield f"Every reply of {replies.file.name} is empty. Too few training steps can do that."
    elif replies.mostly_cut_off:
        yield (
            f"Most replies of {replies.file.name} were cut off before they ended. If they are only "
            "long, raise gguf_eval.max_reply_tokens; if they never stop, train for longer."
        )
    elif ranking.pick and not replies.judged:
        yield "A good score does not make an answer right: read the sample replies in the report."


def _rivals(ranking: Ranking, test: Confirmation) -> str:
    return " and ".join(
        f"{row.name} at {ranking.metric.show(value)}"
        for row in test.rivals
        if row.scores.test and (value := ranking.metric.of(row.scores.test)) is not None
    )


def _on_test(ranking: Ranking) -> Iterator[str]:
    test, metric = ranking.test, ranking.metric
    if test is None or test.outcome is None:
        return
    score = f"{metric.title} {metric.show(test.score)} on {test.examples:,} examples"
    rivals = _rivals(ranking, test)
    yield {
        "confirmed": f"The test data confirms it: {score}, within the tolerance of {rivals}.",
        "inconclusive": (
            f"On the test data it has {score}, against {rivals}. Chance leaves room for a "
            f"true gap of over {metric.show_gap(ranking.tolerance)}."
        ),
        "contradicted": f"The test data contradicts it: {score}, too far behind {rivals}.",
    }[test.outcome]


def _on_edge(ranking: Ranking, rows: Sequence[Row]) -> Iterator[str]:
    # A rate that diverged was tried too: it closes the range on its side.
    assert ranking.pick is not None
    alike = _but_for_the_rate(ranking.pick)
    tried = [row for row in rows if row in ranking.files or row.is_trouble]
    tried = [row for row in tried if _but_for_the_rate(row) == alike]
    rates = {rate for row in tried if isinstance(rate := row.settings.get(LR), int | float)}
    models = [row for row in ranking.scored if row.is_reference] or ranking.scored
    models = [row for row in models if row in tried]
    groups = [group for group in over_seeds(models) if group.settings.get(LR) in rates]
    if len(rates) < 2 or not groups:
        return

    def mean_merit(members: Sequence[Row]) -> list[float]:
        merits = zip(*map(ranking.merit, members), strict=True)
        return [round(sum(values) / len(members), 9) for values in merits]

    best = min(groups, key=lambda group: mean_merit(group.rows)).settings[LR]
    if best in (min(rates), max(rates)):
        side, beyond = ("highest", best * 3) if best == max(rates) else ("lowest", best / 3)
        yield (
            f"Before quantization the best learning rate is {show(best)}, the {side} one tried. "
            f"A better one may lie beyond the range: try {LR}={show(float(f'{beyond:.0e}'))} too."
        )


def _but_for_the_rate(row: Row) -> Settings:
    return {k: v for k, v in of_training(row.settings).items() if k not in (LR, SEED, FOLDER)}


def _cautions(ranking: Ranking, pick: Row, rows: Sequence[Row]) -> Iterator[str]:
    metric = ranking.metric
    overall = min(ranking.scored, key=ranking.merit)
    if overall.verdict == TOO_BIG and metric.beats(ranking.value(overall), ranking.value(pick)):
        yield (
            f"The budget leaves out {overall.name}, {console.size(overall.scores.bytes)}, "
            f"which has {metric.show(ranking.value(overall))}."
        )
    if pick.run.result.train is not None and not pick.run.result.train.steps:
        yield "The model was not trained, so this only chooses a level."
    if ranking.gain_shown is False and ranking.untrained is not None:
        before = ranking.value(ranking.untrained)
        bar = f"the untrained model's {metric.show(before)}"
        if metric.beats(ranking.value(pick), before):
            yield f"Its gain over {bar} is too small for these examples to confirm."
        else:  # only chrF lets such a file be picked
            yield f"It does not beat {bar}, though training lowered the held-out loss."
    if waiting := sum(row.kind == UNFINISHED for row in rows):
        jobs = "1 job has" if waiting == 1 else f"{waiting} jobs have"
        yield f"This may change: {jobs} not finished."
    if pick.path is None or not pick.path.exists():
        yield (
            "The file is not in its run folder. The same training command, with these pick keys, "
            "puts it there."
        )
