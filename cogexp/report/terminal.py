"""Tables and picks as plain text."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from cogexp import console
from cogexp.report.advice import Advice, near
from cogexp.report.columns import causes, fallback_note, measured, seed_table, with_untrained
from cogexp.report.comparison import Comparison
from cogexp.report.ranking import Ranking
from cogexp.report.rows import TRAINED, Row, level_name
from cogexp.report.settings import short_names, show
from cogexp.results import QuantResult, RunResult

_WIDTH = 100
_LONGEST_REASON = 300
_ONLY_ON_THE_PAGE = (
    "perplexity",
    "top1_agreement",
    "valid_json",
    "tool_accuracy_lenient",
    "tool_accuracy_grammar",
    "text.kld",
)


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
    columns = measured(scores)
    rows = [[level_name(quant), *(column.cell(quant) for column in columns)] for quant in scores]
    table = console.table(["level", *(column.title for column in columns)], rows)
    notes = [_sample_note(result), fallback_note(result.quants), *_tuning_notes(result.quants)]
    notes += [line for quant in result.quants for line in _findings(level_name(quant), quant)]
    return _text([table, *(_wrap(note) for note in notes if note)])


def _sample_note(result: RunResult) -> str | None:
    reference = result.quants[0]
    if reference.examples is None:
        return None
    note = f"Scored in llama.cpp on {reference.examples:,} held-out examples."
    if any(quant.kld is not None for quant in result.quants[1:]):
        note += f" KL and same top are against {reference.level}."
    if interval := reference.tool_accuracy_interval:
        note += (
            f" {reference.level}'s tool accuracy has a 95% interval of "
            f"{interval[0]:.1%} to {interval[1]:.1%}."
        )
    return note


def _tuning_notes(quants: Sequence[QuantResult]) -> Iterator[str]:
    for quant in quants:
        if quant.kld is None or not quant.imatrix_kld:
            continue
        figures = f"{quant.kld / quant.imatrix_kld:.2f}× the KL divergence of its imatrix file"
        if quant.lost_to_imatrix:
            yield f"Tuned {quant.level} is worse: it has {figures}. Use gguf_eval.method=imatrix."
        else:
            yield f"Tuned {quant.level} has {figures}."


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
    rows, several = comparison.rows, len(comparison.picks) > 1
    columns = measured([row.scores for row in rows], without=_ONLY_ON_THE_PAGE)
    words = [*["data"] * several, *short_names(comparison.keys).values(), "level"]
    cells = [
        [
            *[row.data or ""] * several,
            *(show(value) for value in row.settings.values()),
            row.level,
            *(column.cell(row.scores) for column in columns),
        ]
        for row in rows
    ]
    table = console.table([*words, *(column.title for column in columns)], cells, len(words))
    lines = table.split("\n")
    width = max(map(len, lines))
    marks = ["verdict", *map(verdict, rows)]
    lines = [f"{line:{width}}  {mark}".rstrip() for line, mark in zip(lines, marks, strict=True)]
    return "\n".join([*lines, *map(_wrap, _table_notes(comparison))])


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
    lines = [advice.headline, *(_wrap(line, "  ") for line in [advice.reason, *advice.notes])]
    if ranking.pick is not None and ranking.pick.path is not None:
        lines.append(f"File to ship: {near(ranking.pick.path)}")
    return _text(lines)


def _wrap(text: str, indent: str = "") -> str:
    # Paths and keys stay whole, so that they can be copied.
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent or "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _text(lines: Sequence[str]) -> str:
    return console.printable("\n".join(lines))
