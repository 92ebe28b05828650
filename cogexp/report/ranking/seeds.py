"""Rows that differ only in their seed, as a mean and a spread."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from cogexp.metrics import describe
from cogexp.report.ranking.rows import FILE, TRAINED, Row
from cogexp.report.ranking.settings import SEED, Settings


@dataclass(frozen=True)
class Spread:
    mean: float
    stdev: float | None  # None for a single value


@dataclass
class SeedGroup:
    settings: Settings  # without the seed
    level: str
    rows: list[Row]

    def spread(self, key: str) -> Spread | None:
        values = [describe(key).of(row.scores) for row in self.rows]
        values = [value for value in values if value is not None]
        if not values:
            return None
        return Spread(statistics.fmean(values), statistics.stdev(values) if values[1:] else None)


def over_seeds(rows: Sequence[Row]) -> list[SeedGroup]:
    groups: dict[str, SeedGroup] = {}
    for row in rows:
        if row.kind in (FILE, TRAINED):
            settings = {key: value for key, value in row.settings.items() if key != SEED}
            identity = repr((settings, row.level, row.data, row.run.result.eval_data))
            groups.setdefault(identity, SeedGroup(settings, row.level, [])).rows.append(row)
    return list(groups.values())
