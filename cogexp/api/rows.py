"""Rows in memory, as a file that the data stage can read."""

from collections.abc import Iterator, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from cogexp.core.errors import DataError
from cogexp.core.store import Store, fingerprint
from cogexp.data.read.rows import BadRow, json_text


def as_path(rows: Any, store: Store, name: str) -> str:
    """`rows` may be a path, a list, a DataFrame or a `Dataset`."""
    if isinstance(rows, str | PathLike):
        return str(fspath(rows))
    lines = []
    for number, row in enumerate(_each(rows, name), 1):
        try:
            lines.append(json_text(_native(row)) + "\n")
        except BadRow as error:
            raise error.at(f"{name}, row {number}", may_skip=False) from error

    def write(folder: Path) -> None:
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8", errors="surrogatepass") as file:
            file.writelines(lines)

    entry = store.get(
        "rows", {"name": name, "rows": fingerprint(lines)}, write, f"the rows of {name}"
    )
    return str(entry.path / f"{name}.jsonl")


def _each(rows: Any, name: str) -> Iterator[Any]:
    if hasattr(rows, "iter_rows"):  # polars
        yield from rows.iter_rows(named=True)
    elif hasattr(rows, "itertuples"):  # pandas, whose missing values are of several kinds
        yield from rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif hasattr(rows, "features"):  # a Dataset keeps a label as its number
        labels = {key: x for key, x in (rows.features or {}).items() if hasattr(x, "int2str")}
        for row in rows.with_format(None):
            yield row | {
                key: x.int2str(row[key]) for key, x in labels.items() if row[key] not in (None, -1)
            }
    elif isinstance(rows, Mapping):
        raise DataError(f"{name} has the parts {list(rows)}. Pass one of them, or a list of rows.")
    else:
        yield from rows


def _native(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _native(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_native(item) for item in value]
    return _native(value.tolist()) if hasattr(value, "tolist") else value  # numpy's
