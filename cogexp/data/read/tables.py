"""CSV and TSV, and what they share with sheets: finding the header, and naming the cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import Any, TextIO

from cogexp.core.errors import DataError
from cogexp.data.read.decoding import TextFile
from cogexp.data.read.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Request, Row, simplify
from cogexp.data.records.columns import count_known

HEADER_WITHIN_ROWS = 30
_MARKS = str.maketrans("01", "'*")

Cells = Sequence[str]

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for one column, where a comma is text whether it is quoted or not
# In prose, a line such as "question, answer" further down than this is a coincidence.
_HEADER_WITHIN_LINES_OF_TEXT = 5
_WORDS_IN_A_NAME = 3


def header_score(cells: Cells, request: Request) -> int:
    """Two known names make a header as surely as more do. One may be only a title."""
    return min(count_known(cells, request.cfg.columns), 2)


def find_header(rows: Sequence[Cells], request: Request) -> int:
    """Of the rows where a table may start, the first with most known names, or else a wide one."""
    widths = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    named = set(map(simplify, request.cfg.columns.values())) - {""}

    def rank(index: int) -> tuple[bool, int, int, bool]:
        cells, width = rows[index], widths[index]
        score = header_score(cells, request)
        is_named = bool(score) and not named.isdisjoint(map(simplify, cells))
        if any(widths[:index]) and not may_follow_a_title(index, score, is_named):
            return False, -1, 0, False
        return is_named, score, min(width, 2), any(widths[index + 1 : index + 2])

    def may_follow_a_title(index: int, score: int, is_named: bool) -> bool:
        """Inside a table, a cell that says "Question" or "text" is data."""
        cells, width, above = rows[index], widths[index], widths[:index]
        if width < 2:
            is_set_apart = not above[-1] or (index == 1 and (is_named or request.needs_answer))
            return bool(score) and is_set_apart and sum(above) <= 4
        below = [len(row) > 1 for row in rows[index + 1 :] if any(row)]
        if 3 * sum(below) < 2 * len(below):  # the separator is part of a few texts
            return False
        if score == 2:
            return width == 2 or index < 2 or min(above[-2:]) < width
        is_prose = not score and any(cell.startswith(" ") for cell in cells)
        return above[-1] < width and not is_prose

    return max(range(len(rows)), key=rank, default=0)


def name_cells(
    header: Cells, body: Iterable[tuple[str, Cells | BadRow]], request: Request, owner: str
) -> Iterator[Row]:
    names = _unique([" ".join(name.split()) for name in header])
    as_written = _unique([name if name.strip() else "" for name in header])
    simple = [simplify(name) for name in header]
    repeats = 0
    for where, cells in _without_blank_end(body) if request.is_for_prediction else body:
        if isinstance(cells, BadRow):
            yield Row(where, cells)
        elif not request.is_for_prediction and _repeats_header(cells, simple):
            repeats += 1
        else:
            tidy, written = {}, {}
            columns = zip_longest(names, as_written, cells, fillvalue="")
            for number, (name, own, cell) in enumerate(columns, 1):
                written[own or f"column {number}"] = cell
                if name or cell.strip():
                    tidy[name or f"column {number}"] = _trim(cell)
            yield Row(where, tidy, written=written)
    if repeats:
        request.notes.append(f"{owner} repeats its header further down: left out ({repeats:,}).")


def _without_blank_end(
    body: Iterable[tuple[str, Cells | BadRow]],
) -> Iterator[tuple[str, Cells | BadRow]]:
    """Spreadsheets save empty rows below a table. A lone "" is a cell that someone wrote."""
    waiting = []
    for where, cells in body:
        waiting.append((where, cells))
        if isinstance(cells, BadRow) or len(cells) == 1 or any(cells):
            yield from waiting
            waiting = []


def note_title(above: Sequence[Cells], request: Request, owner: str) -> None:
    if count := sum(any(cell.strip() for cell in cells) for cells in above):
        request.notes.append(f"{owner}: rows above the header were left out ({count}).")


def _repeats_header(cells: Cells, simple: list[str]) -> bool:
    return len(cells) == len(simple) > 1 and all(
        len(cell) < 200 and simplify(cell) == name for cell, name in zip(cells, simple, strict=True)
    )


def _unique(names: list[str]) -> list[str]:
    """Marks a repeated name in a way that `simplify` ignores, so that it counts as ambiguous."""
    seen: Counter[str] = Counter()
    marked = []
    for name in names:
        count = seen[name]
        seen[name] += 1
        # The count in binary, since a mark for each repeat would make long names of many.
        marked.append(name + f"{count:b}".translate(_MARKS) if name and count else name)
    return marked


def _trim(cell: str) -> str:
    """Space around a cell cannot be seen in a spreadsheet. Indentation can, so it stays."""
    if "\r" in cell:
        cell = re.sub(r"\r\n?", "\n", cell)
    return cell.rstrip() if cell.startswith(("  ", "\t")) else cell.strip()


@dataclass(frozen=True)
class _Dialect:
    separator: str
    padded: bool = False  # a space follows each separator
    quoted: bool = True

    def reader(self, lines: Any, strict: bool = True) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        return csv.reader(
            lines,
            delimiter=self.separator,
            skipinitialspace=self.padded,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            strict=strict,
        )

    def first_rows(self, head: str) -> list[Cells]:
        return list(islice(self.reader(io.StringIO(head), strict=False), HEADER_WITHIN_ROWS))


def has_known_header(head: str, request: Request) -> bool:
    rows = [cells for cells in _dialect(head, request).first_rows(head) if cells]
    return any(
        header_score(cells, request) > 1 and all(len(cell.split()) <= 4 for cell in cells)
        for cells in rows[:_HEADER_WITHIN_LINES_OF_TEXT]
    )


def is_a_table(head: str, request: Request) -> bool:
    """Whether a text has a row of names, known or not, above rows that are all as wide."""
    dialect = _dialect(head, request)
    header, *rows = [cells for cells in dialect.first_rows(head) if cells] or [[]]
    if len(header) < 2 or len(rows) < 2 or not (request.needs_answer or dialect.separator == "\t"):
        return False
    name = rf"([^\W\d][\w-]*)( [\w-]+){{0,{_WORDS_IN_A_NAME - 1}}}"
    return all(re.fullmatch(name, cell.strip()) for cell in header) and all(
        len(cells) == len(header) and not any(map(str.__eq__, cells, header)) for cells in rows
    )


def read(file: TextFile, request: Request) -> Iterator[Row]:
    dialect = _dialect(file.head, request)
    if dialect.separator == "\t" and _quotes_are_text(file, dialect):
        dialect = replace(dialect, quoted=False)
    first = dialect.first_rows(file.head)
    if not first:
        return
    index = find_header(first, request)
    header, start = first[index], index + 1
    above = [cells for cells in first[:index] if not "".join(cells).startswith(("sep=", "```"))]
    note_title(above, request, file.path.name)
    if request.is_for_prediction and _is_a_prompt(header, request):
        request.notes.append(f"{file.path.name} has no header, so its first line is a row.")
        header, start = ["text"], index
    with file.open(newline="") as stream:
        body: Iterator[tuple[str, Cells | BadRow]]
        body = islice(_rows(stream, dialect, str(file.path)), start, None)
        if request.is_for_prediction and len(header) > 1:  # an empty line has none of the cells
            body = filter(lambda row: row[1] != [], body)
        checked = ((where, _fitting(cells, header, dialect)) for where, cells in body)
        yield from name_cells(header, checked, request, file.path.name)


def _is_a_prompt(header: Cells, request: Request) -> bool:
    is_long = len(header) == 1 and len(header[0].split()) > _WORDS_IN_A_NAME
    return is_long and not header_score(header, request)


def _dialect(head: str, request: Request) -> _Dialect:
    def attempt(separator: str) -> tuple[tuple[bool, int, int], str, Cells]:
        rows = _Dialect(separator).first_rows(head)
        header = rows[find_header(rows, request)] if rows else []
        as_wide = sum(len(cells) == len(header) > 1 for cells in rows)
        score = header_score(header, request)
        is_one_name = score == len(header) == 1 and set(header[0]).isdisjoint(_SEPARATORS)
        is_one_column = is_one_name and header == next(filter(None, rows))
        return (score == 2 or is_one_column, as_wide, score), separator, header

    _, separator, header = max(map(attempt, _SEPARATORS), key=lambda outcome: outcome[0])
    if len(header) == 1:
        return _Dialect(_NO_SEPARATOR)
    return _Dialect(separator, padded=any(re.match(r" +\S", name) for name in header[1:]))


def _quotes_are_text(file: TextFile, dialect: _Dialect) -> bool:
    """Many programs write TSV with no quoting. Then a cell that opens with a quote breaks CSV's."""
    with file.open() as stream:
        if not any(
            isinstance(cells, BadRow) for _, cells in _rows(stream, dialect, file.path.name)
        ):
            return False
    with file.open() as stream:
        return len({line.count("\t") for line in stream if line.strip()} - {0}) == 1


