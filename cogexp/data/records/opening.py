"""One file's rows as ordinary columns, whichever tool wrote it and however deep they lie."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any

from cogexp.data.read.rows import UNLABELLED, BadRow, Request, Row, is_blank
from cogexp.data.read.sources import Source
from cogexp.data.read.split_names import split_column
from cogexp.data.records.exports import Export, annotated, each, respelled
from cogexp.data.records.layouts import Layouts, layouts_of
from cogexp.data.records.logs import logged
from cogexp.data.records.shapes import opened, way_in

Cells = Mapping[str, Any]

_ROWS_THAT_SHOW_THE_SHAPE, _ROWS_PAST_A_BAD_ONE = 100, 20


class OpenSource:
    """`rows` goes through it once, and `again` from the start each time."""

    def __init__(self, source: Source, others: Sequence[Source], request: Request) -> None:
        """`others` are all the sources of the path."""
        self.source, self._request, self.blank = source, request, 0
        first, rows = _peek(self._without_blanks(source.rows()))
        self.export = self._export(first, lambda: (x for y in others for x in cells_of(y.rows())))
        first, rows = _peek(iter(self.export.convert(rows)))
        sound, columns = list(cells_of(first)), request.cfg.columns
        is_flat = self.export.columns or not sound
        self._way = () if is_flat else way_in(sound[0], columns, request.needs_answer)
        if self._way:
            inside = ".".join(self._way)
            request.notes.append(f'The rows of {source.name} lie inside "{inside}".')
        self.first, self.rows = _peek(_opened(rows, self._way))
        self.split_column = split_column(list(cells_of(self.first)), self.again, request)

    def again(self) -> Iterator[Cells]:
        """Without the rows that were rejected, which say nothing of the task."""
        notes = list(self._request.notes)
        try:
            rows = (row for row in self.source.rows() if not _is_blank(row))
            rows = (x for x in self.export.convert(rows) if x.left_out in ("", UNLABELLED))
            yield from cells_of(_opened(rows, self._way))
        finally:
            self._request.notes[:] = notes  # the first reading makes them

    @cached_property
    def layouts(self) -> Layouts:
        def unsplit(rows: Iterable[Cells]) -> Iterator[Cells]:
            return iter(rows) if self.split_column is None else map(self.without_split, rows)

        first = list(unsplit(cells_of(self.first)))
        return layouts_of(
            first, lambda: unsplit(self.again()), self._request, self.source.path, self.export
        )

    def without_split(self, cells: Cells) -> Cells:
        return {name: value for name, value in cells.items() if name != self.split_column}

    def _export(self, first: Sequence[Row], everything: Callable[[], Iterator[Cells]]) -> Export:
        request, sound = self._request, [cells for cells in cells_of(first) if cells]
        if not sound or request.cfg.columns.get("text"):
            return Export()
        tool, path = next((row.tool for row in first if row.tool), ""), self.source.path

        def find(rows: Sequence[Cells]) -> Export | None:
            return annotated(rows, tool, request) or logged(rows, everything, request, path)

        if export := find(sound):
            return export
        if respelled(sound[0]).keys() != sound[0].keys() and (other := find(respelled(sound))):
            respell = each(lambda cells: (respelled(cells), ""))
            return replace(other, convert=lambda rows: other.convert(respell(rows)))
        return Export()

    def _without_blanks(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if _is_blank(row) and not self._request.is_for_prediction:
                self.blank += 1
            else:
                yield row


def cells_of(rows: Iterable[Row]) -> Iterator[Cells]:
    return (row.cells for row in rows if not isinstance(row.cells, BadRow))


def _is_blank(row: Row) -> bool:
    if isinstance(row.cells, BadRow) or row.continues:
        return False
    return all(map(is_blank, row.cells.values()))


def _peek(rows: Iterator[Row]) -> tuple[list[Row], Iterator[Row]]:
    """The first rows, and all. Few are read past a bad one, where reading on might take long."""
    first = []
    for row in islice(rows, _ROWS_THAT_SHOW_THE_SHAPE):
        first.append(row)
        if isinstance(row.cells, BadRow):
            first += islice(rows, _ROWS_PAST_A_BAD_ONE)
            break
    return first, chain(first, rows)


def _opened(rows: Iterable[Row], way: tuple[str, ...]) -> Iterator[Row]:
    if not way:
        return iter(rows)

    def inside(row: Row) -> list[Row]:
        if isinstance(row.cells, BadRow):
            return [row]
        inner = enumerate(opened(row.cells, way), 1)
        return [
            replace(row, where=f"{row.where}, part {n}", cells=x, written=None) for n, x in inner
        ]

    return chain.from_iterable(map(inside, rows))
