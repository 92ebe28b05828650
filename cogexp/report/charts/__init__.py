"""The report's charts. Each function gives None where it would have nothing to show."""

from cogexp.report.charts.answering import accuracy_and_answered
from cogexp.report.charts.figure import Chart, colours_of
from cogexp.report.charts.pareto import quality_and_size, quality_and_speed
from cogexp.report.charts.sweep import heat_map, loss_curves
from cogexp.report.comparison import Comparison


def all_charts(comparison: Comparison) -> list[tuple[str | None, Chart]]:
    """Each with the letter of its held-out data, where there are several."""
    rows = comparison.rows
    colours = colours_of(comparison)
    found = [
        (ranking.data, chart)
        for ranking, _ in comparison.picks
        for chart in (
            heat_map(ranking, rows),
            quality_and_size(ranking, colours),
            quality_and_speed(ranking, colours),
            accuracy_and_answered(ranking),
        )
    ]
    found.append((None, loss_curves(rows, colours)))
    return [(data, chart) for data, chart in found if chart is not None]
