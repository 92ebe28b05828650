"""Training loss and held-out loss, step by step."""

import math
from collections.abc import Sequence
from typing import Any

from cogexp.report.pages.charts.figure import Chart
from cogexp.report.pages.charts.names import (
    GREY,
    Colours,
    legend_entries,
    legend_height,
    training_name,
)
from cogexp.report.ranking.rows import Row
from cogexp.report.ranking.settings import label, of_training
from cogexp.results import UNTRAINED

_PANELS = {"train/loss": "training loss", "eval/loss": "held-out loss"}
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
    return Chart("loss_curves", "Loss curves", caption, height, paint)


def _paint_panel(axes: Any, key: str, trainings: Sequence[Row], colours: Colours) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

    values: list[float] = []
    diverged = False
    for row in trainings:
        steps, losses = _thinned(row.run.curve(key))
        colour, dots = colours.get(training_name(row), GREY), "o" if len(steps) < 16 else None
        axes.plot(steps, losses, color=colour, linewidth=1.4, marker=dots, markersize=4)
        # A training that diverged leaves the chart, or it would flatten all the others.
        values += [loss for loss in losses if loss <= _MOST_GROWTH * losses[0]] or losses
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
