"""How the charts name and colour trainings and levels."""

import math
import textwrap
from collections.abc import Iterable

from cogexp import console
from cogexp.report.ranking.comparison import Comparison
from cogexp.report.ranking.rows import FILE, Row
from cogexp.report.ranking.settings import SEED, label, of_training
from cogexp.results import UNTRAINED

# Mostly Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#d55e00", "#7f6ab8", "#8a7d2b"]
GREY = "#b6bdc8"

Colours = dict[str, str]  # by training_name


def training_name(row: Row) -> str:
    """The same for all seeds."""
    return label(of_training(row.settings), without=[SEED])


def file_name(row: Row, level: str | None = None) -> str:
    """The same for all trainings: the level, and any swept keys of the quantizer."""
    made_with = label(row.settings, without=list(of_training(row.settings)))
    return ", ".join(filter(None, [level or row.level, made_with]))


def file_names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(map(file_name, sorted(rows, key=lambda row: -row.scores.bytes))))


def colours_of(comparison: Comparison) -> Colours:
    """Where there are more trainings than colours, the best ones get them."""
    drawn = [row for row in comparison.rows if row.kind == FILE or row.run.curve("train/loss")]
    drawn = [row for row in drawn if row.kind != UNTRAINED]
    ranked = sorted(
        drawn, key=lambda row: (row.gap or 0 if row.kind == FILE else math.inf, _loss(row))
    )
    best = list(dict.fromkeys(map(training_name, ranked)))[: len(_COLOURS)]
    names = [name for name in dict.fromkeys(map(training_name, drawn)) if name in best]
    return dict(zip(names, _COLOURS, strict=False))


def _loss(row: Row) -> float:
    return math.inf if row.scores.eval_loss is None else row.scores.eval_loss


def legend_entries(rows: Iterable[Row], colours: Colours) -> list[tuple[str, str]]:
    """Labels and colours of the trainings among `rows`. One alone needs no entry."""
    names = set(map(training_name, rows))
    entries = [(fit(name), colour) for name, colour in colours.items() if name in names]
    return [] if len(names) < 2 else entries + [("others", GREY)] * (len(names) > len(entries))


def legend_height(labels: Iterable[str]) -> float:
    return 0.4 + sum(0.07 + 0.15 * len(text.split("\n")) for text in labels)


def fit(text: str, width: int = 36) -> str:
    """A label of three short lines at most. A long word loses its middle."""
    head = width // 2 - 1
    words = console.printable(text).split()
    words = [word if len(word) <= width else f"{word[:head]}…{word[-head:]}" for word in words]
    return textwrap.fill(
        " ".join(words), width, max_lines=3, placeholder="…", break_on_hyphens=False
    )
