"""What the charts share: the figure, its colours, and names for its series."""

import io
import logging
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cogexp.core import console
from cogexp.core.results import UNTRAINED
from cogexp.report.comparison import Comparison
from cogexp.select.rows import FILE, SEED, Row, label, of_training

INK, FAINT, ACCENT = "#1c2430", "#687385", "#c2410c"
_WIDTH = 10.4  # inches
_STYLE = {
    "font.family": "sans-serif",
    "font.size": 10,
    "text.parse_math": False,  # a $ in a user's setting is a $
    "text.color": INK,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c5ccd6",
    "axes.labelcolor": FAINT,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eaedf2",
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "figure.constrained_layout.use": True,
}

Painter = Callable[[Any], None]

# Mostly Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#d55e00", "#7f6ab8", "#8a7d2b"]
GREY = "#b6bdc8"

Colours = dict[str, str]  # by training_name


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    height: float  # inches
    paint: Painter  # draws on a matplotlib figure

    def svg(self) -> str:
        text = self._render("svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
        return text[text.index(b"<svg") :].decode()

    def png(self) -> bytes:
        return self._render("png", dpi=120)

    def _render(self, kind: str, **options: Any) -> bytes:
        with _new_figure(self.height) as figure:
            self.paint(figure)
            figure.savefig(buffer := io.BytesIO(), format=kind, **options)
        return buffer.getvalue()


@contextmanager
def _new_figure(height: float) -> Iterator[Any]:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    import matplotlib.style
    from matplotlib.figure import Figure  # not pyplot, which needs a display and keeps state

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts have it
        yield Figure(figsize=(_WIDTH, height))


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
