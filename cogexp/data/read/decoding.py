"""Opening a text file in the encoding that it was saved in."""

import gzip
import io
import re
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Self, TextIO, cast

import chardet

from cogexp.core.errors import DataError
from cogexp.data.read.rows import Request

_HEAD_CHARACTERS = 1 << 18
_BLOCK_BYTES = 1 << 20
_WINDOWS = "Windows-1252"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WINDOWS)
# Any bytes pass for Windows-1252. This is how they then look if they are in another script, in a
# Mac's or DOS's code page, or in UTF-8 with a stray byte.
_GARBLED = re.compile("\ufffd|[À-ÿ]{4}|[a-z][‚ˆŠŽŸ]|[ÂÃ][¡-¿]|â€")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path) if zipped else path.open("rb"))


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    head: str  # enough of the start to tell the format

    @classmethod
    def detect(cls, path: Path, request: Request) -> Self:
        encoding = _encoding(path, request)
        with cls(path, encoding, "").open() as file:
            head = file.read(_HEAD_CHARACTERS)
        if not head.strip():
            request.notes.append(f"{path.name} is empty.")
        return cls(path, encoding, head)

    def open(self, newline: str | None = None) -> TextIO:
        """Line ends read as \\n by default. A stray byte becomes a surrogate and fails its row."""
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, "surrogateescape", newline)


def _encoding(path: Path, request: Request) -> str:
    with open_bytes(path) as file:
        # ASCII tells no encoding from another, and a large file may begin with much of it.
        blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
        head = next(blocks, b"")
        sample = next((block for block in chain([head], blocks) if not block.isascii()), head)
        sample += file.read(4)  # the rest of a character
    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, no_match_encoding=_WINDOWS
    )["encoding"]
    if found is None:
        raise DataError(f"{path} is not a text file, a workbook or Parquet. Save it as one.")
    if found != _WINDOWS or sample.isascii():
        return "utf-8" if found == _WINDOWS else found
    if request.cfg.encoding:
        return request.cfg.encoding
    if garbled := _GARBLED.search(sample.decode(_WINDOWS, "replace")):
        raise DataError(
            f"{path} is not in UTF-8, UTF-16 or Windows-1252, in which it has {garbled[0]!r}. Save "
            "it as UTF-8, or name its encoding, as in data.encoding=cp1251 (or shift_jis, gbk, "
            "mac_roman; utf-8 finds the row of a stray byte)."
        )
    request.notes.append(f"{path.name} was read as Windows-1252 (data.encoding names another).")
    return _WINDOWS
