"""What a finished run, and a finished sweep, send to the logger."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cogexp.core.loggers import Logger
from cogexp.core.loggers.logger import flatten
from cogexp.core.results import QuantResult, RunResult
from cogexp.core.runs import load_run
from cogexp.report.charts import all_charts
from cogexp.report.comparison import Comparison, flat_rows
from cogexp.report.replies import across_answers
from cogexp.select.rows import FILE, Row, build_rows

_SAMPLE_REPLIES = 16
_REPLY_FIELDS = ("id", "prompt", "expected", "reply", "correct", "reason")


def log_run(logger: Logger, folder: Path) -> None:
    """Call it once result.json and examples.jsonl are written, also for a run that failed."""
    if not logger.active:
        return
    run = load_run(folder)
    if run.result.status != "ok":
        logger.mark_failed()
    logger.summary(_summary(run.result))
    if not run.result.quants:
        return
    rows = [row for row in build_rows([run]) if not row.is_trouble]
    logger.table("levels", *_filled(*flat_rows(rows)))
    if replies := _sample_replies(rows):
        logger.table("replies", ["level", *_REPLY_FIELDS], replies)
    for row in rows:
        if row.path is not None:
            logger.upload("gguf", row.path.stem, row.path)


def _summary(result: RunResult) -> dict[str, Any]:
    summary: dict[str, Any] = {"status": result.status, "error": result.error}
    summary |= _figures(asdict(result.untrained), "untrained/")
    summary |= {f"untrained/{name}": x.value for name, x in result.untrained.scores.items()}
    summary |= {f"baseline/{name}": x.value for name, x in result.task.baseline.items()}
    if train := result.train:
        summary["parameters"] = train.parameters
        summary |= _figures(asdict(train), "training/")
    for quant in result.quants:
        summary |= _file_figures(quant, f"{quant.level}/")
    if result.quants:
        # Under one name in every job, so that a plot across a sweep needs no setting up.
        last = result.quants[-1]
        summary |= {"gguf/level": last.level, **_file_figures(last, "gguf/")}
    return summary


def _file_figures(quant: QuantResult, prefix: str) -> dict[str, Any]:
    values = {**asdict(quant), "size_mb": quant.bytes / 1e6, "test": None}
    return _figures(values | {name: x.value for name, x in quant.scores.items()}, prefix)


def _figures(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {
        prefix + key.replace(".", "/"): value
        for key, value in flatten(values).items()
        if isinstance(value, int | float)
    }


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


def log_comparison(logger: Logger, comparison: Comparison, page: Path) -> None:
    if not logger.active:
        return
    logger.table("comparison", *_filled(*flat_rows(comparison.rows)))
    for data, chart in all_charts(comparison):
        logger.image(f"charts/{chart.name}" + (f"_{data}" if data else ""), chart.png())
    logger.html("report", page.read_text(encoding="utf-8"))
    statuses = [run.result.status for run in comparison.runs]
    summary: dict[str, Any] = {"jobs": len(statuses), "jobs_failed": statuses.count("failed")}
    for ranking, advice in comparison.picks:
        prefix = f"pick_{ranking.data}/" if ranking.data else "pick/"
        words = {"status": advice.status, "reason": advice.reason}
        if pick := ranking.pick:
            words |= {"name": pick.name, "level": pick.level, "path": str(pick.path)}
            summary |= _file_figures(pick.scores, prefix)
        summary |= {prefix + key: value for key, value in words.items()}
    logger.summary(summary)


def _filled(columns: list[str], rows: list[list[Any]]) -> tuple[list[str], list[list[Any]]]:
    """Without the columns that are empty throughout."""
    kept = [at for at in range(len(columns)) if any(row[at] is not None for row in rows)]
    return [columns[at] for at in kept], [[row[at] for at in kept] for row in rows]
