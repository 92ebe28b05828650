"""Accuracy against the share answered."""

from typing import Any

from cogexp.report.charts.figure import ACCENT, INK, Chart
from cogexp.report.confidence import choices, cuts_of
from cogexp.select.verdicts import Ranking

_ROOM_FOR_A_LABEL = 0.04  # of the horizontal axis


def accuracy_and_answered(ranking: Ranking) -> Chart | None:
    cuts, pick = cuts_of(ranking.pick, on_test=bool(ranking.test)), ranking.stored_pick
    if pick is None or not cuts:
        return None

    def paint(figure: Any) -> None:
        from matplotlib.ticker import PercentFormatter

        axes = figure.subplots()
        axes.plot([x.answered for x in cuts], [x.right for x in cuts], color=INK, lw=1.5)
        labelled = 2.0
        for cut in choices(cuts):
            axes.scatter(cut.answered, cut.right, color=ACCENT, s=30, zorder=3, clip_on=False)
            if labelled - cut.answered > _ROOM_FOR_A_LABEL:
                labelled, place = cut.answered, {"xytext": (4, 6), "textcoords": "offset points"}
                axes.annotate(f"{cut.threshold:g}", (labelled, cut.right), color=ACCENT, **place)
        # One early slip among a handful of replies would flatten the rest.
        lowest = min(x.right for x in cuts[len(cuts) // 10 :])
        margin = 0.12 * (1 - lowest) or 0.01
        axes.set(xlabel="share of rows answered", ylabel="right among those", xlim=(0, 1.03))
        axes.set_ylim(max(lowest - margin, 0), 1 + margin)
        axes.set_yticks([x for x in axes.get_yticks() if axes.get_ylim()[0] <= x <= 1 + 1e-9])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid()

    caption = (
        f"The pick {pick.rows}, if only replies of some confidence or more are used. "
        "Each dot is a threshold from the table."
    )
    return Chart("accuracy_and_answered", "Accuracy against the share answered", caption, 3, paint)
