"""A chart, and the look that all charts share. matplotlib loads only when one is drawn."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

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
