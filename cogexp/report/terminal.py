"""Tables and picks as plain text."""

import os
import shutil
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from cogexp.core import console
from cogexp.core.metrics import measured
from cogexp.core.results import UNTRAINED, QuantResult, RunResult
from cogexp.core.runs import Run
from cogexp.report.advice import Advice, near
from cogexp.report.columns import (
    causes,
    failures,
    fallback_note,
    general_changes,
    seed_table,
    with_untrained,
)
from cogexp.report.comparison import Comparison
from cogexp.select.rows import FOLDER, TRAINED, Row, label, level_name, short_names, show
from cogexp.select.verdicts import Ranking

_WIDTH = 100
_LONGEST_REASON = 300
_LONGEST_SETTING = 24


def training_text(result: RunResult, model: Path) -> str:
    """For a run that makes no GGUF file."""
    train, lines = result.train, [f"Model: {near(model)}"]
    if train and train.eval_loss is not None and train.eval_loss_before is not None:
        losses = f"{train.eval_loss_before:.3f} before training, {train.eval_loss:.3f} after"
        lines.insert(0, f"Held-out loss: {losses}.")
    return _text(lines)


def levels_table(result: RunResult) -> str:
    """One run's files beside the untrained model. Empty where no file was scored."""
    if not result.quants:
        return ""
    scores = with_untrained(result)
    tables = (_table({"level": list(map(level_name, scores))}, scores, x) for x in (2, 1, 0))
    table = _first_that_fits(tables)
    notes = [_sample_note(result), fallback_note(result.quants), *_tuning_notes(result.quants)]
    notes += [f"{level_name(quant)}: {failures(quant)}." for quant in scores if quant.failures]
    notes += [
        f"On gguf_eval.general, training moved the {title} from {old} to {new} ({change})."
        for title, old, new, change in general_changes(result.untrained, result.quants[0])
    ]
    notes += [line for quant in result.quants for line in _findings(level_name(quant), quant)]
    return _text([table, *(_wrap(note) for note in notes if note)])


def _sample_note(result: RunResult) -> str | None:
    reference = result.quants[0]
    if not reference.rows:
        return None
    note = f"Scored in llama.cpp on {reference.rows:,} held-out examples."
    if any(quant.kld is not None for quant in result.quants[1:]):
        note += f" KL is against {reference.level}."
    return note


def _tuning_notes(quants: Sequence[QuantResult]) -> Iterator[str]:
    for quant in quants:
        if quant.kld is None or not quant.imatrix_kld:
            continue
        ratio = quant.kld / quant.imatrix_kld
        times = f"{ratio:.2f}" if ratio >= 0.01 else "under 0.01"
        figures = f"{times}× the KL divergence of its imatrix file"
        name = f"{'Trained' if quant.method == 'trained' else 'Tuned'} {quant.level}"
        if quant.lost_to_imatrix:
            yield f"{name} is worse: it has {figures}. Use gguf_eval.method=imatrix."
        else:
            yield f"{name} has {figures}."


def _findings(name: str, scores: QuantResult) -> Iterator[str]:
    for finding in scores.findings:
        details = " ".join(str(finding[key]) for key in ("evidence", "remedy") if finding.get(key))
        yield f"Doctor on {name}: {finding.get('cause')}. {details}"


def comparison_text(comparison: Comparison) -> str:
    parts = [_rows_table(comparison)]
    if comparison.seeds:
        header, rows, words = seed_table(comparison.seeds)
        title = "Mean ± standard deviation over seeds:"
        parts.append(f"{title}\n{console.table(header, rows, left=words)}")
    parts += [pick_text(ranking, advice) for ranking, advice in comparison.picks]
    if not comparison.picks:
        parts.append("No pick: no GGUF file has been scored.")
    return console.printable("\n\n".join(parts))


