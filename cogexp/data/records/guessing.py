"""What a file's values say about its columns, where their names say too little."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from cogexp.core.errors import DataError
from cogexp.data.read.rows import BadRow, as_text, is_blank, simplify
from cogexp.data.records.annotations import MOST_LABELS, Marks, flag, is_span, parsed, separator_of
from cogexp.data.records.columns import UnknownShape, cell, has_some, override, recognise

Cells = Mapping[str, Any]

# Files are often sorted by label, so the first rows may all have one.
ROWS_SURVEYED = 50_000
_LONGEST_LABEL, _LONGEST_KEPT, _MOST_COLUMNS, _MOST_IN_A_ROW = 100, 400, 512, 5
_LONG_DOCUMENT = 2000  # characters
_WORDS_IN_A_TEXT = 2.5
LABEL_NAMES = (
    *("label_text", "label_name", "label", "labels", "category", "class", "intent", "sentiment"),
    *("emotion", "topic", "tag", "intents", "intent_name", "categories", "classes", "emotions"),
    *("topics", "tags", "cats"),
)
_BOOKKEEPING = re.compile(
    r"(.*_)?(u?u?id|idx|index|key|url|link|date|time|timestamp|at|file|filename|path|hash)"
    r"|split|licen[cs]e|meta(data)?|unnamed_\d+|column_1|annotator|agreement|"
)
# Scripts without spaces have a word in about every character.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\W\d_]\S*")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d\S*( [A-Z]+)?$")
_NAMES_ITS_ROW = re.compile(r"(.*_)?(name|title|source|author|version|user(name)?|customer|e?mail)")
_TITLES = re.compile(r"(.*_)?(title|subject|headline)")
_TEXTS = re.compile(
    rf"{_TITLES.pattern}|(.*_)?(text|body|description|content|message|abstract|premise|hypothesis"
    r"|sentence|question|utterance)_?\d?"
)
# Written by whoever dealt with the row. In the prompt they would give the label away.
_HINDSIGHT = re.compile(r"(.*_)?(note|remark|reason(ing)?|rationale|explanation|resolution)s?")
_ANSWERS = re.compile(
    r"(.*_)?(answer|response|reply|output|completion|solution|target|translation)s?(_text)?"
)
_ANNOTATIONS = re.compile(
    r"(.*_)?(label|class|intent|categor|sentiment|tags?$|cats$|annotation|entit|spans?$|slot"
    r"|choice|rating|stars$|grade$|y$|gold|truth|verdict)\w*|score"
)
_OF_A_CORPUS = re.compile(r"(.*_)?(dump|lang(uage)?|domain|(sub|data)?set|corpus|score)")
_NESTED = (list, dict, bytes, Marks)
_ROW_FLAGS = ("keep", "weight", "skip", "ignore", "exclude", "train")


@dataclass
class _Column:
    name: str
    count: int = 0
    characters: int = 0
    nested: int = 0  # lists and objects
    has_spans: bool = False
    is_odd: bool = False  # it holds something that is neither text, labels nor spans
    values: Counter[str] = field(default_factory=Counter)  # of a list of labels, each member

    def add(self, value: Any, row: Cells) -> None:
        if is_blank(value):
            return
        self.count += 1
        if isinstance(inner := parsed(value), _NESTED):
            self.nested += 1
            texts = [] if self.is_odd or self.has_spans else self._labels_in(inner, row)
        else:
            texts = [as_text(value)]
            self.characters += len(texts[0])
        for text in texts:
            if len(self.values) <= MOST_LABELS:
                self.values[text[:_LONGEST_KEPT]] += 1

    def _labels_in(self, value: Any, row: Cells) -> list[str]:
        if isinstance(value, list) and any(map(is_span, value)):
            self.has_spans = True
            return []
        if not isinstance(value, bytes) and (self.is_named_label or not _is_unnamed_object(value)):
            with suppress(BadRow):
                (marks := Marks()).add(self.name, value, row=row)
                return marks.labels.get(self.name, [])
        self.is_odd = True
        return []

    @property
    def is_plain(self) -> bool:
        """A text may happen to spell a list."""
        return 10 * self.nested <= self.count

    @property
    def length(self) -> float:
        return self.characters / max(self.count, 1)

    @cached_property
    def simple(self) -> str:
        return simplify(self.name)

    @property
    def is_named_label(self) -> bool:
        return self.simple in LABEL_NAMES

    @property
    def is_named_text(self) -> bool:
        return bool(_TEXTS.fullmatch(self.simple)) and not _ANNOTATIONS.fullmatch(self.simple)

    @property
    def may_tell_the_label(self) -> bool:
        return bool(_HINDSIGHT.fullmatch(self.simple) or _ANNOTATIONS.fullmatch(self.simple))

    @property
    def is_flag(self) -> bool:
        is_bookkeeping = _BOOKKEEPING.fullmatch(self.simple) or self.simple in _ROW_FLAGS
        if is_bookkeeping or self.nested or not 0 < len(self.values) <= 20:
            return False
        # A stray value is a bad row, to be named as one.
        return 10 * sum(n for x, n in self.values.items() if flag(x) is None) < self.count

    @cached_property
    def separator(self) -> str:
        return "" if self.nested else separator_of(self.values)

    def could_be_labels(self, rows: int) -> bool:
        labels: Counter[str] = Counter()
        for value, count in self.values.items():
            for label in value.split(self.separator) if self.separator else [value]:
                labels[label.strip()] += count
        if self.is_odd or self.has_spans or not labels or max(map(len, labels)) > _LONGEST_LABEL:
            return False
        if self.is_named_label and (len(labels) < labels.total() or rows < 20):
            return True
        repeats = 2 <= len(labels) <= min(MOST_LABELS, 0.7 * labels.total())
        is_id = self.simple.removesuffix("_id") in LABEL_NAMES
        bookkeeping = _BOOKKEEPING.fullmatch(self.simple) and not is_id
        is_few = labels.total() <= _MOST_IN_A_ROW * self.count
        is_text = self.is_named_text and self.words >= _WORDS_IN_A_TEXT
        return repeats and 2 * self.count > rows and is_few and not (bookkeeping or is_text)

    def could_be_text(self) -> bool:
        """An "n/a" among amounts, or the T in a time, makes no text of a column."""
        some = list(islice(self.values, 100))
        worded = 2 * sum(bool(_WORD.search(x)) and not _TIME.match(x) for x in some) > len(some)
        return self.is_plain and worded and not _BOOKKEEPING.fullmatch(self.simple)

    @cached_property
    def words(self) -> float:
        """In a cell, on average."""
        counts = [len(_WORD.findall(text)) for text in islice(self.values, 100)]
        return sum(counts) / max(len(counts), 1)

    @property
    def asks(self) -> bool:
        return 2 * sum(x.endswith(("?", "？")) for x in self.values) > len(self.values)

    @property
    def is_constant(self) -> bool:
        return len(self.values) == 1 < self.count and self.length <= _LONGEST_LABEL

    def is_remark(self, rows: int) -> bool:
        """Mostly blank, or the same few words throughout: neither questions nor answers."""
        return (self.is_constant or 2 * self.count < rows) and not self.is_named_text


def _is_unnamed_object(value: Any) -> bool:
    """Scores and names in an object are labels only under a label's name."""
    first = value[0] if isinstance(value, list) and value else value
    telling = ("choices", "taxonomy", "rating", *["label"] * (first is not value))
    return isinstance(first, dict) and first.keys().isdisjoint(telling)


