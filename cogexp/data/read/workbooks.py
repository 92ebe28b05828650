"""xlsx workbooks: every visible sheet that has a known header, with its cells as text.

A spreadsheet keeps no trace of what was typed but the cell's format: 007 is 7 shown as "000".
"""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from cogexp.core.errors import CogexpError, DataError, first_line, suggest
from cogexp.data.read.decoding import open_bytes
from cogexp.data.read.rows import Request, Row
from cogexp.data.read.split_names import of_split
from cogexp.data.read.tables import (
    HEADER_WITHIN_ROWS,
    Cells,
    find_header,
    header_score,
    name_cells,
    note_title,
)

# These stand for "the reader's own short date", which has no one spelling.
_LOCAL_DATES = ("mm-dd-yy", "m/d/yy h:mm", "General")
_LITERAL = r'"[^"]*"|\\.|_.|\*.|\[[^\]]*\]'
_DATE_CODE = re.compile(rf"{_LITERAL}|AM/PM|y+|m+|d+|h+|s+|.", re.I)
_NUMBER_CODE = re.compile(rf"{_LITERAL}|[#0][#0,]*(?:\.[#0]+)?|.")


def as_shown(value: Any, code: str | None) -> str:
    code = code or "General"
    if value is None:
        return ""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number(value, code)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if "s" in code else "")
    if code in _LOCAL_DATES:
        return str(value).removesuffix(" 00:00:00")
    return _date(value, code.split(";")[0])


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and its locale, as in [$€-407]
        return token[2:-1].split("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # colours and padding
        return ""
    return token.strip('"') if token[0] == '"' else token.removeprefix("\\")


def _number(value: float, code: str) -> str:
    general = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel's own precision
    sections = code.split(";")
    own_sign = value < 0 and len(sections) > 1
    tokens = _NUMBER_CODE.findall(sections[1] if own_sign else sections[0])
    patterns = [token for token in tokens if token[0] in "#0"]
    # Fractions, exponents and phone numbers have several groups of digits.
    if len(patterns) != 1 or "?" in tokens:
        return general
    number = abs(Decimal(general)) * (100 if "%" in tokens else 1)
    shown = (_digits(number, token) if token in patterns else _literal(token) for token in tokens)
    return ("-" if value < 0 and not own_sign else "") + "".join(shown).strip()


def _digits(number: Decimal, pattern: str) -> str:
    whole_code, _, fraction_code = pattern.partition(".")
    step = Decimal(1).scaleb(-len(fraction_code))
    rounded = number.quantize(step, ROUND_HALF_UP, Context(prec=1000))
    whole, _, fraction = format(rounded, ",f" if "," in whole_code else "f").partition(".")
    fraction = fraction.rstrip("0").ljust(fraction_code.count("0"), "0")
    return whole.zfill(whole_code.count("0")) + ("." + fraction if fraction else "")


def _date(value: datetime.date | datetime.time, code: str) -> str:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date(1900, 1, 1), value)
    when = datetime.datetime(*value.timetuple()[:6])
    tokens = _DATE_CODE.findall(code)
    hour = (when.hour % 12 or 12) if "AM/PM" in code.upper() else when.hour
    numbers = {"d": when.day, "m": when.month, "h": hour, "s": when.second}
    words = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}
    fields = [(i, token[0].lower()) for i, token in enumerate(tokens) if token[0] in "ymdhsYMDHS"]
    letters = "".join(letter for _, letter in fields)
    # "m" means minutes after hours or before seconds.
    minutes = {fields[match.start()][0] for match in re.finditer("(?<=h)m|m(?=s)", letters)}

    def shown(index: int, token: str) -> str:
        lower = token.lower()
        if lower == "am/pm":
            return "AM" if when.hour < 12 else "PM"
        if lower in words:
            return when.strftime(words[lower])
        if lower[0] in numbers:
            return str(when.minute if index in minutes else numbers[lower[0]]).zfill(len(token))
        return _literal(token)

    return "".join(shown(index, token) for index, token in enumerate(tokens))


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
    return of_split(tables, request)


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
    return re.sub(r"_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), cell.value)
