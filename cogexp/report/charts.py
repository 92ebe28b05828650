"""The report's charts, drawn with matplotlib. Each is None where it would have nothing to show."""

import io
import logging
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cogexp import console
from cogexp.report.ranking import Ranking
from cogexp.report.rows import FILE, Row
from cogexp.report.seeds import SeedGroup, over_seeds
from cogexp.report.settings import FILE_KEYS, SEED, label

INK, FAINT, ACCENT = "#1c2430", "#687385", "#c2410c"
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#d55e00", "#7f6ab8", "#8a7d2b"]
_MARKERS = "os^DvPXph*"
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


def heat_map(ranking: Ranking, rows: Sequence[Row]) -> Chart | None:
    """`rows` supplies the jobs that failed."""
    cells = {
        (_line(group.rows[0]), _column(group.rows[0])): group for group in over_seeds(ranking.files)
    }
    holes = {
        (_line(row), level): row.kind
        for row in rows
        if row.is_trouble and ranking.data is None
        for level in _columns_asked(row)
    }
    names = {line for line, _ in (*cells, *holes)}
    lines = [line for line in dict.fromkeys(map(_line, rows)) if line in names]
    by_size = sorted(ranking.files, key=lambda row: -row.scores.bytes)
    columns = list(dict.fromkeys([*map(_column, by_size), *(column for _, column in holes)]))
    if len(lines) < 2 or not ranking.scored:
        return None

    def paint(figure: Any) -> None:
        axes = figure.subplots()
        shade = _shading(ranking)
        for y, line in enumerate(lines):
            for x, column in enumerate(columns):
                _paint_cell(
                    axes, x, y, ranking, cells.get((line, column)), shade, holes.get((line, column))
                )
        axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(lines) - 0.5, -0.5))
        axes.set_xticks(
            range(len(columns)), [_fit(column, 110 // len(columns)) for column in columns]
        )
        axes.set_yticks(range(len(lines)), [_fit(line) for line in lines])
        axes.xaxis.tick_top()
        axes.tick_params(length=0, labelcolor=INK)
        axes.spines[:].set_visible(False)

    seeds = any(len(group.rows) > 1 for group in cells.values())
    caption = "Darker is better." + " The pick has a frame." * (ranking.pick is not None)
    caption += " Cells give the mean and standard deviation over seeds." * seeds
    title = f"{ranking.metric.title.capitalize()} by setting and level"
    return Chart("heat_map", title, caption, 0.6 + 0.55 * len(lines), paint)


def _shading(ranking: Ranking) -> Callable[[float], float]:
    """1 for the best score. The scale is bounded, so a collapsed file washes out no other."""
    values = [ranking.value(row) for row in sorted(ranking.scored, key=ranking.merit)]
    span = min(max(abs(values[-1] - values[0]), ranking.tolerance), 4 * ranking.tolerance)
    return lambda value: max(0.0, 1 - abs(value - values[0]) / span)


def _paint_cell(
    axes: Any,
    x: int,
    y: int,
    ranking: Ranking,
    group: SeedGroup | None,
    shade: Callable[[float], float],
    trouble: str | None,
) -> None:
    from matplotlib import colormaps
    from matplotlib.patches import Rectangle

    spread = group and group.spread(ranking.metric.key)
    fill, ink, text = "#f3f4f6", FAINT, trouble or ("no score" if group else "")
    if spread:
        depth = shade(spread.mean)
        fill, ink = colormaps["Blues"](0.08 + 0.72 * depth), "white" if depth > 0.7 else INK
        text = ranking.metric.show(spread.mean)
        text += "" if spread.stdev is None else f"\n± {ranking.metric.show(spread.stdev)}"
    picked = group is not None and ranking.pick in group.rows
    frame = {"edgecolor": ACCENT, "linewidth": 3, "zorder": 2, "clip_on": False} if picked else {}
    axes.add_patch(Rectangle((x - 0.485, y - 0.46), 0.97, 0.92, facecolor=fill, **frame))
    axes.text(x, y, text, ha="center", va="center", color=ink, weight="bold" if picked else None)


def quality_and_size(ranking: Ranking) -> Chart | None:
    if len(ranking.scored) < 2:
        return None
    metric, front = ranking.metric, pareto_front(ranking)
    shown, low, high = _in_view(ranking)
    colours = colours_of([_line(row) for row in ranking.files])
    levels = list(
        dict.fromkeys(_column(row) for row in sorted(shown, key=lambda r: -r.scores.bytes))
    )
    markers = {level: _MARKERS[index % len(_MARKERS)] for index, level in enumerate(levels)}

    def paint(figure: Any) -> None:
        from matplotlib.ticker import PercentFormatter

        axes = figure.subplots()
        point = lambda row: (row.scores.bytes / 1e6, ranking.value(row))  # noqa: E731
        for row in shown:
            style = {"color": colours[_line(row)], "marker": markers[_column(row)]}
            axes.scatter(*point(row), s=55, zorder=3, edgecolors="white", linewidths=0.6, **style)
        for name, colour in list(colours.items())[: len(_COLOURS)] if len(colours) > 1 else []:
            axes.plot([], [], color=colour, linewidth=6, label=_fit(name))
        for level, marker in markers.items():
            colour = FAINT if len(colours) > 1 else _COLOURS[0]
            axes.scatter([], [], color=colour, marker=marker, label=_fit(level))
        steps = [
            *map(point, front),
            (max(point(row)[0] for row in shown), ranking.value(front[-1])),
        ]
        axes.step(
            *zip(*steps, strict=True), where="post", color=INK, linewidth=1, label="Pareto front"
        )
        _paint_limits(axes, ranking)
        if ranking.pick in shown:
            ring = {"facecolors": "none", "edgecolors": ACCENT, "linewidths": 2, "zorder": 4}
            axes.scatter(*point(ranking.pick), s=260, **ring)
            axes.scatter([], [], s=90, label="pick", **ring)
        axes.set(xlabel="file size (MB)", ylabel=metric.title, ylim=(low, high))
        if metric.is_accuracy:
            axes.yaxis.set_major_formatter(PercentFormatter(1.0))
        axes.grid()
        figure.legend(loc="outside right upper")

    corner = "upper" if metric.is_accuracy else "lower"
    caption = (
        f"The {corner} left is best. No file on the front has a rival both smaller and better."
    )
    if hidden := [row for row in ranking.scored if row not in shown]:
        listed = "; ".join(f"{row.name} at {metric.show(ranking.value(row))}" for row in hidden[:4])
        caption += f" Off the scale: {listed}{f' and {len(hidden) - 4} more' * (len(hidden) > 4)}."
    entries = min(len(colours), len(_COLOURS)) + len(markers) + 4
    return Chart(
        "quality_and_size", "Quality against size", caption, max(3.6, 0.23 * entries), paint
    )


def pareto_front(ranking: Ranking) -> list[Row]:
    """From the smallest file up, each that scores better than all before it."""
    front: list[Row] = []
    for row in sorted(ranking.scored, key=lambda row: (row.scores.bytes, ranking.merit(row))):
        if not front or ranking.metric.beats(ranking.value(row), ranking.value(front[-1])):
            front.append(row)
    return front


def _in_view(ranking: Ranking) -> tuple[list[Row], float, float]:
    """The files to draw, and the range of the axis. A collapsed file would flatten the others."""
    best = ranking.value(min(ranking.scored, key=ranking.merit))
    reach = math.inf if ranking.metric.is_accuracy else max(1.0, 5 * ranking.tolerance)
    shown = [row for row in ranking.scored if abs(ranking.value(row) - best) <= reach]
    values = [*map(ranking.value, shown), *(_tolerated(ranking) or ())]
    margin = 0.08 * (max(values) - min(values)) or 0.01
    return shown, min(values) - margin, max(values) + margin


def _tolerated(ranking: Ranking) -> tuple[float, float] | None:
    if ranking.best is None:
        return None
    best, sign = ranking.value(ranking.best), -1 if ranking.metric.is_accuracy else 1
    return best, max(0.0, best + sign * ranking.tolerance)


def _paint_limits(axes: Any, ranking: Ranking) -> None:
    if band := _tolerated(ranking):
        axes.axhspan(*band, color="#009e73", alpha=0.08, linewidth=0, label="tolerance")
    budget = ranking.cfg.max_mb
    if budget and budget * 1e6 < max(row.scores.bytes for row in ranking.scored):
        axes.axvline(budget, color=FAINT, linestyle=":", label="budget")


def loss_curves(rows: Sequence[Row]) -> Chart | None:
    trainings: dict[str, Row] = {}
    for row in rows:
        if row.kind != "untrained" and row.run.curve("train/loss"):
            # Jobs that share a failed training have no key in common, only their settings.
            trainings.setdefault(label(_trained_with(row)), row)
    if not trainings:
        return None
    colours = colours_of(
        [_line(row) for row in rows if row.kind == FILE or row in trainings.values()]
    )
    panels = {"train/loss": "training loss", "eval/loss": "held-out loss"}
    panels = {k: v for k, v in panels.items() if any(r.run.curve(k) for r in trainings.values())}

    def paint(figure: Any) -> None:
        from matplotlib.ticker import MaxNLocator

        all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (key, title) in zip(all_axes, panels.items(), strict=True):
            values: list[float] = []
            for row in trainings.values():
                steps, losses = _thinned(row.run.curve(key))
                dots = "o" if len(steps) < 16 else None
                axes.plot(
                    steps, losses, color=colours[_line(row)], linewidth=1.4, marker=dots, ms=4
                )
                values += losses
            _scale(axes, values)
            axes.set(xlabel="step", ylabel=title)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.grid()
        if len(colours) > 1:
            for name, colour in list(colours.items())[: len(_COLOURS)]:
                all_axes[0].plot([], [], color=colour, label=_fit(name))
            figure.legend(loc="outside right upper")

    caption = "Measured during training, before export."
    if any(len(row.run.curve("train/loss")) > _MOST_POINTS for row in trainings.values()):
        caption += " Neighbouring steps are averaged."
    return Chart("loss_curves", "Loss curves", caption, 3.2, paint)


_MOST_POINTS = 300


def _thinned(curve: dict[int, float]) -> tuple[list[int], list[float]]:
    steps = sorted(curve)
    size = max(1, math.ceil(len(steps) / _MOST_POINTS))
    runs = [steps[start : start + size] for start in range(0, len(steps), size)]
    return [run[-1] for run in runs], [sum(curve[step] for step in run) / len(run) for run in runs]


def _scale(axes: Any, values: Sequence[float]) -> None:
    from matplotlib.ticker import FuncFormatter, NullFormatter

    if min(values) > 0 and max(values) / min(values) > 20:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def colours_of(names: Sequence[str]) -> dict[str, str]:
    """Beyond the colours that can be told apart, grey."""
    return {
        name: _COLOURS[index] if index < len(_COLOURS) else "#b6bdc8"
        for index, name in enumerate(dict.fromkeys(names))
    }


def _trained_with(row: Row) -> dict[str, Any]:
    return {key: value for key, value in row.settings.items() if not key.startswith(FILE_KEYS)}


def _line(row: Row) -> str:
    """Names the training, over all its seeds."""
    return label(_trained_with(row), without=[SEED]) or "all seeds" * (SEED in row.settings)


def _column(row: Row, level: str | None = None) -> str:
    made_with = label(row.settings, without=list(_trained_with(row)))
    return ", ".join(filter(None, [level or row.level, made_with]))


def _columns_asked(row: Row) -> list[str]:
    method = row.level.removeprefix(row.scores.level)
    return [_column(row, level + method) for level in row.scores.level.split(",") if level]


def _fit(text: str, width: int = 36) -> str:
    """Long names keep their end, which is where paths differ."""
    words = [word if len(word) <= width else f"…{word[1 - width :]}" for word in text.split()]
    return textwrap.fill(console.printable(" ".join(words)), width, max_lines=3, placeholder="…")
