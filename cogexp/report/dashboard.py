"""What a finished run, and a finished sweep, send to the logger: what is listed here, no more."""

import re
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cogexp.core import console
from cogexp.core.loggers import Logger
from cogexp.core.loggers.logger import View, flatten
from cogexp.core.loggers.privacy import HIDDEN, hosts_only, shareable, spells_out
from cogexp.core.metrics import LOSS, describe
from cogexp.core.results import Pick, QuantResult, RunResult
from cogexp.core.runs import Run, load_run
from cogexp.report.advice import advise
from cogexp.report.charts import all_charts
from cogexp.report.comparison import Comparison, flat_rows, hide_settings
from cogexp.report.page import write_page
from cogexp.report.plots import PLOTS, Standing, loss_curves
from cogexp.report.replies import across_answers
from cogexp.select.rows import FILE, LR, Row, build_rows, level_name

_SAMPLE_REPLIES = 16
_REPLY_FIELDS = ("id", "prompt", "expected", "reply", "confidence", "correct", "reason")
# Figures under names that cogexp or a scorer gave. Those of `fields` are named by the user's JSON.
_FIGURE = re.compile(r"(general\.)?(\w+|(scores|failures|text)\..+)")
_WORDS = ("kind", "level", "method", "shape", "verdict", "findings", "eval_data")
# An error can quote anything: a row, a token, a server's answer.
_ERROR = "The cause is in the run's result.json."


def log_run(logger: Logger, folder: Path) -> None:
    """Call it once result.json and examples.jsonl are written, also for a run that failed."""
    if not logger.active:
        return
    run = load_run(folder)
    if run.result.status != "ok":
        logger.mark_failed()
    _withhold_messages(run)
    logger.summary(_summary(run))
    rows = [row for row in build_rows([run]) if not row.is_trouble]
    if run.result.quants:
        _log_files(logger, rows)
    standing = _standing(run.result, rows)
    if (pick := run.result.pick) and (picked := run.result.picked):
        file = pick.quoted(picked)
        figure = f"{standing.metric.title} {standing.metric.cell(file)} {pick.rows}"
        logger.headline(f"Pick: {level_name(file)}, {console.size(file.bytes)}, {figure}")
    if logger.concludes and run.result.status == "ok":
        _log_plots(logger, {None: standing}, [])


def _standing(result: RunResult, rows: Sequence[Row]) -> Standing:
    pick, files = result.pick, [row for row in rows if row.kind == FILE]
    key = pick.metric if pick else result.task.metric or LOSS.key
    picked = next((row for row in files if pick and row.scores.path == pick.path), None)
    metric = describe(key, result.quants, result.task.lower_is_better)
    return Standing(files, metric, picked, on_test=pick is not None and pick.split == "test")


def _log_plots(logger: Logger, standings: dict[str | None, Standing], keys: Sequence[str]) -> None:
    """Each standing goes by the letter of its held-out data, where there are several."""
    plots = [
        replace(plot, name=f"{plot.name}_{data}") if data else plot
        for data, standing in standings.items()
        for draw in PLOTS
        if (plot := draw(standing))
    ]
    for plot in plots:
        logger.plot(plot)
    metric = next((standing.metric for standing in standings.values()), LOSS)
    # With the usual two always there, single runs and most sweeps share one view.
    axes = dict.fromkeys([LR, "gguf_eval.quant", *sorted(keys)])
    logger.view(View(metric.key, metric.title, list(axes), [plot.name for plot in plots]))


def _log_files(logger: Logger, rows: Sequence[Row]) -> None:
    logger.table("levels", *_table(rows, logger.with_examples))
    if logger.with_examples and (replies := _sample_replies(rows)):
        logger.table("replies", ["level", *_REPLY_FIELDS], replies)
    for row in rows:
        if row.path is not None:
            logger.upload("gguf", row.path.stem, row.path)


def _summary(run: Run) -> dict[str, Any]:
    result, is_search = run.result, run.config.get("shrink.search")
    summary: dict[str, Any] = {"status": result.status, "error": result.error}
    summary |= _figures(asdict(result.untrained), "untrained/")
    summary |= {f"untrained/{name}": x.value for name, x in result.untrained.scores.items()}
    summary |= {f"baseline/{name}": x.value for name, x in result.task.baseline.items()}
    if train := result.train:
        summary["parameters"] = train.parameters
        summary |= _figures(asdict(train), "training/")
    for quant in result.quants:
        name = level_name(quant).replace(" ", "_") if is_search else quant.level
        summary |= _file_figures(quant, f"{name}/")
    if (pick := result.pick) and result.picked:
        summary |= _of_pick(pick, result.picked, "pick/")
    # Under one name in every job, so that a plot across a sweep needs no setting up.
    if pick and result.picked and run.stands_for_its_pick:
        summary |= _of_pick(pick, result.picked, "gguf/")
    elif result.quants and not is_search:
        summary |= _quoted(result.quants[-1], "eval", "gguf/")
    return summary


