"""What a file's values say about its columns, where their names say too little."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from cogexp.core.errors import DataError
from cogexp.data.read.rows import as_text, is_blank, simplify
from cogexp.data.records.columns import UnknownShape, cell, override, recognise

Cells = Mapping[str, Any]

# Files are often sorted by label, so the first rows may all have one.
ROWS_SURVEYED = 50_000
_MOST_LABELS, _LONGEST_LABEL, _MOST_COLUMNS = 5000, 100, 64
_LONG_DOCUMENT = 2000  # characters
_WORDS_IN_A_TEXT = 2.5
LABEL_NAMES = (
    *("label_text", "label_name", "label", "labels", "category", "class", "intent", "sentiment"),
    *("emotion", "topic", "tag"),
)
_BOOKKEEPING = re.compile(
    r"(.*_)?(u?u?id|idx|index|key|url|link|date|time|timestamp|created_at|file|filename|path|hash)"
    r"|split|licen[cs]e|meta(data)?|unnamed_\d+|"
)
# Scripts without spaces have a word in about every character.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\d_]\S*")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d\S*( [A-Z]+)?$")
_NAMES_ITS_ROW = re.compile(r"(.*_)?(name|title|source|author|version)")


@dataclass
class _Column:
    name: str
    count: int = 0
    characters: int = 0
    is_plain: bool = True  # neither lists nor objects
    values: Counter[str] = field(default_factory=Counter)

    def add(self, value: Any) -> None:
        if is_blank(value):
            return
        self.is_plain &= not isinstance(value, list | dict | bytes)
        text = as_text(value) if self.is_plain else ""
        self.count, self.characters = self.count + 1, self.characters + len(text)
        if len(self.values) <= _MOST_LABELS:
            self.values[text[: _LONGEST_LABEL + 1]] += 1

    @property
    def length(self) -> float:
        return self.characters / max(self.count, 1)

    @property
    def is_named_label(self) -> bool:
        return simplify(self.name) in LABEL_NAMES

    def could_be_labels(self, rows: int) -> bool:
        if not self.is_plain or not self.count or max(map(len, self.values)) > _LONGEST_LABEL:
            return False
        name, kinds = simplify(self.name), len(self.values)
        if self.is_named_label and (kinds < self.count or rows < 20):
            return True
        repeats = 2 <= kinds <= min(_MOST_LABELS, 0.7 * self.count) and 2 * self.count > rows
        bookkeeping = _BOOKKEEPING.fullmatch(name) and name.removesuffix("_id") not in LABEL_NAMES
        return repeats and not bookkeeping

    def could_be_text(self) -> bool:
        """An "n/a" among amounts, or the T in a time, makes no text of a column."""
        some = list(islice(self.values, 100))
        worded = 2 * sum(bool(_WORD.search(x)) and not _TIME.match(x) for x in some) > len(some)
        return self.is_plain and worded and not _BOOKKEEPING.fullmatch(simplify(self.name))

    @property
    def words(self) -> float:
        """In a cell, on average."""
        counts = [len(_WORD.findall(text)) for text in islice(self.values, 100)]
        return sum(counts) / max(len(counts), 1)

    def is_remark(self, rows: int) -> bool:
        """Mostly blank, or the same few words throughout: neither questions nor answers."""
        is_constant = len(self.values) == 1 < self.count and self.length <= _LONGEST_LABEL
        return is_constant or 2 * self.count < rows


def labelled_columns(
    rows: Iterable[Cells], chosen: Mapping[str, str], known: Mapping[str, str], owner: str
) -> dict[str, str] | None:
    """The roles in a file of texts and labels. `known` has the columns whose names are clear."""
    columns, count = _survey(rows)
    asking = known.get("instruction") or known.get("text")
    taken = {known.get(role) for role in ("input", "system")}
    others = [x for x in columns.values() if x.name != asking and x.name not in taken]
    labels = [column for column in others if column.could_be_labels(count)]
    texts = [x for x in others if x not in labels and x.could_be_text() and not x.is_remark(count)]
    text = columns.get(asking or "")
    if not asking and len(texts) == 1:
        text = texts.pop()
    if text is None or not text.is_plain:
        return None
    if named := [column for column in labels if column.is_named_label]:
        labels = [min(named, key=lambda column: LABEL_NAMES.index(simplify(column.name)))]
    elif text.length > _LONG_DOCUMENT:  # documents, each with a word on where it is from
        return None
    # Beside a second text, a label may as well be a remark on a question and its answer.
    if not labels or any(x.length > text.length / 4 and not _names_its_row(x) for x in texts):
        return None
    if len(labels) > 1:
        raise DataError(
            f"{owner}: {' and '.join(repr(x.name) for x in labels)} could each be the label. "
            f"Choose one, as in {override('instruction', text.name)} "
            f"{override('output', labels[0].name)}, or {override('text', text.name)} "
            "for plain text."
        )
    if labels[0].name in labels[0].values:
        raise DataError(f"{owner} has no header. Add a first row such as: text,label")
    return {**chosen, "instruction": text.name, "output": labels[0].name}


def named_columns(names: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    """What the names alone say, where there need be no answer."""
    without_labels = [name for name in names if simplify(name) not in LABEL_NAMES]
    for subset in (without_labels, [name for name in names if simplify(name) == "text"]):
        try:
            return dict(recognise(subset, chosen, needs_answer=False).columns)
        except UnknownShape:
            continue
    return {}


def only_text_column(rows: Iterable[Cells]) -> str | None:
    columns, count = _survey(rows)
    texts = [x for x in columns.values() if x.could_be_text() and not x.could_be_labels(count)]
    texts = [x for x in texts if x.words >= _WORDS_IN_A_TEXT] or texts
    return texts[0].name if len(texts) == 1 else None


def misnamed_roles(rows: Sequence[Cells], known: Mapping[str, str]) -> list[str]:
    """Roles that a name suggests and the values belie: "user" may say who asked, and not what."""
    if simplify(known.get("instruction", "")) != "user":
        return []
    columns, _ = _survey(rows)
    others = [x for x in columns.values() if x.name not in known.values() and x.could_be_text()]
    who = columns[known["instruction"]]
    is_a_name = who.is_plain and who.words < _WORDS_IN_A_TEXT
    return ["instruction"] if is_a_name and any(x.words >= _WORDS_IN_A_TEXT for x in others) else []


def has_spare_text(rows: Iterable[Cells], unused: Sequence[str]) -> bool:
    columns, _ = _survey(rows)
    return any(columns[name].could_be_text() for name in unused if name in columns)


def advice(error: UnknownShape, rows: Sequence[Cells]) -> str:
    """The overrides to type. A column is named only if these rows show it to be sound."""
    if not error.open_roles:
        return ""
    columns, count = _survey(rows)
    options = next(iter(error.open_roles.values()))
    sound = [
        column.name
        for column in (columns[name] for name in options if name in columns)
        if column.is_plain and 2 * column.count > count
        if not (_BOOKKEEPING.fullmatch(simplify(column.name)) or _names_its_row(column))
    ]
    roles, is_a_choice = list(error.open_roles), "could each be" in str(error)
    if len(sound) == len(roles) or (is_a_choice and sound):
        pairs = list(zip(roles, sound, strict=False))
        shown = " and ".join(f"{as_text(cell(rows[0], x))[:40]!r} as the {y}" for y, x in pairs)
        overrides = f"{' '.join(override(*pair) for pair in pairs)} (which takes {shown})"
    else:
        overrides = " ".join(f"+data.columns.{role}=COLUMN" for role in roles)
    if not all(column.is_plain for column in columns.values()):
        overrides += "; a nested field is named like answers.0.text"
    texts = [name for name in sound if simplify(name) == "text"]
    plain = override("text", texts[0]) if texts else "+data.columns.text=COLUMN"
    return f" Say which to use, as in {overrides}" + (
        "." if is_a_choice else f", or {plain} for plain text."
    )


def _names_its_row(column: _Column) -> bool:
    return _NAMES_ITS_ROW.fullmatch(simplify(column.name)) is not None


def _survey(rows: Iterable[Cells]) -> tuple[dict[str, _Column], int]:
    columns: dict[str, _Column] = {}
    count = 0
    for cells in islice(rows, ROWS_SURVEYED):
        count += 1
        for name, value in islice(cells.items(), _MOST_COLUMNS):
            (columns.get(name) or columns.setdefault(name, _Column(name))).add(value)
    return columns, count
