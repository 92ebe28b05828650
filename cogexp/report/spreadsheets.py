"""A comparison as CSV files, which a spreadsheet can open without running anything in them."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from cogexp import console
from cogexp.files import write_text
from cogexp.report.comparison import Comparison, flat_rows
from cogexp.results import ExampleResult

RESULTS_FILE, EXAMPLES_FILE = "results.csv", "examples.csv"

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def write_spreadsheets(comparison: Comparison, folder: Path) -> None:
    _write(folder / RESULTS_FILE, *flat_rows(comparison.rows))
    names = [item.name for item in fields(ExampleResult)]
    examples = (
        [*row.settings.values(), *(getattr(example, name) for name in names)]
        for row in comparison.rows
        for example in row.examples.values()
    )
    _write(folder / EXAMPLES_FILE, [*comparison.keys, *names], examples)


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    # With all text in quotes, a spreadsheet that splits at semicolons or tabs keeps it whole.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([_inert(cell) for cell in row] for row in (header, *rows))
    write_text(path, text.getvalue())


def _inert(cell: Any) -> Any:
    if cell is None or isinstance(cell, int | float):
        return cell
    text = console.printable(str(cell))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
