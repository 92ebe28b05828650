"""What every file format is read into, and the limits on one row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cogexp.config.data import DataConfig
from cogexp.errors import DataError

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"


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
    # The roles that a file's values showed. Other files of the same data take them over.
    guessed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def whole_request(path: str, cfg: DataConfig) -> Request:
    """For a path's training data. `data.split` and `data.subset` speak of `data.path` alone."""
    if path != cfg.path:
        return Request(cfg, "train", split_is_required=False, may_have_other_columns=True)
    return Request(cfg, cfg.split, cfg.split != "train", cfg.subset)
