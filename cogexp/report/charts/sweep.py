"""Charts across a sweep's settings: loss curves, and a heat map of the scores."""

import math
from collections.abc import Sequence
from typing import Any

from cogexp.core.results import UNTRAINED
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
from cogexp.report.columns import write_spread
from cogexp.select.rows import Row, SeedGroup, label, of_training, over_seeds
from cogexp.select.verdicts import Ranking

_LOSSES = {"train/loss": "training loss", "eval/loss": "held-out loss"}
_REWARD = "train/reward"
_PANELS = _LOSSES | {_REWARD: "mean reward"}
_MOST_POINTS = 300
_MOST_GROWTH = 3


def loss_curves(rows: Sequence[Row], colours: Colours) -> Chart | None:
    # By settings, since jobs whose training failed have no model in common.
    by_settings: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: -len(row.run.metrics)):
        if row.kind != UNTRAINED and row.run.curve("train/loss"):
            by_settings.setdefault(label(of_training(row.settings)), row)
    trainings = list(by_settings.values())
    if not trainings:
        return None
    keys = [key for key in _PANELS if any(row.run.curve(key) for row in trainings)]
    # A policy gradient's loss hovers around 0 whatever is learnt.
    if is_rewarded := all(row.run.curve(_REWARD) for row in trainings):
        keys = [_REWARD]
    legend = legend_entries(trainings, colours)

    def paint(figure: Any) -> None:
        for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
            _paint_panel(axes, key, trainings, colours)
        for name, colour in legend:
            axes.plot([], [], color=colour, label=name)
        if legend:
            figure.legend(loc="outside right upper")

    caption = "Measured during training, before export."
    if any(len(row.run.curve("train/loss")) > _MOST_POINTS for row in trainings):
        caption += " Neighbouring steps are averaged."
    height = max(3.0, legend_height(name for name, _ in legend))
    return Chart("loss_curves", "Reward" if is_rewarded else "Loss curves", caption, height, paint)


def _paint_panel(axes: Any, key: str, trainings: Sequence[Row], colours: Colours) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

    values: list[float] = []
    diverged = False
    for row in trainings:
        steps, losses = _thinned(row.run.curve(key))
        colour, dots = colours.get(training_name(row), GREY), "o" if len(steps) < 16 else None
        axes.plot(steps, losses, color=colour, linewidth=1.4, marker=dots, markersize=4)
        # A training that diverged leaves the chart, or it would flatten all the others.
        sane = [x for x in losses if key in _LOSSES and x <= _MOST_GROWTH * losses[0]]
        values += sane or losses
        diverged = diverged or max(losses, default=0) > max(values, default=0)
    if min(values) > 0 and (spread := max(values) / min(values)) > 20:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if spread < 3000 else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    if diverged:
        axes.set_ylim(0.9 * min(values), 1.2 * max(values))
    axes.set(xlabel="step", ylabel=_PANELS[key])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid()


def _thinned(curve: dict[int, float]) -> tuple[list[int], list[float]]:
    steps = sorted(curve)
    size = max(1, math.ceil(len(steps) / _MOST_POINTS))
    runs = [steps[start : start + size] for start in range(0, len(steps), size)]
    return [run[-1] for run in runs], [sum(curve[step] for step in run) / len(run) for run in runs]


def heat_map(ranking: Ranking, rows: Sequence[Row]) -> Chart | None:
    """`rows` supplies the jobs that failed."""
    groups = over_seeds(ranking.files)
    cells = {(training_name(group.rows[0]), file_name(group.rows[0])): group for group in groups}
    # Among several sets of data, nothing tells to which a failed job belongs.
    holes = _holes(rows) if ranking.data is None else {}
    drawn = {line for line, _ in (*cells, *holes)}
    lines = [line for line in dict.fromkeys(map(training_name, rows)) if line in drawn]
    columns = list(dict.fromkeys([*file_names(ranking.files), *(name for _, name in holes)]))
    if len(lines) < 2 or not ranking.scored:
        return None

    def paint(figure: Any) -> None:
        axes = figure.subplots()
        for y, line in enumerate(lines):
            for x, column in enumerate(columns):
                _paint_cell(
                    axes, x, y, ranking, cells.get((line, column)), holes.get((line, column))
                )
        axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(lines) - 0.5, -0.5))
        width = max(8, 90 // len(columns))
        axes.set_xticks(range(len(columns)), [fit(column, width) for column in columns])
        axes.set_yticks(range(len(lines)), [fit(line) for line in lines])
        axes.xaxis.tick_top()
        axes.tick_params(length=0, labelcolor=INK)
        axes.spines[:].set_visible(False)

    caption = "Darker is better."
    if ranking.pick is not None:
        caption += " The pick has a frame."
    if seeds := any(len(group.rows) > 1 for group in groups):
        caption += " Cells give the mean and standard deviation over seeds."
    title = f"{ranking.metric.title[0].upper()}{ranking.metric.title[1:]} by setting and level"
    roomy = seeds or len(lines) <= 8 or any("\n" in fit(line) for line in lines)
    return Chart("heat_map", title, caption, 0.5 + (0.5 if roomy else 0.26) * len(lines), paint)


def _holes(rows: Sequence[Row]) -> dict[tuple[str, str], str]:
    """The cells that a job failed to fill, or has yet to."""
    holes = {}
    for row in rows:
        if row.is_trouble:
            method = row.level.removeprefix(row.scores.level)
            for level in filter(None, row.scores.level.split(",")):
                holes[training_name(row), file_name(row, level + method)] = row.kind
    return holes


def _depth(ranking: Ranking, value: float) -> float:
    """1 for the best score. The scale is bounded, so a collapsed file washes out no other."""
    best, worst = (ranking.value(end(ranking.scored, key=ranking.merit)) for end in (min, max))
    span = min(max(abs(worst - best), ranking.tolerance), 4 * ranking.tolerance)
    return max(0.0, 1 - abs(value - best) / span)


def _paint_cell(
    axes: Any, x: int, y: int, ranking: Ranking, group: SeedGroup | None, trouble: str | None
) -> None:
    from matplotlib import colormaps
    from matplotlib.patches import Rectangle

    fill: Any
    fill, ink, text = "#f5f6f8", FAINT, trouble or ("no score" if group else "")
    if group and (spread := group.spread(ranking.metric.key)):
        depth = _depth(ranking, spread.mean)
        fill, ink = colormaps["Blues"](0.08 + 0.72 * depth), "white" if depth > 0.7 else INK
        text = write_spread(spread, ranking.metric.show).replace(" ±", "\n±")
    picked = group is not None and ranking.pick in group.rows
    cell = axes.add_patch(Rectangle((x - 0.485, y - 0.46), 0.97, 0.92, facecolor=fill))
    if picked:
        cell.set(edgecolor=ACCENT, linewidth=3, zorder=2, clip_on=False)
    axes.text(x, y, text, ha="center", va="center", color=ink, weight="bold" if picked else None)
