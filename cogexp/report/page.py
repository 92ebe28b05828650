"""report.html: one file, with no script and nothing to fetch."""

import re
from collections.abc import Sequence
from copy import deepcopy
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from cogexp.core import console
from cogexp.core.console import counted
from cogexp.core.files import write_text
from cogexp.core.loggers.privacy import shareable
from cogexp.core.metrics import CALIBRATION, measured
from cogexp.report.advice import advise, rival_scores
from cogexp.report.charts import all_charts
from cogexp.report.columns import failures, fallback_note, general_changes, seed_table
from cogexp.report.comparison import Comparison, hide_settings
from cogexp.report.confidence import choices, cuts_of, missed_aims
from cogexp.report.replies import clip, find_differences, find_replies
from cogexp.report.terminal import verdict
from cogexp.select.rows import FILE, Row, Settings, short_names, show
from cogexp.select.verdicts import PICK, SAFEST, WITHIN, Ranking

REPORT_FILE = "report.html"
# The page shares this many differing replies among its files. examples.csv has them all.
_MOST_DIFFERENCES, _FEWEST_FOR_A_FILE = 240, 3
_MOST_REPLIES, _MOST_DOUBTS = 16, 20
_PLAIN_WORD = re.compile(r"[A-Za-z_]{1,16}\d{0,2}")


def write_page(comparison: Comparison, folder: Path, downloads: Sequence[str] = ()) -> Path:
    comparison = _without_secrets(comparison)
    environment = Environment(
        loader=PackageLoader("cogexp.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: console.printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        rival_scores=rival_scores,
        show=show,
        clip=clip,
        size=console.size,
        verdict=verdict,
        failures=failures,
        percent="{:.0%}".format,
    )
    rows = comparison.rows
    differences = [item for ranking, _ in comparison.picks for item in find_differences(ranking)]
    page = environment.get_template("report.html.jinja").render(
        comparison=comparison,
        title=_title(comparison),
        facts=_facts(comparison),
        key_names=short_names(comparison.keys),
        columns=measured([row.scores for row in rows]),
        # matplotlib escapes the text that it draws.
        charts=[(data, chart, Markup(chart.svg())) for data, chart in all_charts(comparison)],
        gaps={row: _gap(ranking, row) for ranking, _ in comparison.picks for row in ranking.files},
        tones={row: _tone(row) for row in rows},
        seeds=seed_table(comparison.seeds) if comparison.seeds else None,
        fallback=fallback_note([row.scores for row in rows]),
        replies=[found for ranking, _ in comparison.picks if (found := find_replies(ranking))],
        most_replies=_MOST_REPLIES,
        thresholds={ranking.data: _thresholds(ranking) for ranking, _ in comparison.picks},
        doubting=[file.run.result for x, _ in comparison.picks if (file := x.pick or x.best)],
        most_doubts=_MOST_DOUBTS,
        differences=differences,
        most_differences=max(_FEWEST_FOR_A_FILE, _MOST_DIFFERENCES // max(len(differences), 16)),
        shared_config=_shared_config(comparison),
        warnings=list(dict.fromkeys(x for run in comparison.runs for x in run.result.warnings)),
        downloads=downloads,
        forgotten=_forgotten(comparison),
        made=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )
    write_text(folder / REPORT_FILE, page)
    return folder / REPORT_FILE


def _without_secrets(comparison: Comparison) -> Comparison:
    """The page gets passed around, and its tables, legends and messages quote swept settings."""
    if all(_harmless(row.settings) == row.settings for row in comparison.rows):
        return comparison
    shown = deepcopy(comparison)
    names = hide_settings(shown, _harmless)
    longest_first = sorted(filter(None, names), key=len, reverse=True)
    hidden = re.compile("|".join(rf"(?<!\w){re.escape(x)}(?!\w)" for x in longest_first))
    for result in (run.result for run in shown.runs):
        messages = [result.error or "", *result.warnings]
        error, *result.warnings = (hidden.sub(lambda x: names[x[0]], text) for text in messages)
        result.error = error or None
    shown.picks = [(ranking, advise(ranking, shown.rows)) for ranking, _ in shown.picks]
    return shown


def _harmless(settings: Settings) -> Settings:
    """What a logger may show, and plain words under keys that do not sound like a secret's."""
    words = {key: x for key, x in settings.items() if _PLAIN_WORD.fullmatch(str(x)) or x == ""}
    plain = {key: x for key, x in words.items() if shareable({key: 0}) == {key: 0}}
    return shareable(settings, with_examples=True) | plain


def _thresholds(ranking: Ranking) -> dict[str, Any]:
    cuts, pick = cuts_of(ranking.pick, on_test=bool(ranking.test)), ranking.stored_pick
    error = pick.scores.get(CALIBRATION) if pick else None
    return {"cuts": choices(cuts), "missed": missed_aims(cuts), "error": error}


def _title(comparison: Comparison) -> str:
    shared = _shared_config(comparison)
    model, data = (Path(show(shared.get(key))).name for key in ("model.name", "data.path"))
    if any(run.result.rivals for run in comparison.runs):  # model.name plays no part in those
        model = "a task model" if len(comparison.runs) == 1 else ""
    what = "Run" if len(comparison.runs) == 1 else f"{len(comparison.runs)} runs"
    return what + f" of {model}" * bool(model) + f" on {data}" * bool(data)


def _facts(comparison: Comparison) -> list[str]:
    runs = comparison.runs
    trainings = {run.model: run.result.train for run in runs if run.result.train}
    files = sum(row.kind == FILE for row in comparison.rows)
    facts = []
    if len(trainings) == 1:
        [train] = trainings.values()
        facts += [f"{train.parameters:,} parameters"] if train.parameters else []
        facts.append(f"{counted(train.steps, 'step')} in {train.seconds:,.0f} s")
    elif trainings:
        facts.append(counted(len(trainings), "training"))
    facts.append(f"{counted(files, 'file')} scored")
    for status in ("failed", "unfinished"):
        if count := sum(run.result.status == status for run in runs):
            facts.append(f"{counted(count, 'job')} {status}")
    return facts


def _shared_config(comparison: Comparison) -> dict[str, Any]:
    configs = [shareable(run.config, True) for run in comparison.runs if run.config] or [{}]
    return {
        key: value
        for key, value in configs[0].items()
        if value is not None and not key.startswith("logger.")
        if all(config.get(key) == value for config in configs)
    }


def _gap(ranking: Ranking, row: Row) -> tuple[str, str] | None:
    if row.gap is None or row.gap_interval is None:
        return None
    scale, digits = (100, 1) if ranking.metric.is_share else (1, 3)
    gap, low, high = (f"{scale * value:.{digits}f}" for value in (row.gap, *row.gap_interval))
    return gap, f"{low}–{high}"


def _forgotten(comparison: Comparison) -> list[tuple[Row, list[tuple[str, str, str, str]]]]:
    """For each pick: a figure on gguf_eval.general, before training, after it, and the change."""
    files = (ranking.pick or ranking.best for ranking, _ in comparison.picks)
    return [
        (file, changes)
        for file in files
        if file
        and (changes := general_changes(file.start.scores if file.start else None, file.scores))
    ]


def _tone(row: Row) -> str:
    if row.verdict in (PICK, SAFEST):
        return "picked"
    return "bad" if row.kind == "failed" else "good" if row.verdict == WITHIN else "plain"