class Survey:
    """What the first rows of a file hold, column by column."""

    def __init__(self, rows: Iterable[Cells]) -> None:
        self.columns: dict[str, _Column] = {}
        self.count = 0
        columns = self.columns
        for cells in islice(rows, ROWS_SURVEYED):
            self.count += 1
            for name, value in islice(cells.items(), _MOST_COLUMNS):
                (columns.get(name) or columns.setdefault(name, _Column(name))).add(value, cells)

    def ticked(self) -> set[str]:
        """The columns with a mark for yes, and a blank for no."""
        return {x.name for x in self.columns.values() if x.is_flag and all(map(flag, x.values))}

    def among(self, names: Iterable[str]) -> list[_Column]:
        return [self.columns[name] for name in names if name in self.columns]


def labelled_columns(
    survey: Survey, chosen: Mapping[str, str], known: Mapping[str, str], owner: str
) -> dict[str, str] | None:
    """The roles in a file of texts and labels. `known` has the columns whose names are clear."""
    count, answer = survey.count, chosen.get("output")
    asking = known.get("instruction") or known.get("text")
    taken = [path for path in (asking, answer, known.get("input"), known.get("system")) if path]
    others = [x for x in survey.columns.values() if not any(has_some(y, [x.name]) for y in taken)]
    labels = [column for column in others if column.could_be_labels(count)]
    texts = [x for x in others if x not in labels and x.could_be_text() and not x.is_remark(count)]
    if not asking and not any(x.words >= _WORDS_IN_A_TEXT for x in texts):
        # In a small file the texts may repeat as much as the labels do.
        wordy = [
            x for x in labels if x.words >= _WORDS_IN_A_TEXT and x.is_plain and not x.is_named_label
        ]
        if wordy and (answer or len(labels) > 1):
            texts = [max(wordy, key=lambda column: column.words)]
            labels.remove(texts[0])
    if chosen.get("instruction"):
        asked, question = [], chosen["instruction"]
    else:
        asked = _asked(survey.among([asking or ""]), texts, list(survey.columns))
        question = "+".join(column.name for column in asked)
    if not question or not all(column.is_plain for column in asked):
        return None
    if answer:
        return {**chosen, "instruction": question}
    found = _answers(labels, others)
    if not found or (asked and _may_be_no_task(asked, texts, found[0])):
        return None
    if len(found) > 1:
        names = [column.name for group in found for column in group]
        raise DataError(
            f"{owner}: {' and '.join(map(repr, names[:12]))} could each be the label. Choose one, "
            f"as in {override('output', names[0])}, or all with {override('output', *names[:12])}. "
            f"Or pass {override('text', question)} for plain text."
        )
    if any(column.name in column.values and not column.is_flag for column in found[0]):
        raise DataError(f"{owner} has no header. Add a first row such as: text,label")
    return {**chosen, "instruction": question, "output": "+".join(x.name for x in found[0])}


