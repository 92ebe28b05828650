"""One reader for each kind of file. The content decides the kind."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from cogexp.core.errors import DataError, first_line
from cogexp.data.read import json_files, markup, tables, workbooks
from cogexp.data.read.decoding import TextFile, open_bytes
from cogexp.data.read.rows import CLASS_NAMES, UNLABELLED, Request, Row

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
PROSE_SUFFIXES = (".md", ".markdown", ".rst")
SUFFIXES = (
    *(*JSON_SUFFIXES, *TABLE_SUFFIXES, *PROSE_SUFFIXES),
    *(".txt", ".text", ".xlsx", ".xlsm", ".parquet", ".arrow"),
    *(".conll", ".bio", ".iob", ".lu", ".train", ".valid", ".test"),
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

_SHORTEST, _LONGEST = 1000, 4000
# A passage ends at the best of these that it can: a paragraph, a line, a word.
_BREAKS = [re.compile(pattern) for pattern in (r"\n *\n(?=.*\S)", r"\n(?=.*\S)", r" (?=\S)")]

_BATCH = 256


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, request: Request) -> Iterator[Row]:
    with reading(path):
        yield from _reader(path, request)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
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
        return _read_arrow(path, head)
    return _text_reader(TextFile.detect(path, request), request)


def _text_reader(file: TextFile, request: Request) -> Iterator[Row]:
    suffix = suffix_of(file.path)
    if _WEB_PAGE.match(file.head[:2000]):
        raise DataError(
            f"{file.path} is an HTML page, such as an error or login page, not the data. "
            "Download the raw file again."
        )
    if not file.head.strip():
        return _read_passages(file)
    if reader := structured_reader(file, request):
        return reader(file)
    if suffix in (".xlsx", ".xlsm", ".parquet", ".arrow"):
        raise DataError(f"{file.path} is named {suffix} but holds text. Fetch or save it again.")
    is_open = request.needs_answer and not request.cfg.columns.get("text")
    if is_open and (structure := markup.structure_in(file.head, suffix)):
        raise DataError(
            f"{file.path} {structure}. Save it as a table under a first row such as text,label. "
            "Or pass +data.columns.text=text to read it as plain text."
        )
    return _read_passages(file) if _is_prose(request) else _read_lines(file)


def _is_prose(request: Request) -> bool:
    return request.needs_answer and not request.text_is_prompt


def structured_reader(
    file: TextFile, request: Request
) -> Callable[[TextFile], Iterator[Row]] | None:
    """None for a text in which no rows are to be seen."""
    suffix, may_guess = suffix_of(file.path), not request.cfg.columns.get("text")
    is_markdown = suffix in PROSE_SUFFIXES and _is_prose(request)
    if not is_markdown and (suffix in JSON_SUFFIXES or json_files.starts_with_a_row(file.head)):
        return partial(json_files.read, request=request)
    if may_guess and (reader := markup.reader_of(file, suffix)):
        return reader
    if is_markdown and not (may_guess and all(x[0] == "|" for x in markup.first_lines(file.head))):
        return None
    is_table = suffix in TABLE_SUFFIXES or tables.has_known_header(file.head, request)
    if is_table or (may_guess and tables.is_a_table(file.head, request)):
        return partial(tables.read, request=request)
    return None


def _read_passages(file: TextFile) -> Iterator[Row]:
    line, continues, text = 1, False, ""
    with file.open() as stream:
        while text := text + stream.read(_LONGEST - len(text)):
            end = len(text) if len(text) < _LONGEST else _break_in(text)
            passage, text = text[:end], text[end:]
            yield Row(f"line {line}", {"text": passage}, continues)
            line, continues = line + passage.count("\n"), continues or not passage.isspace()


def _read_lines(file: TextFile) -> Iterator[Row]:
    """For a file of prompts."""
    with file.open() as stream:
        for number, line in enumerate(stream, 1):
            yield Row(f"line {number}", {"text": line.strip()}, written={"text": line.rstrip("\n")})


def _break_in(text: str) -> int:
    for pattern in _BREAKS:
        if match := pattern.search(text, _SHORTEST):
            return match.end()
    return len(text)


def _read_arrow(path: Path, head: bytes) -> Iterator[Row]:
    import pyarrow as pa
    from pyarrow import parquet

    with open_bytes(path) as file:
        try:
            if head.startswith(b"PAR1"):
                reader = parquet.ParquetFile(file)
                schema, batches = reader.schema_arrow, reader.iter_batches(_BATCH)
            elif head.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(file)
                schema, batches = (
                    reader.schema,
                    map(reader.get_batch, range(reader.num_record_batches)),
                )
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from rows_of(rows, info.get("features", {}))
        except pa.ArrowException as error:
            raise DataError(
                f"{path} is damaged or incomplete ({first_line(error)}). Fetch it again."
            ) from error


def rows_of(rows: Iterable[dict[str, Any]], features: Mapping[str, Any]) -> Iterator[Row]:
    """`features` are those of `datasets`, which keeps a ClassLabel as its number."""
    classes = {name: names for name, kind in features.items() if (names := _class_names(kind))}
    for number, row in enumerate(rows, 1):
        cells = {name: _without_padding(value) for name, value in row.items()}
        for name in classes.keys() & cells.keys():
            cells[name] = _named(cells[name], classes[name], "tokens" not in row)
        is_hidden = bool(classes) and all(row.get(name) == -1 for name in classes)
        why, tool = UNLABELLED if is_hidden else "", CLASS_NAMES if classes else ""
        yield Row(f"row {number}", cells, written=row, left_out=why, tool=tool)


def _class_names(feature: Any) -> list[str] | None:
    if isinstance(feature, list):
        return _class_names(next(iter(feature), None))
    if not isinstance(feature, dict):
        return None
    is_label = feature.get("_type") == "ClassLabel"
    return feature.get("names") if is_label else _class_names(feature.get("feature"))


def _named(value: Any, names: list[str], may_be_vector: bool) -> Any:
    if not isinstance(value, list):
        return names[value] if isinstance(value, int) and 0 <= value < len(names) else None
    if may_be_vector and len(value) == len(names) > 2 and all(item in (0, 1) for item in value):
        return [name for name, has in zip(names, value, strict=True) if has]
    return [_named(item, names, False) for item in value]


def _without_padding(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, set to null."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    return value
