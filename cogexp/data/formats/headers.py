"""What CSV files and sheets share: finding the header, and naming the cells below it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from cogexp.data.columns import count_known
from cogexp.data.rows import BadRow, Request, Row
from cogexp.data.values import simplify

HEADER_WITHIN_ROWS = 30
_MARKS = str.maketrans("01", "'*")

Cells = Sequence[str]


def header_score(cells: Cells, request: Request) -> int:
    """Two known names make a header as surely as more do. One may be only a title."""
    return min(count_known(cells, request.cfg.columns), 2)


def find_header(rows: Sequence[Cells], request: Request) -> int:
    """The first row with most known names. Without any, the first that is as wide as the table."""

    widths = [sum(bool(cell.strip()) for cell in cells) for cells in rows]

    def rank(index: int) -> tuple[int, int, bool]:
        score = header_score(rows[index], request)
        if score == 1 and index and widths[index - 1] >= max(widths[index], 2):
            score = 0  # inside a table, a cell that says "A" or "text" is data
        return score, min(widths[index], 2), any(widths[index + 1 : index + 2])

    return max(range(len(rows)), key=rank, default=0)


def name_cells(
    header: Cells, body: Iterable[tuple[str, Cells | BadRow]], request: Request, owner: str
) -> Iterator[Row]:
    names = _unique([" ".join(name.split()) for name in header])
    simple = [simplify(name) for name in header]
    repeats = 0
    for where, cells in body:
        if isinstance(cells, BadRow):
            yield Row(where, cells)
        elif _repeats_header(cells, simple):
            repeats += 1
        else:
            padded = [*cells, *[""] * (len(names) - len(cells))]
            named = {name: _trim(cell) for name, cell in zip(names, padded, strict=False) if name}
            yield Row(where, named)
    if repeats:
        request.notes.append(f"{owner} repeats its header further down: left out ({repeats:,}).")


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
    return cell.rstrip() if cell.startswith(("  ", "\t")) else cell.strip()