def _asked(named: list[_Column], texts: list[_Column], order: list[str]) -> list[_Column]:
    """All the columns of text, in the file's order but for a title, which goes first."""
    asked = named + [
        column
        for column in texts
        if column.is_named_text
        or (column.words >= _WORDS_IN_A_TEXT and not _NAMES_ITS_ROW.fullmatch(column.simple))
        if not (column.may_tell_the_label or _ANSWERS.fullmatch(column.simple))
    ]
    asked.sort(key=lambda x: (not _TITLES.fullmatch(x.simple), order.index(x.name)))
    return asked or (texts if len(texts) == 1 else [])


def _answers(labels: list[_Column], others: list[_Column]) -> list[list[_Column]]:
    """Each set of columns that could be the answer."""
    spans = [column for column in others if column.has_spans]
    named = sorted(
        (x for x in labels if x.is_named_label), key=lambda x: LABEL_NAMES.index(x.simple)
    )
    flags = [column for column in others if column.is_flag]
    if spans or named:
        return [named[:1] + spans]
    if len(flags) < 2 or not any(any(map(flag, column.values)) for column in flags):
        return [[column] for column in labels]
    return [[column] for column in labels if column not in flags] + [flags]


def _may_be_no_task(asked: list[_Column], texts: list[_Column], answers: list[_Column]) -> bool:
    """Beside a document, or a question and its answer, a label may as well be a remark."""
    longest = max(column.length for column in asked)
    if longest > _LONG_DOCUMENT and not any(x.is_named_label or x.has_spans for x in answers):
        return True
    is_unnamed = not all(column.is_named_text for column in asked[1:])
    if asked[0].asks and is_unnamed and not (asked[-1].asks or "label" in answers[0].simple):
        return True
    return any(
        column.length > longest / 4 or _ANSWERS.fullmatch(column.simple)
        for column in texts
        if column not in asked and not _names_its_row(column) and not column.may_tell_the_label
    )


