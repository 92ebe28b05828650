"""The pick among any runs: one run's own files, a sweep's, or those of `cogexp compare`."""

from collections.abc import Sequence

from cogexp.core.config.shipping import PickConfig
from cogexp.core.runs import Run
from cogexp.report.advice import advise
from cogexp.report.comparison import Comparison
from cogexp.select.rows import build_rows, over_seeds
from cogexp.select.verdicts import rank


def compare(runs: Sequence[Run], cfg: PickConfig) -> Comparison:
    rows = build_rows(runs)
    picks = [(ranking, advise(ranking, rows)) for ranking in rank(rows, cfg)]
    seeds = over_seeds(rows)
    several = any(len(group.rows) > 1 for group in seeds)
    keys = list(rows[0].settings) if rows else []
    runs = [next((x.run for x in rows if x.run.folder == run.folder), run) for run in runs]
    return Comparison(list(runs), keys, rows, picks, seeds if several else [])
