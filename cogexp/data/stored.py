"""Rows in an Arrow file: written as a stream, and read on demand from a memory map."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cogexp.core.sequences import Mapped

T = TypeVar("T")

_BATCH_BYTES = 4_000_000
_BATCH_ROWS = 2048


class TableWriter:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self._schema = schema
        self._file = path.open("wb")
        self._writer = pa.ipc.new_stream(self._file, schema)
        self._rows: list[tuple[Any, ...]] = []
        self._bytes = 0

    def add(self, *values: Any, size: int) -> None:
        """`size` is roughly the row's bytes, and bounds what waits in memory."""
        self._rows.append(values)
        self._bytes += size
        if self._bytes >= _BATCH_BYTES or len(self._rows) >= _BATCH_ROWS:
            self._flush()

    def _flush(self) -> None:
        if self._rows:
            columns = zip(zip(*self._rows, strict=True), self._schema, strict=True)
            arrays = [pa.array(values, column.type) for values, column in columns]
            self._writer.write_batch(pa.record_batch(arrays, schema=self._schema))
        self._rows, self._bytes = [], 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        with self._file:
            if error is None:
                self._flush()
                self._writer.close()


def stream_rows(path: Path, keep: NDArray[np.bool_]) -> Iterator[dict[str, Any]]:
    """The rows where `keep` is set, in order. Unlike a map, this leaves no pages in memory."""
    start = 0
    with pa.OSFile(str(path)) as file:
        for batch in pa.ipc.open_stream(file):
            yield from batch.filter(keep[start : start + len(batch)]).to_pylist()
            start += len(batch)


class MappedRows(Mapped[T]):
    """The rows at `indices`, each made by `convert` from a table of that one row."""

    def __init__(
        self, path: Path, indices: Sequence[int] | NDArray[np.intp], convert: Callable[[Any], T]
    ) -> None:
        from datasets.table import MemoryMappedTable

        self._table = MemoryMappedTable.from_file(str(path))
        self._places, self._convert = indices, convert
        super().__init__(len(indices), self._row)  # a lambda could not be pickled for a worker

    def _row(self, at: int) -> T:
        return self._convert(self._table.fast_slice(int(self._places[at]), 1))
