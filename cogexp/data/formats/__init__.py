"""One reader for each kind of file. The content decides the kind, and then the name."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from cogexp.data.formats import arrow, json_files, plain, tables, workbooks
from cogexp.data.formats.decoding import TextFile, open_bytes
from cogexp.data.rows import Request, Row
from cogexp.errors import DataError, first_line

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
PROSE_SUFFIXES = (".md", ".markdown", ".rst")
SUFFIXES = (
    *(*JSON_SUFFIXES, *TABLE_SUFFIXES, *PROSE_SUFFIXES),
    *(".txt", ".text", ".xlsx", ".xlsm", ".parquet", ".arrow"),
)

_NOT_DATA = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(/annex/objects|\.\./.*\.git/annex)/": "is a git-annex pointer. Run `git annex get`",
    rb"\xd0\xcf\x11\xe0": "is an old or password-protected Office file. Save it as plain .xlsx",
    rb"(?i)([45]\d\d:? [a-z ]{5,30}|(entry )?not found)\s*\Z": (
        "is a web server's error message, not the data. Download it again"
    ),
    rb"%PDF-": "is a PDF. Save its text as .txt",
    rb"\{\\rtf": "is rich text (RTF). Save it as plain text",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|7z\xbc\xaf|Rar!\x1a|(?s:.{257})ustar[\0 ]": (
        "is an archive other than gzip. Unpack it"
    ),
}
_WEB_PAGE = re.compile(
    r"\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype html|html|head|error)[\s>]", re.I | re.S
)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, request: Request) -> Iterator[Row]:
    try:
        yield from _reader(path, request)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise DataError(
            f"{path} is a damaged or incomplete gzip file ({first_line(error)}). Fetch it again."
        ) from error
    except UnicodeError as error:
        raise DataError(
            f"{path} is cut short or not in the encoding that it is read in ({first_line(error)}). "
            "Save it as UTF-8."
        ) from error
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from error


def _reader(path: Path, request: Request) -> Iterator[Row]:
    with open_bytes(path) as file:
        head = file.read(512)
    for pattern, problem in _NOT_DATA.items():
        if re.match(pattern, head):
            raise DataError(f"{path} {problem}.")
    if head.startswith(b"PK\x03\x04"):
        return workbooks.read(path, request)
    if request.subset:
        raise DataError(f"{path} has no subsets or sheets. Remove data.subset.")
    if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        return arrow.read(path, head)
    return _text_reader(TextFile.detect(path, request), request)


def _text_reader(file: TextFile, request: Request) -> Iterator[Row]:
    suffix = suffix_of(file.path)
    if _WEB_PAGE.match(file.head[:2000]):
        raise DataError(
            f"{file.path} is an HTML page, such as an error or login page, not the data. "
            "Download the raw file again."
        )
    is_prose = request.needs_answer and not request.text_is_prompt
    if (suffix in PROSE_SUFFIXES and is_prose) or not file.head.strip():
        return plain.read(file)
    if suffix in JSON_SUFFIXES or json_files.starts_with_a_row(file.head):
        return json_files.read(file, request)
    if suffix in TABLE_SUFFIXES or tables.has_known_header(file.head, request):
        return tables.read(file, request)
    if suffix in (".xlsx", ".xlsm", ".parquet", ".arrow"):
        raise DataError(f"{file.path} is named {suffix} but holds text. Fetch or save it again.")
    return plain.read(file) if is_prose else plain.read_lines(file)
