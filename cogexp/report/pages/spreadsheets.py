"""A comparison as CSV files, which a spreadsheet can open without running anything in them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

from cogexp.csv_files import write_csv
from cogexp.report.ranking.comparison import Comparison, flat_rows
from cogexp.results import ExampleResult

RESULTS_FILE, EXAMPLES_FILE = "results.csv", "examples.csv"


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
