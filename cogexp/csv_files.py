"""CSV files that a spreadsheet can open without running anything in them."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cogexp import console
from cogexp.files import replacing

_FORMULA = re.compile(r"(?!-\d*\.?\d+\Z)\s*[-=+@＝＋－＠]")


def write_csv(path: Path, rows: Iterable[Sequence[Any]], separator: str = ",") -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        # With all text in quotes, a spreadsheet that splits at semicolons or tabs keeps it whole.
        writer = csv.writer(
            file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
        )
        writer.writerows([_inert(cell) for cell in row] for row in rows)


def _inert(cell: Any) -> Any:
    if cell is None or isinstance(cell, int | float):
        return cell
    text = console.printable(str(cell))
    return f"'{text}" if _FORMULA.match(text) else text