def unused_answers(
    survey: Survey, text: str | None, unused: Sequence[str], rows: Sequence[Cells]
) -> list[str]:
    """The columns beside a text that look like answers to it. `rows` show what objects hold."""
    is_long = any(x.length > _LONG_DOCUMENT for x in survey.among([text or ""]))
    found = []
    for column in survey.among(unused):
        is_named = _ANNOTATIONS.fullmatch(column.simple) or _ANSWERS.fullmatch(column.simple)
        is_known = bool(_BOOKKEEPING.fullmatch(column.simple)) or _names_its_row(column)
        if not column.count or column.is_constant:
            continue
        if is_long:
            is_known = is_known or bool(_OF_A_CORPUS.fullmatch(column.simple))
            has_words = column.could_be_labels(survey.count)
        else:
            is_filled = bool(column.nested and (column.values or column.is_odd))
            has_words = column.could_be_text() or is_filled
        if column.has_spans or (not is_known and (is_named or has_words)):
            found.append(column.name)
        elif isinstance(inner := rows[0].get(column.name), dict):
            found += [f"{column.name}.{x}" for x in inner if simplify(x) in LABEL_NAMES]
    return found


def named_columns(names: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    """What the names alone say, where there need be no answer."""
    chosen = {role: path for role, path in chosen.items() if role != "output"}
    without_labels = [name for name in names if simplify(name) not in LABEL_NAMES]
    for subset in (without_labels, [name for name in names if simplify(name) == "text"]):
        try:
            return dict(recognise(subset, chosen, needs_answer=False).columns)
        except UnknownShape:
            continue
    return {}


def only_text_column(survey: Survey) -> str | None:
    texts = [x for x in survey.columns.values() if x.could_be_text()]
    texts = [x for x in texts if not x.could_be_labels(survey.count)] or texts
    texts = [x for x in texts if x.words >= _WORDS_IN_A_TEXT] or texts
    return texts[0].name if len(texts) == 1 else None


def misnamed_roles(rows: Sequence[Cells], known: Mapping[str, str]) -> list[str]:
    """Roles that a name suggests and the values belie.

    "user" may say who asked, and "question" may be one of several labels with a 0/1 column each.
    """
    if not known or len(rows[0]) <= 1:
        return []
    columns = Survey(rows).columns
    flags = [name for name, column in columns.items() if column.is_flag]
    are_labels = set(flags) - set(known.values()) and known.get("output") in (None, *flags)
    found = [role for role, x in known.items() if are_labels and x in flags and role != "output"]
    who = columns.get(known.get("instruction", ""))
    if who and who.simple == "user" and who.is_plain and who.words < _WORDS_IN_A_TEXT:
        others = [x for x in columns.values() if x.name not in known.values() and x.could_be_text()]
        found += ["instruction"] * any(x.words >= _WORDS_IN_A_TEXT for x in others)
    return found


def advice(error: UnknownShape, rows: Sequence[Cells]) -> str:
    """The overrides to type. A column is named only if these rows show it to be sound."""
    if not error.open_roles:
        return ""
    survey = Survey(rows)
    columns, count = survey.columns, survey.count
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
