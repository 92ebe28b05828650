"""Writing files: a crash leaves the old content or the new, and a table's cell never runs."""

import csv
import errno
import json
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cogexp.core.errors import DataError

# Below this size a copy costs nothing, and the user may want to edit it.
_LINK_FROM_BYTES = 8_000_000
_FULL_BELOW_BYTES = 65_536

_FORMULA = re.compile(r"[\s\x00-\x1f]*[-=+@＝＋－＠]")
# An amount or a phone number can call nothing, and names no cell.
_NUMBER = re.compile(
    r"\s*[-+][-\s\d().,'’/%$€£¥₹]*(?:(?<=[\d\s])(?:[eE][-+]?\d+|(?:ext\.?|x) ?\d+|[A-Z]{3}))?\s*"
)
_SHEET_ROWS, _SHEET_COLUMNS, _SHEET_CHARACTERS = 1_048_576, 16_384, 32_767
# What XML cannot hold is written as _xHHHH_, and so is an underscore that would be read as such.
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and move it into place if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with watching_space(path.parent):
            yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def watching_space(folder: Path) -> Iterator[None]:
    """Put a failure down to the disk if that is full, or to a limit on a file's size.

    numpy and llama.cpp do not say so.
    """
    try:
        yield
    except Exception as error:
        if shutil.disk_usage(folder).free < _FULL_BELOW_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from error
        if (limit := _size_limit()) and any(
            path.lstat().st_size == limit for path in folder.rglob("*")
        ):
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG), str(folder)) from error
        raise


def _size_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return None if limit == resource.RLIM_INFINITY else limit


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def flush_folder(folder: Path) -> None:
    """Force a folder's files to disk, so that a rename cannot outlive them in a power cut."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def share(source: Path, target: Path) -> None:
    """Make a file or folder appear at `target` too, in a form that outlives `source`.

    Large files become hard links. They turn read-only, since an edit would change both names.
    """
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for child in source.iterdir():
            share(child, target / child.name)
        return
    with replacing(target) as temporary:
        if source.stat().st_size < _LINK_FROM_BYTES:
            shutil.copyfile(source, temporary)
            return
        try:
            os.link(source, temporary)
        except OSError:  # another file system, or one without hard links
            shutil.copyfile(source, temporary)
        temporary.chmod(stat.S_IRUSR | stat.S_IRGRP | stat.S_IROTH)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def cache_folder() -> Path:
    """For what belongs to an installation, and not to any run."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cogexp"


def write_csv(path: Path, rows: Iterable[Sequence[Any]], separator: str = ",") -> int:
    """Gives the count of cells that got a ' in front, as a spreadsheet would have run them."""
    marked = 0
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        # With all text in quotes, a spreadsheet that splits at semicolons or tabs keeps it whole.
        writer = csv.writer(
            file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"
        )
        for row in rows:
            marked += sum(map(_could_run, row))
            writer.writerow([f"'{cell}" if _could_run(cell) else cell for cell in row])
    return marked


def _could_run(cell: Any) -> bool:
    text = "" if isinstance(cell, int | float) else str(cell)
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def write_sheet(path: Path, rows: Iterable[Sequence[str | float | None]]) -> None:
    """A workbook in which every text stays text."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def as_text(text: str) -> Any:
        cell = WriteOnlyCell(sheet, _for_xml(text))
        # openpyxl takes =... for a formula. The format keeps Excel from doing so after an edit.
        cell.data_type, cell.number_format = "s", "@"
        return cell

    for number, row in enumerate(rows, 1):
        check_fits_sheet(path, number, [cell if isinstance(cell, str) else "" for cell in row])
        sheet.append([(as_text(x) if x else None) if isinstance(x, str) else x for x in row])
    with replacing(path) as temporary:
        book.save(temporary)


def check_fits_sheet(path: Path, number: int, row: Sequence[str]) -> None:
    """openpyxl would cut a long text without a word."""
    longest = max((len(_for_xml(text)) for text in row), default=0)
    if number > _SHEET_ROWS or len(row) > _SHEET_COLUMNS or longest > _SHEET_CHARACTERS:
        raise DataError(
            f"{path} cannot hold row {number:,}: a sheet has at most {_SHEET_ROWS:,} rows of "
            f"{_SHEET_COLUMNS:,} cells, of {_SHEET_CHARACTERS:,} characters. Write .csv or .jsonl."
        )


def _for_xml(text: str) -> str:
    return _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