def _rows(stream: TextIO, dialect: _Dialect, name: str) -> Iterator[tuple[str, Cells | BadRow]]:
    def lines() -> Iterator[str]:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARACTERS), ""), 1):
            if len(line) == MAX_ROW_CHARACTERS and not line.endswith(("\n", "\r")):
                raise DataError(f"{name}, line {number}: {TOO_LARGE}. Split it.")
            yield line

    reader, number = dialect.reader(lines()), 0
    while True:
        number, line = number + 1, reader.line_num + 1
        where = f"row {number}" if line == number else f"row {number} (line {line})"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            yield where, _bad_quote(error, ran_on=reader.line_num > line)
            continue
        if cells is None:
            return
        if reader.line_num > line and _took_in_rows(cells, dialect):
            yield where, _bad_quote(csv.Error("out of place"), ran_on=True)
        elif number <= HEADER_WITHIN_ROWS and dialect.separator == "|" and _is_rule(cells):
            yield where, []
        elif cells != ["```"]:  # the end of a table that was copied from Markdown
            yield where, cells


def _took_in_rows(cells: Cells, dialect: _Dialect) -> bool:
    """Whether a cell runs from one stray quote to another, over lines that are whole rows.

    Text has tabs only as indentation. It has commas anywhere, so there only an inch mark tells.
    """
    lines = re.split(r"\r\n?|\n", dialect.separator.join(cells))
    whole = all(x.count(dialect.separator) == len(cells) - 1 > 0 and x[:1].strip() for x in lines)
    inches = rf"{re.escape(dialect.separator)}[\d.]+\Z"
    return whole and (dialect.separator == "\t" or any(re.search(inches, x) for x in cells))


def _is_rule(cells: Cells) -> bool:
    """The line below the header of a Markdown table."""
    return re.fullmatch(r"[-: ]*---[-: ]*", "".join(cells)) is not None


def _bad_quote(error: csv.Error, ran_on: bool) -> BadRow:
    if "limit" in str(error):
        return BadRow(f"{TOO_LARGE}, or a quote is never closed")
    cause = "a quote is never closed" if "end of data" in str(error) else "a quote is out of place"
    if ran_on:
        cause += ", and the row takes in the lines after it"
    return BadRow(cause, 'Put the cell in quotes and write each quote inside it twice ("")')


def _fitting(cells: Cells | BadRow, header: Cells, dialect: _Dialect) -> Cells | BadRow:
    if isinstance(cells, BadRow) or len(cells) <= len(header):
        return cells
    last_named = max((index for index, name in enumerate(header) if name.strip()), default=-1)
    if not any(cell.strip() for cell in cells[last_named + 1 :]):
        return cells
    return BadRow(
        f"the row has {len(cells)} cells, and the header {len(header)}",
        f"Put quotes around text that holds {dialect.separator!r}",
    )
