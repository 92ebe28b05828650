"""xlsx workbooks: every visible sheet that has a known header."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from cogexp.data.formats.cell_formats import as_shown
from cogexp.data.formats.decoding import open_bytes
from cogexp.data.formats.headers import (
    HEADER_WITHIN_ROWS,
    Cells,
    find_header,
    header_score,
    name_cells,
    note_title,
)
from cogexp.data.rows import Request, Row
from cogexp.data.split_names import of_split
from cogexp.errors import CogexpError, DataError, first_line, suggest


def read(path: Path, request: Request) -> Iterator[Row]:
    import openpyxl

    with open_bytes(path) as file:
        with _reading(path):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            for name in _choose_sheets(book, path, request):
                yield from _read_sheet(book[name], path, request, len(book.worksheets) > 1)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and drawings
            yield
    except CogexpError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
        raise DataError(
            f"{path} is a zip file but not a whole .xlsx workbook ({first_line(error)}). "
            "Unpack it, or save it as .xlsx or CSV."
        ) from error


def _choose_sheets(book: Any, path: Path, request: Request) -> list[str]:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if request.subset and not request.split_is_required:  # a split names a sheet too
        if request.subset not in sheets:
            hint = suggest(request.subset, sheets)
            raise DataError(f"{path} has no sheet {request.subset}. {hint}")
        return [request.subset]

    def rank(name: str) -> tuple[int, int]:
        rows = list(islice(_cells(sheets[name], path), HEADER_WITHIN_ROWS))
        header = rows[find_header(rows, request)] if rows else []
        return header_score(header, request), sum(map(bool, header))

    ranks = {name: rank(name) for name in sheets if sheets[name].sheet_state == "visible"}
    best = max(ranks.values(), default=(0, 0))
    tables = [name for name in ranks if (ranks[name][0] == best[0] > 0) or ranks[name] == best]
    if others := [name for name in sheets if name not in tables]:
        request.notes.append(
            f"{path.name}: sheets that are hidden or have no known header were left out: "
            f"{', '.join(others)}."
        )
    return of_split(tables, request, str(path))


def _read_sheet(sheet: Any, path: Path, request: Request, among_several: bool) -> Iterator[Row]:
    first = list(islice(_cells(sheet, path), HEADER_WITHIN_ROWS))
    if not first:
        return
    index = find_header(first, request)
    prefix = f'sheet "{sheet.title}", ' if among_several else ""
    owner = f"{path.name}, {prefix}".removesuffix(", ")
    note_title(first[:index], request, owner)
    numbered = ((f"{prefix}row {n}", cells) for n, cells in enumerate(_cells(sheet, path), 1))
    yield from name_cells(first[index], islice(numbered, index + 1, None), request, owner)


def _cells(sheet: Any, path: Path) -> Iterator[Cells]:
    sheet.reset_dimensions()  # some programs state a size that leaves rows out
    rows = sheet.iter_rows()
    while True:
        with _reading(path):
            block = [[_text(cell) for cell in row] for row in islice(rows, 256)]
        if not block:
            return
        yield from block


def _text(cell: Any) -> str:
    if not isinstance(cell.value, str):
        return as_shown(cell.value, cell.number_format)
    # Excel writes a control character as _x000D_, and openpyxl leaves it so.
    text = re.sub(r"_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), cell.value)
    return re.sub(r"\r\n?", "\n", text)
