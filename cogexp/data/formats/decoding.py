"""Opening a text file in the encoding that it was saved in."""

import codecs
import gzip
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self, TextIO, cast

from cogexp.data.rows import Request
from cogexp.errors import DataError

_HEAD_CHARACTERS = 1 << 18
_BLOCK_BYTES = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Accents and punctuation in UTF-8, which next to never occur by chance in Windows-1252.
_SURELY_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
# Bytes that Windows-1252 lacks, and the accents of Mac and DOS code pages inside a word.
_NOT_1252 = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[a-z]([\x82\x88\x8a\x8e\x9f]|[\x84\x87][a-z])")
# Bytes that are letters in one code page or another: all high ones but Western punctuation.
_LETTER_RUN = re.compile(rb"[\x81-\x83\x86-\x90\x98-\x9f\xa1-\xaa\xac-\xba\xbc-\xff]+")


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

    def open(self) -> TextIO:
        """Every line end reads as \\n. A stray byte becomes a surrogate and fails its row."""
        return io.TextIOWrapper(open_bytes(self.path), self.encoding, errors="surrogateescape")


def _encoding(path: Path, request: Request) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and max(even, odd) > 10 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    block = _first_block_outside_utf8(path)
    if block is not None and request.cfg.encoding:
        return request.cfg.encoding
    if len(re.findall(rb"[\0-\x08]", head)) > 8 + len(head) / 50:
        raise DataError(f"{path} is not a text file, a workbook or Parquet. Save it as one.")
    if block is None or _is_damaged_utf8(block):
        return "utf-8"
    runs = [len(run) for run in _LETTER_RUN.findall(block)]
    if _NOT_1252.search(block) or sum(run for run in runs if run > 2) > 0.3 * sum(runs):
        raise DataError(
            f"{path} is not in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8, or name its "
            "encoding, as in data.encoding=cp1251 (or shift_jis, gbk, mac_roman)."
        )
    request.notes.append(f"{path.name} was read as Windows-1252 (data.encoding names another).")
    return "cp1252"


def _first_block_outside_utf8(path: Path) -> bytes | None:
    """The first block that is not UTF-8, after the last earlier one that shows more than ASCII."""
    decoder, earlier = codecs.getincrementaldecoder("utf-8")(), b""
    with open_bytes(path) as file:
        while True:
            block = file.read(_BLOCK_BYTES)
            try:
                decoder.decode(block, final=not block)
            except UnicodeDecodeError:
                return earlier + block
            if not block:
                return None
            if not block.isascii():
                earlier = block


def _is_damaged_utf8(block: bytes) -> bool:
    text = block.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    valid = len(re.findall(r"[^\0-\x7f]", text)) - invalid
    return valid > invalid or len(_SURELY_UTF8.findall(block)) > invalid / 50