def _of_pick(pick: Pick, file: QuantResult, prefix: str) -> dict[str, Any]:
    return _quoted(pick.quoted(file), pick.split, prefix) | {f"{prefix}of_twin": pick.of_twin}


def _quoted(quant: QuantResult, split: str, prefix: str) -> dict[str, Any]:
    words = {"level": quant.level, "shape": quant.shape, "split": split}
    return {prefix + key: word for key, word in words.items()} | _file_figures(quant, prefix)


def _file_figures(quant: QuantResult, prefix: str) -> dict[str, Any]:
    values = {**asdict(quant), "size_mb": quant.bytes / 1e6}
    scores = {prefix + name: score.value for name, score in quant.scores.items()}
    return _figures(values, prefix) | scores


def _figures(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {
        prefix + key.replace(".", "/"): value
        for key, value in flatten(values).items()
        if _are_figures(key, [value])
    }


def _are_figures(key: str, values: Iterable[Any]) -> bool:
    return bool(_FIGURE.fullmatch(key)) and all(isinstance(x, int | float | None) for x in values)


def _table(rows: Sequence[Row], with_examples: bool) -> tuple[list[str], list[list[Any]]]:
    """The columns that may be shown, and are not empty throughout."""
    names, cells = flat_rows(rows)
    kept = {
        name: column
        for name, column in zip(names, zip(*cells, strict=True), strict=True)
        if any(cell is not None for cell in column)
        if name in (*rows[0].settings, *_WORDS)
        or _are_figures(name, column)
        or (with_examples and name.startswith("fields."))
    }
    return list(kept), [list(row) for row in zip(*kept.values(), strict=True)]


def _sample_replies(rows: Sequence[Row]) -> list[list[Any]]:
    """The same examples under every file, starting with those on which the files disagree."""
    files = [row for row in rows if row.kind == FILE]

    def replies(key: str) -> set[str | None]:
        return {row.examples[key].reply for row in files if key in row.examples}

    keys = [key for key in files[0].examples if replies(key) != {None}]
    keys = [line.id for line in across_answers([files[0].examples[key] for key in keys])]
    keys.sort(key=lambda key: len(replies(key)) == 1)
    return [
        [row.level, *(getattr(row.examples[key], name) for name in _REPLY_FIELDS)]
        for key in keys[:_SAMPLE_REPLIES]
        for row in rows
        if key in row.examples
    ]


def log_comparison(logger: Logger, comparison: Comparison) -> None:
    if not logger.active:
        return
    shown = _for_outsiders(comparison, logger.with_examples)
    logger.table("comparison", *_table(shown.rows, logger.with_examples))
    for data, chart in all_charts(shown):
        logger.image(f"charts/{chart.name}" + (f"_{data}" if data else ""), chart.png())
    if logger.with_examples:
        with TemporaryDirectory(prefix="cogexp-") as folder:
            logger.html("report", write_page(shown, Path(folder)).read_text(encoding="utf-8"))
    statuses = [run.result.status for run in shown.runs]
    summary: dict[str, Any] = {"jobs": len(statuses), "jobs_failed": statuses.count("failed")}
    for ranking, advice in shown.picks:
        prefix = f"pick_{ranking.data}/" if ranking.data else "pick/"
        words = {"status": advice.status, "reason": advice.reason if logger.with_examples else None}
        if (pick := ranking.pick) and (stored := ranking.stored_pick):
            words |= {"name": pick.name, "path": str(pick.path) if pick.path else None}
            summary |= _of_pick(stored, pick.scores, prefix)
        summary |= {prefix + key: value for key, value in words.items()}
    logger.summary(summary)
    if shown.picks:
        logger.headline("\n".join(advice.headline for _, advice in shown.picks))
    standings = {
        x.data: Standing(x.files, x.metric.metric, x.pick, bool(x.test)) for x, _ in shown.picks
    }
    _log_plots(logger, standings, _varying(shown))
    if curves := loss_curves(shown.rows):
        logger.plot(curves)


def _varying(shown: Comparison) -> list[str]:
    """The keys by which the jobs' logged configs differ. A hidden value is the same in all."""
    return [
        key
        for key in (*shown.keys, "gguf_eval.method")
        if len({repr(run.config.get(key)) for run in shown.runs if run.config}) > 1
    ]


def _for_outsiders(comparison: Comparison, with_examples: bool) -> Comparison:
    """A copy from which any table, chart or page can be made: names and legends quote settings."""
    shown = deepcopy(comparison)
    hide_settings(shown, partial(shareable, with_examples=with_examples))
    for run in shown.runs:
        _withhold_messages(run)
        config, run.config = run.config, shareable(run.config, with_examples)
        if spells_out(str(run.folder), config, run.config):
            run.folder = Path(HIDDEN)
    shown.picks = [(ranking, advise(ranking, shown.rows)) for ranking, _ in shown.picks]
    return shown


def _withhold_messages(run: Run) -> None:
    run.result.error, run.result.warnings = run.result.error and _ERROR, []
    for example in run.examples:
        example.reason = example.reason and hosts_only(example.reason)  # it may name a judge
