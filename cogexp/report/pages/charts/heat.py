"""The heat map: a row for each training, and a column for each level."""

from collections.abc import Sequence
from typing import Any

from cogexp.report.pages.charts.figure import ACCENT, FAINT, INK, Chart
from cogexp.report.pages.charts.names import file_name, file_names, fit, training_name
from cogexp.report.pages.columns import write_spread
from cogexp.report.ranking.rows import Row
from cogexp.report.ranking.seeds import SeedGroup, over_seeds
from cogexp.report.ranking.verdicts import Ranking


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
