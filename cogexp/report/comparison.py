"""Any runs side by side, and that comparison as JSON and as CSV files."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import chain
from pathlib import Path
from typing import Any

from cogexp.core.files import write_csv
from cogexp.core.loggers.logger import flatten
from cogexp.core.results import ExampleResult, finite
from cogexp.core.runs import Run
from cogexp.report.advice import Advice
from cogexp.select.rows import FOLDER, Row, SeedGroup, Settings
from cogexp.select.verdicts import Ranking

SCHEMA = 1

RESULTS_FILE, EXAMPLES_FILE = "results.csv", "examples.csv"


@dataclass
class Comparison:
    runs: list[Run]
    keys: list[str]  # the config keys that vary
    rows: list[Row]
    picks: list[tuple[Ranking, Advice]]
    seeds: list[SeedGroup]  # empty unless some setting ran with several


def hide_settings(comparison: Comparison, shown: Callable[[Settings], Settings]) -> dict[str, str]:
    """Numbers the values that are not `shown`, to keep them apart. Gives the new name of each."""
    seen: dict[str, list[Any]] = {}
    names = {}

    def filtered(settings: Settings) -> Settings:
        allowed = {}
        for key, value in settings.items():
            [(name, safe)] = shown({key: value}).items() or [(key, None)]
            if value is not None and (safe != value or (key == FOLDER and "=" in value)):
                values = seen.setdefault(key, [])
                values += [value] * (value not in values)
                names[str(value)] = safe = f"hidden {values.index(value) + 1}"
            allowed[name] = None if value is None else safe
        return allowed

    starts = (row.start for row in comparison.rows if row.start)
    holders: list[Any] = [*dict.fromkeys([*comparison.rows, *starts]), *comparison.seeds]
    for holder in holders:
        holder.settings = filtered(holder.settings)
    comparison.keys = list(comparison.rows[0].settings)
    return names


def as_json(comparison: Comparison) -> dict[str, Any]:
    values = {
        "schema": SCHEMA,
        "keys": comparison.keys,
        "picks": [_pick_json(ranking, advice) for ranking, advice in comparison.picks],
        "rows": [row_json(row) for row in comparison.rows],
        "seeds": [_seeds_json(group) for group in comparison.seeds],
    }
    return dict(finite(values))


def row_json(row: Row) -> dict[str, Any]:
    scores = asdict(row.scores)
    del scores["test"]  # the test data speaks of the pick alone, or it would become a way to choose
    return {
        "settings": row.settings,
        "kind": row.kind,
        "level": scores.pop("level"),
        "method": scores.pop("method"),
        "verdict": row.verdict or None,
        **scores,
        "bytes": row.scores.bytes or None,
        "path": row.path and str(row.path),
        "gap": row.gap,
        "gap_interval": row.gap_interval,
        "eval_data": row.run.result.eval_data,
        "folder": str(row.run.folder),
        "error": row.run.result.error if row.is_trouble else None,
    }


def flat_rows(rows: Sequence[Row]) -> tuple[list[str], list[list[Any]]]:
    """Column names and rows with one plain value in each cell."""
    records = []
    for row in rows:
        values = row_json(row)
        values["findings"] = (
            ", ".join(str(item.get("cause")) for item in values["findings"]) or None
        )
        record: dict[str, Any] = {}
        for key, value in {**values.pop("settings"), **flatten(values)}.items():
            if key.endswith(("_interval", ".interval")) and key not in row.settings:
                stem = key.removesuffix("interval")
                record[f"{stem}low"], record[f"{stem}high"] = value or (None, None)
            else:
                record[key] = str(value) if isinstance(value, list) else value
        records.append(record)
    columns = list(dict.fromkeys(key for record in records for key in record))
    # A part that one row lacks, such as `text`, is spelt out field by field in the others.
    columns = [
        key
        for key in columns
        if not any(other.startswith(f"{key}.") for other in columns) or key in rows[0].settings
    ]
    return columns, [[record.get(key) for key in columns] for record in records]


def _pick_json(ranking: Ranking, advice: Advice) -> dict[str, Any]:
    test, pick = ranking.test, ranking.stored_pick
    return {
        **asdict(advice),
        "eval_data": ranking.files[0].run.result.eval_data,
        "metric": ranking.metric.key,
        "tolerance": ranking.tolerance,
        "max_mb": ranking.cfg.max_mb,
        "examples": ranking.examples,
        "scores": pick and {name: asdict(score) for name, score in pick.scores.items()},
        "split": pick and pick.split,
        "file": ranking.pick and row_json(ranking.pick),
        "best": ranking.best and row_json(ranking.best),
        "test": test and {"score": test.score, "examples": test.examples, "outcome": test.outcome},
    }


def _seeds_json(group: SeedGroup) -> dict[str, Any]:
    keys = ("eval_loss", *group.rows[0].scores.scores)
    spreads = {key: group.spread(key) for key in keys}
    return {
        "settings": group.settings,
        "level": group.level,
        "seeds": len(group.rows),
        **{key: spread and asdict(spread) for key, spread in spreads.items()},
    }


def write_spreadsheets(comparison: Comparison, folder: Path) -> None:
    _write(folder / RESULTS_FILE, *flat_rows(comparison.rows))
    names = [item.name for item in fields(ExampleResult)]
    examples = (
        [*row.settings.values(), *(_plain(getattr(example, name)) for name in names)]
        for row in comparison.rows
        for example in row.examples.values()
    )
    _write(folder / EXAMPLES_FILE, [*comparison.keys, *names], examples)


def _plain(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    write_csv(path, chain([header], rows))