def _rows_table(comparison: Comparison) -> str:
    rows, names = comparison.rows, short_names(comparison.keys)
    runs = _run_names(comparison.runs)
    data = {"data": [row.data or "" for row in rows]} if len(comparison.picks) > 1 else {}
    which = {"run": [_shorten(runs[row.run]) for row in rows]} if len(runs) > 1 else {}
    settings = {
        name: [_shorten(show(row.settings[key])) for row in rows]
        for key, name in names.items()
        if key != FOLDER
    }
    level, scores = {"level": [row.level for row in rows]}, [row.scores for row in rows]
    marks, notes = ["verdict", *map(verdict, rows)], list(_table_notes(comparison))
    keep = {ranking.metric.key for ranking, _ in comparison.picks}

    def table(words: dict[str, list[str]], detail: int) -> str:
        lines = _table(data | which | words | level, scores, detail, keep).split("\n")
        width = max(map(len, lines))
        return "\n".join(
            f"{x:{width}}  {mark}".rstrip() for x, mark in zip(lines, marks, strict=True)
        )

    text = _first_that_fits(table(settings, detail) for detail in (1, 0))
    if not _fits(text) and which and settings:  # the settings then go below the table
        text = _first_that_fits(table({}, detail) for detail in (1, 0))
        legend = {
            runs[row.run]: label(row.settings, [FOLDER]) for row in rows if row.kind != UNTRAINED
        }
        notes = [f"{name}: {values}" for name, values in legend.items()] + notes
    return "\n".join([text, *map(_wrap, notes)])


def _table(
    words: dict[str, list[str]],
    scores: Sequence[QuantResult],
    detail: int,
    keep: Collection[str] = (),
) -> str:
    columns = [x for x in measured(scores, 3) if x.detail <= detail or x.key in keep]
    cells = [*words.values(), *([column.cell(quant) for quant in scores] for column in columns)]
    header = [*words, *(column.column for column in columns)]
    return console.table(header, list(zip(*cells, strict=True)), len(words))


def _first_that_fits(tables: Iterable[str]) -> str:
    for table in tables:
        if _fits(table):
            break
    return table


def _fits(table: str) -> bool:
    return max(map(len, table.split("\n"))) <= _width()


def _width() -> int:
    return shutil.get_terminal_size((_WIDTH, 0)).columns


def _run_names(runs: Sequence[Run]) -> dict[Run, str]:
    root = os.path.commonpath([run.folder.parent for run in runs])
    return {run: os.path.relpath(run.folder, root) for run in runs}


def _shorten(text: str) -> str:
    """The end of a path or a name is what tells it from the others."""
    return text if len(text) <= _LONGEST_SETTING else "…" + text[1 - _LONGEST_SETTING :]


def _table_notes(comparison: Comparison) -> Iterator[str]:
    if len(comparison.picks) > 1:
        yield "Letters mark different held-out data or tokenizers. Each is ranked by itself."
    reasons: dict[str, list[Row]] = {}
    for row in comparison.rows:
        if row.kind == "failed":
            reasons.setdefault(" ".join((row.run.result.error or "").split()), []).append(row)
    for reason, rows in reasons.items():
        more = f" and {len(rows) - 1} more" if rows[1:] else ""
        cut = reason[:_LONGEST_REASON] + "…" * (len(reason) > _LONGEST_REASON)
        yield f"Failed: {rows[0].name or near(rows[0].run.folder)}{more}: {cut}"


def verdict(row: Row) -> str:
    """What the last column of a table says about a row."""
    if row.kind == TRAINED:
        return "trained, not exported"
    if row.is_trouble:
        return row.kind
    lost = "worse than imatrix" if row.scores.lost_to_imatrix else None
    return "; ".join(filter(None, [row.verdict, causes(row.scores), lost]))


def pick_text(ranking: Ranking, advice: Advice) -> str:
    lines = [
        _wrap(advice.headline),
        *(_wrap(line, "  ") for line in [advice.reason, *advice.notes]),
    ]
    if ranking.pick is not None and ranking.pick.path is not None:
        lines.append(f"File to ship: {near(ranking.pick.path)}")
    return _text(lines)


def _wrap(text: str, indent: str = "") -> str:
    # Paths and keys stay whole, so that they can be copied.
    return textwrap.fill(
        text,
        min(_WIDTH, _width()),
        initial_indent=indent,
        subsequent_indent=indent or "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _text(lines: Sequence[str]) -> str:
    return console.printable("\n".join(lines))
