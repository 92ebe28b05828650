"""Quality against size, with the Pareto front."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from cogexp.report.charts.figure import (
    ACCENT,
    FAINT,
    GREY,
    INK,
    Chart,
    Colours,
    file_name,
    file_names,
    fit,
    legend_entries,
    legend_height,
    training_name,
)
from cogexp.select.rows import Row
from cogexp.select.verdicts import Ranking

_MARKERS = "os^DvPXph*"
_MOST_NAMED = 4


def quality_and_size(ranking: Ranking, colours: Colours) -> Chart | None:
    if len(ranking.scored) < 2:
        return None
    shown = _in_view(ranking)
    markers = dict(zip(file_names(shown), cycle(_MARKERS), strict=False))
    trainings = legend_entries(shown, colours)

    def paint(figure: Any) -> None:
        axes = figure.subplots()
        for row in shown:
            colour, marker = colours.get(training_name(row), GREY), markers[file_name(row)]
            style = {"s": 70, "zorder": 3, "edgecolors": "white", "linewidths": 0.6}
            axes.scatter(*_point(ranking, row), color=colour, marker=marker, **style)
        for name, colour in trainings:
            axes.plot([], [], color=colour, linewidth=5, label=name)
        for name, marker in markers.items():
            axes.scatter(
                [], [], color=FAINT if trainings else colour, marker=marker, label=fit(name)
            )
        _paint_front(axes, ranking, shown)
        sizes, budget = [row.scores.bytes / 1e6 for row in shown], ranking.cfg.max_mb
        _paint_frame(axes, ranking, shown, "file size (MB)", sizes)
        if budget and budget < max(sizes):
            axes.axvline(budget, color=FAINT, linestyle=":", label="budget")
        figure.legend(loc="outside right upper")

    labels = [
        *(name for name, _ in trainings),
        *map(fit, markers),
        "front",
        "pick",
        "band",
        "budget",
    ]
    height = max(3.4, legend_height(labels))
    return Chart(
        "quality_and_size", "Quality against size", _caption(ranking, shown), height, paint
    )


def quality_and_speed(ranking: Ranking, colours: Colours) -> Chart | None:
    speeds = {row: speed for row in ranking.scored if (speed := row.scores.replies_per_s)}
    if len(speeds) < 2:
        return None

    def paint(figure: Any) -> None:
        axes = figure.subplots()
        for name, marker in zip(file_names(speeds), cycle(_MARKERS), strict=False):
            rows = [row for row in speeds if file_name(row) == name]
            points = [speeds[row] for row in rows], list(map(ranking.value, rows))
            tints = [colours.get(training_name(row), GREY) for row in rows]
            axes.scatter(*points, s=70, color=tints, marker=marker, zorder=3, label=fit(name))
        if ranking.pick in speeds:
            _ring(axes, speeds[ranking.pick], ranking.value(ranking.pick))
        _paint_frame(axes, ranking, list(speeds), "replies a second", list(speeds.values()))
        figure.legend(loc="outside right upper")

    height = max(3.4, legend_height([*map(fit, file_names(speeds)), "pick", "band"]))
    caption = "Each file was asked one row at a time, in llama.cpp."
    return Chart("quality_and_speed", "Quality against speed", caption, height, paint)


def pareto_front(ranking: Ranking) -> list[Row]:
    """From the smallest file up, each that scores better than all before it."""
    front: list[Row] = []
    for row in sorted(ranking.scored, key=lambda row: (row.scores.bytes, ranking.merit(row))):
        if not front or ranking.metric.beats(ranking.value(row), ranking.value(front[-1])):
            front.append(row)
    return front


def _point(ranking: Ranking, row: Row) -> tuple[float, float]:
    return row.scores.bytes / 1e6, ranking.value(row)


def _in_view(ranking: Ranking) -> list[Row]:
    """A collapsed file's loss would flatten all the others into one line."""
    best = ranking.value(min(ranking.scored, key=ranking.merit))
    reach = max(1.0, 5 * ranking.tolerance) if ranking.metric.in_nats else math.inf
    near = [row for row in ranking.scored if abs(ranking.value(row) - best) <= reach]
    return list(dict.fromkeys([*near, *filter(None, [ranking.pick])]))


def _paint_front(axes: Any, ranking: Ranking, shown: Sequence[Row]) -> None:
    steps = [_point(ranking, row) for row in pareto_front(ranking)]
    steps.append((max(row.scores.bytes for row in shown) / 1e6, steps[-1][1]))
    axes.step(*zip(*steps, strict=True), where="post", color=INK, lw=1, label="Pareto front")
    if ranking.pick is not None:
        _ring(axes, *_point(ranking, ranking.pick))


def _ring(axes: Any, *point: float) -> None:
    ring = {"facecolors": "none", "edgecolors": ACCENT, "linewidths": 2, "zorder": 4}
    axes.scatter(*point, s=280, **ring)
    axes.scatter([], [], s=80, label="pick", **ring)


def _paint_frame(
    axes: Any, ranking: Ranking, shown: Sequence[Row], title: str, places: Sequence[float]
) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    metric = ranking.metric
    if max(places) > 10 * min(places):
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:g}")
    values = [ranking.value(row) for row in shown]
    if ranking.best is not None:
        best = ranking.value(ranking.best)
        limit = best + metric.sign * ranking.tolerance
        limit = max(0.0, limit) if metric.is_share else limit
        axes.axhspan(best, limit, color="#009e73", alpha=0.08, linewidth=0, label="tolerance")
        values += [best, limit]
    margin = 0.08 * (max(values) - min(values)) or 0.01
    axes.set(xlabel=title, ylabel=metric.title)
    axes.set_ylim(min(values) - margin, max(values) + margin)
    if metric.is_share:
        axes.set_yticks([tick for tick in axes.get_yticks() if _within(tick, axes.get_ylim())])
        axes.yaxis.set_major_formatter(
            FuncFormatter(lambda share, _: f"{round(100 * share, 2):g}%")
        )
    axes.grid()


def _within(share: float, limits: tuple[float, float]) -> bool:
    return max(limits[0], -1e-9) <= share <= min(limits[1], 1 + 1e-9)


def _caption(ranking: Ranking, shown: Sequence[Row]) -> str:
    corner = "upper" if ranking.metric.sign < 0 else "lower"
    caption = f"The {corner} left is best. No file on the front has a smaller, better rival."
    hidden = [
        f"{row.name} at {ranking.metric.show(ranking.value(row))}"
        for row in ranking.scored
        if row not in shown
    ]
    if len(hidden) > _MOST_NAMED:
        hidden[_MOST_NAMED:] = [f"and {len(hidden) - _MOST_NAMED} more"]
    return f"{caption} Off the scale: {'; '.join(hidden)}." if hidden else caption
