"""The charts that a dashboard draws itself, from points. A new one is an entry of `PLOTS`."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

from cogexp.core.loggers.logger import Plot
from cogexp.core.metrics import Metric
from cogexp.core.results import UNTRAINED
from cogexp.report.confidence import cuts_of
from cogexp.select.rows import Row, label, of_training

_MOST_POINTS = 100  # of each curve

T = TypeVar("T")


@dataclass(frozen=True)
class Standing:
    """Files that were scored on the same rows, and the pick among them."""

    files: Sequence[Row]
    metric: Metric
    pick: Row | None
    on_test: bool = False  # the pick's figures are those of the test rows

    @property
    def points(self) -> list[tuple[float, float, Row]]:
        """Size in MB and quality, from the smallest file up."""
        scored = [(row.scores.bytes / 1e6, self.metric.of(row.scores), row) for row in self.files]
        known = [x for x in scored if x[1] is not None and math.isfinite(x[1])]
        return sorted(known, key=lambda point: point[0])

    @property
    def columns(self) -> tuple[str, str, str]:
        # A chart would read a dot or a bracket in a column's name as a path.
        return "size_mb", re.sub(r"\W", "_", self.metric.key), "file"


def quality_and_size(standing: Standing) -> Plot | None:
    """wandb's scatter plot has no colours to give, so the pick is an upright line on a curve."""
    if not standing.points:
        return None
    sizes, values, _ = zip(*standing.points, strict=True)
    best = list(accumulate(values, max if standing.metric.higher_is_better else min))
    points = [(sizes[0], best[0], "best up to this size")]
    for size, before, value in zip(sizes[1:], best, best[1:], strict=False):
        points += [(size, height, points[0][2]) for height in dict.fromkeys([before, value])]
    if pick := standing.pick:
        size = pick.scores.bytes / 1e6
        points += [(size, height, f"pick: {pick.name}") for height in (min(0, *best), max(best))]
    title = f"Quality against size: {standing.metric.title} on the validation rows"
    return Plot("quality_and_size", title, standing.columns, points)


def every_file(standing: Standing) -> Plot | None:
    points = [
        (size, value, f"pick: {row.name}" if row is standing.pick else row.name)
        for size, value, row in standing.points
    ]
    title = f"Every file: {standing.metric.title} on the validation rows"
    return Plot("every_file", title, standing.columns, points, joined=False) if points else None


def accuracy_and_answered(standing: Standing) -> Plot | None:
    cuts = cuts_of(standing.pick, standing.on_test)
    if not (standing.pick and cuts):
        return None
    points = [(cut.answered, cut.right, f"pick: {standing.pick.name}") for cut in _thinned(cuts)]
    rows = "test" if standing.on_test else "validation"
    title = f"Accuracy against the share answered, on the {rows} rows"
    return Plot("accuracy_and_answered", title, ("answered", "answered_accuracy", "file"), points)


def _thinned(curve: Sequence[T]) -> Sequence[T]:
    """With its last point."""
    return curve[:: -max(1, len(curve) // _MOST_POINTS)][::-1]


# Each is logged, and gets a panel in the saved view. It gives None where it has nothing to show.
PLOTS: list[Callable[[Standing], Plot | None]] = [
    quality_and_size,
    every_file,
    accuracy_and_answered,
]


def loss_curves(rows: Sequence[Row]) -> Plot | None:
    """A sweep's trainings together, for the project that has no saved view."""
    points = []
    trained = [row for row in rows if row.kind != UNTRAINED and row.run.metrics]
    curves = {label(of_training(row.settings)): row.run.curve("train/loss") for row in trained}
    for name, curve in curves.items():
        kept = _thinned(sorted(curve.items()))
        points += [(step, loss, name or "training") for step, loss in kept]
    columns = "step", "loss", "settings"
    return Plot("loss_curves", "Training loss", columns, points) if points else None
