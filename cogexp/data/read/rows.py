"""What every file format is read into: rows, with each value kept as the text that was typed."""

import ast
import datetime
import decimal
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
UNLABELLED = "as not labelled"
CLASS_NAMES = "ClassLabel columns, by their names"


class BadRow(DataError):
    """One row cannot be used. The message is the cause; whoever knows the row's place adds it."""

    def __init__(self, cause: str, remedy: str = "Correct it") -> None:
        super().__init__(cause)
        self.remedy = remedy

    def at(self, place: str, may_skip: bool = True) -> DataError:
        skip = ", or pass data.skip_bad_rows=true" if may_skip else ""
        return DataError(f"{place}: {self}. {self.remedy}{skip}.")


@dataclass(frozen=True, slots=True)
class Row:
    where: str  # such as "line 12"
    cells: Mapping[str, Any] | BadRow
    continues: bool = False  # this text goes on from the row before, in one document
    written: Mapping[str, Any] | None = None  # as the file has it, where `cells` are tidied
    left_out: str = ""  # why it is not to be trained, such as UNLABELLED
    tool: str = ""  # the one that wrote it, where the file's layout shows that


@dataclass
class Request:
    """What a reader is asked for, and where it notes the choices that it makes for the user."""

    cfg: DataConfig
    split: str
    split_is_required: bool  # false where a source without splits may be read whole
    subset: str | None = None
    may_have_other_columns: bool = False  # than `data.columns` names for `data.path`
    needs_answer: bool = True
    may_lack_answer: bool = False  # a teacher fills in those that are missing
    text_is_prompt: bool = False  # then a text alone is such a row too
    # The roles and the form of answer that a file's values showed. The data's other files follow.
    guessed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    offered: dict[str, None] = field(default_factory=dict)  # the names that might be splits

    @property
    def is_for_prediction(self) -> bool:
        """Then every row counts, even an empty one, so that replies line up with the file."""
        return not (self.needs_answer or self.may_lack_answer)


def whole_request(path: str, cfg: DataConfig) -> Request:
    """For a path's training data. `data.split` and `data.subset` speak of `data.path` alone."""
    if path != cfg.path:
        return Request(cfg, "train", split_is_required=False, may_have_other_columns=True)
    return Request(cfg, cfg.split, cfg.split != "train", cfg.subset)


class _WrittenFloat(float):
    """Remembers its spelling, so that an answer of 1.10 does not become 1.1."""

    text: str


def _written_float(text: str) -> float:
    number = _WrittenFloat(text)
    number.text = text
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        keys = [key for key, _ in pairs]
        seen: set[str] = set()
        for key in keys:
            if key in seen:
                raise BadRow(f'the key "{key}" appears twice', "Keep one")
            seen.add(key)
    return value


# pandas writes NaN for an empty cell.
DECODER = json.JSONDecoder(
    parse_float=_written_float,
    parse_constant=lambda name: None if name == "NaN" else _written_float(name),
    object_pairs_hook=_object,
    strict=False,
)


def parse_json(text: str) -> Any:
    try:
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise invalid_json(error) from error
    except RecursionError as error:
        raise BadRow(TOO_DEEP, "Flatten it") from error
    except ValueError as error:
        raise BadRow("a number has thousands of digits", "Put it in quotes") from error
    if text.count("[") + text.count("{") > MAX_DEPTH:
        check_depth(value)
    return value


def invalid_json(error: json.JSONDecodeError) -> BadRow:
    near = error.doc[error.pos : error.pos + 20].split("\n")[0].strip()
    if near.startswith("```"):
        return BadRow("a Markdown code fence is not JSON", "Remove it")
    if near.startswith(("//", "/*", "#")):
        return BadRow("JSON has no comments", "Remove this one")
    place = f"at {near!r}" if near else "at the end"
    return BadRow(f"this is not valid JSON ({error.msg.removesuffix(' at')} {place})")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    if any(isinstance(item, dict | list) for item in level):
        raise BadRow(TOO_DEEP, "Flatten it")


def structured(value: Any, name: str) -> Any:
    """A list or an object, also where a table's cell holds it as JSON or as pandas prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as error:
        try:
            return parse_json(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise BadRow(f'in "{name}", {error}', error.remedy) from error


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: Any) -> str:
    """Text as it is, and anything else as its JSON text.

    Accents are composed (NFC): macOS stores them apart, which looks the same but tokenizes worse.
    """
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if is_blank(value):
        return ""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    return unicodedata.normalize("NFC", json_text(value))


def json_text(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{json_text(str(key))}: {json_text(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(json_text, value)) + "]"
    if isinstance(value, _WrittenFloat):
        return value.text
    if isinstance(value, decimal.Decimal):
        return str(value)
    if value is None or isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, str | datetime.date | datetime.time | datetime.timedelta):
        return json.dumps(str(value), ensure_ascii=False)
    raise BadRow(f"a value is {type(value).__name__}, not text", "Use a column of text")


def simplify(name: str) -> str:
    """A column's name without case, spaces or punctuation: "System Prompt:" is system_prompt."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def first_of(holder: Mapping[str, Any], *keys: str) -> Any:
    return next((holder[key] for key in keys if holder.get(key) is not None), None)
