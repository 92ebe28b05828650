"""How scores are written in a table for people, in the terminal or on a page."""

from collections.abc import Callable, Sequence

from cogexp.core.metrics import measured
from cogexp.core.results import Quality, QuantResult, RunResult
from cogexp.select.rows import SeedGroup, Spread, short_names, show, untrained_scores

_UNASKED = {
    "too_long": "the context is too short for",
    "template_refusal": "the chat template refuses",
    "unreadable_calls": "the template's form of call cannot be read for",
}


def with_untrained(result: RunResult) -> list[QuantResult]:
    """A run's files, after the untrained model or their rivals, where those were scored."""
    return [*filter(None, [untrained_scores(result)]), *result.rivals, *result.quants]


def seed_table(groups: Sequence[SeedGroup]) -> tuple[list[str], list[list[str]], int]:
    """The header, the rows, and how many columns hold words, not figures."""
    keys = list(groups[0].settings)
    scores = [row.scores for group in groups for row in group.rows]
    columns = [column for column in measured(scores, detail=0) if column.key != "bytes"]
    header = [*short_names(keys).values(), "level", "seeds", *(c.column for c in columns)]
    rows = [
        [
            *(show(value) for value in group.settings.values()),
            group.level,
            str(len(group.rows)),
            *(write_spread(group.spread(column.key), column.write) for column in columns),
        ]
        for group in groups
    ]
    return header, rows, len(keys) + 1


def write_spread(spread: Spread | None, write: Callable[[float], str]) -> str:
    if spread is None:
        return ""
    return write(spread.mean) + ("" if spread.stdev is None else f" ± {write(spread.stdev)}")


def causes(scores: QuantResult) -> str:
    return ", ".join(str(finding.get("cause")) for finding in scores.findings)


def failures(scores: Quality) -> str:
    return "; ".join(
        f"{_UNASKED.get(cause, f'{cause} failed on')} {count:,} rows, which count as wrong"
        for cause, count in scores.failures.items()
    )


def fallback_note(quants: Sequence[QuantResult]) -> str | None:
    counts = {quant.level: quant.fallback_tensors for quant in quants if quant.fallback_tensors}
    if not counts:
        return None
    listed = ", ".join(f"{count} in {level}" for level, count in counts.items())
    return (
        f"Tensors fell back to other types ({listed}), as their rows do not divide into the "
        "level's blocks. The bits column gives the true size."
    )


def general_changes(before: Quality | None, after: Quality) -> list[tuple[str, str, str, str]]:
    """What was forgotten: each figure's title, its two values, and the change."""
    if not (before and before.general and after.general):
        return []
    changes = []
    for metric in measured([before.general, after.general], detail=1):
        old, new = metric.of(before.general), metric.of(after.general)
        if old is not None and new is not None:
            change = f"{100 * (new - old):+.1f} points" if metric.is_share else f"{new - old:+.3f}"
            changes.append((metric.title, metric.write(old), metric.write(new), change))
    return changes
