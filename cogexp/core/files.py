"""Writing files: a crash leaves the old content or the new, and a CSV cell never runs."""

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

from cogexp.core import console

# Below this size a copy costs nothing, and the user may want to edit it.
_LINK_FROM_BYTES = 8_000_000
_FULL_BELOW_BYTES = 65_536

_FORMULA = re.compile(r"(?!-\d*\.?\d+\Z)\s*[-=+@＝＋－＠]")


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
