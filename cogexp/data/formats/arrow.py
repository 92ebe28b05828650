"""Parquet and Arrow files, and data sets of the `datasets` library."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cogexp.data.formats.decoding import open_bytes
from cogexp.data.rows import Row
from cogexp.errors import DataError, first_line

_BATCH = 256


def read(path: Path, head: bytes) -> Iterator[Row]:
    import pyarrow as pa
    from pyarrow import parquet

    with open_bytes(path) as file:
        try:
            if head.startswith(b"PAR1"):
                batches = parquet.ParquetFile(file).iter_batches(_BATCH)
            elif head.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            yield from rows_of(row for batch in batches for row in batch.to_pylist())
        except pa.ArrowException as error:
            raise DataError(
                f"{path} is damaged or incomplete ({first_line(error)}). Fetch it again."
            ) from error


def rows_of(rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        yield Row(f"row {number}", {name: _without_padding(value) for name, value in row.items()})


def _without_padding(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, set to null."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    return value
