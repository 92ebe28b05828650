"""Labels and spans in any tool's spelling, and the one answer that is made of them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cogexp.data.read.rows import BadRow, as_text, first_of, is_blank, json_text, structured

Cells = Mapping[str, Any]

MOST_LABELS = 5000
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n"), False),
}
_SPAN_NAMES = (
    *("label", "labels", "entity", "entityName", "entity_group", "category", "type", "tag", "slot"),
    *("hypertextlabels", "paragraphlabels"),
)
_STARTS = ("start", "start_offset", "start_char", "begin")
_ENDS = ("end", "end_offset", "end_char")
# What Label Studio's controls call their values.
_CONTROLS = ("choices", "taxonomy", "rating", "number", "datetime", "text")


def parsed(value: Any) -> Any:
    """The list or object that a table's cell spells, or else the value itself."""
    if isinstance(value, str) and value[:1] in ("[", "{") and value[-1] in "]}":
        # numpy prints a list without commas, and Python would join its strings.
        bare = re.fullmatch(r"\[\s*(?:(?:'[^']*'|\"[^\"]*\"|[\d.]+)(?:\s+|(?=\])))+\]", value)
        items = re.findall(r"'[^']*'|\"[^\"]*\"|[\d.]+", value) if bare else None
        with suppress(BadRow):
            return structured(f"[{', '.join(items)}]" if items else value, "")
    return value


def flag(value: Any) -> bool | None:
    """What a cell of a 0/1 column says. None for any other value."""
    return _FLAGS.get(str(value).strip().lower())


def separator_of(values: Iterable[str]) -> str:
    """What stands between several labels in one cell, if anything does.

    "Billing, refunds" and "C#" are one label each. Parts that recur show otherwise.
    """
    values = {value.casefold() for value in values}
    for separator in (";", "|", ", ", ",", "#"):
        joined = [x for value in values if len(x := _split(value, separator)) > 1]
        firsts, later = {x[0] for x in joined}, {part for x in joined for part in x[1:]}
        seen = Counter(part for value in values for part in set(_split(value, separator)))
        recurring = sum(seen[part] > 1 for part in firsts | later)
        stands_alone = bool((firsts | later) & values or firsts & later)
        if separator == ";":
            is_shown = bool(recurring) or any(re.search(r"^[^&]*\w;\w", x) for x in values)
        elif separator == ", ":
            is_shown = stands_alone and 2 * recurring > len(firsts | later)
        elif separator == ",":
            is_decimal = len(later) < 3 and all(part.isdigit() for part in later)
            is_shown = stands_alone and not is_decimal and not any(", " in x for x in values)
        else:
            is_shown = stands_alone
        if is_shown:
            return separator.strip()
    return ""


def _split(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


@dataclass
class Marks:
    """What one row is annotated with."""

    labels: dict[str, list[str]] = field(default_factory=dict)  # by the field that they answer
    spans: list[tuple[int, str, str]] = field(default_factory=list)  # start, field and text
    is_blank: bool = True  # no cell says anything, not even "none"

    def add(self, name: str, value: Any, text: str = "", row: Cells | None = None) -> None:
        """`text` is what offsets count in. `row` may have the names of a 0/1 vector."""
        if is_blank(value := parsed(value)):
            return
        self.is_blank = False
        if isinstance(value, Marks):
            self.labels |= value.labels
            self.spans += value.spans
        elif is_span(value):
            self._add_span(value, text)
        elif isinstance(value, dict):
            self._add_labels(name, _chosen_in(value))
        elif not isinstance(value, list):
            self._add_labels(name, [value])
        elif names := _names_of(value, name, row or {}):
            self._add_labels(name, [x for x, said in zip(names, value, strict=True) if said])
        else:
            for item in value:
                self.add(name, item, text)

    def add_flags(self, cells: Cells) -> None:
        """Each column is a label, which a row has or has not."""
        for name, value in cells.items():
            if not is_blank(value) and flag(value) is None:
                raise BadRow(f'"{name}" is {as_text(value)[:40]}', "Write 0 or 1")
            self.is_blank &= is_blank(value)
        self._add_labels("labels", [name for name, value in cells.items() if flag(value)])

    def _add_labels(self, name: str, labels: Sequence[Any]) -> None:
        if labels:
            self.labels.setdefault(name, []).extend(as_text(label).strip() for label in labels)

    def _add_span(self, span: Any, text: str) -> None:
        if isinstance(span, list):
            span = dict(zip(("start", "end", "label"), span, strict=False))
        if span.get("answer", "accept") != "accept":  # Prodigy's verdict on this span alone
            return
        names = first_of(span, *_SPAN_NAMES) or _chosen_in(span)
        start, copied = _copied(span, text)
        for name in names if isinstance(names, list) else [names]:
            role = f".{span['role']}" if span.get("role") else ""
            self.spans.append((start, f"{as_text(name)}{role}", as_text(copied).strip()))
        for child in span.get("children") or ():
            self.add("", child, text)


def is_span(value: Any) -> bool:
    if isinstance(value, list):
        return [type(item) for item in value[:3]] == [int, int, str]
    if not isinstance(value, dict):
        return False
    is_placed = first_of(value, *_STARTS, "startPos", "startCharIndex", "offset") is not None
    is_copied = isinstance(first_of(value, "text", "value"), str)
    is_named = first_of(value, *_SPAN_NAMES, "choices", "taxonomy") is not None
    return is_named and (is_placed or is_copied)


def _copied(span: Cells, text: str) -> tuple[int, str]:
    """Where a span starts, and its text."""
    start, end = first_of(span, *_STARTS), first_of(span, *_ENDS)
    own = first_of(span, "text") if start is not None else first_of(span, "text", "value")
    if isinstance(own, str) and own.strip():
        return (start if isinstance(start, int) else 0), own
    width, encoding = 4, "utf-32-le"
    with suppress(TypeError, ValueError, OverflowError):
        if start is None:  # Microsoft counts in UTF-16, and LUIS's end is the last character
            start, width, encoding = (
                first_of(span, "startPos", "startCharIndex", "offset"),
                2,
                "utf-16-le",
            )
            last = first_of(span, "endPos", "endCharIndex")
            end = start + span.get("length") if last is None else last + 1
        start, end = int(start), int(end)  # which pandas may have made floats
        units = text.encode(encoding, "surrogatepass")
        if 0 <= start < end <= len(units) // width:
            return start, units[start * width : end * width].decode(encoding)
    raise BadRow(f"the span {as_text(span)[:80]} does not lie in the text")


def _chosen_in(value: Cells) -> list[Any]:
    """The labels in a control of Label Studio, or those that spaCy's `cats` give over a half."""
    if isinstance(value.get("label"), str | int):
        return [value["label"]]
    if len(value) == 1 or not _are_scores(value):
        for control in _CONTROLS:
            if (chosen := value.get(control)) is not None:
                listed = chosen if isinstance(chosen, list) else [chosen]
                return ["/".join(map(str, x)) if isinstance(x, list) else x for x in listed]
    if _are_scores(value):
        return [name for name, score in value.items() if score >= 0.5]
    if isinstance(label := first_of(value, "name", "category"), str | int):
        return [label]
    raise BadRow(f"{as_text(value)[:60]} is no label or span of a known kind")


def _are_scores(value: Cells) -> bool:
    return all(isinstance(score, int | float) and 0 <= score <= 1 for score in value.values())


def _names_of(vector: list[Any], name: str, row: Cells) -> list[str] | None:
    """What the places of a 0/1 vector stand for. None for any other list."""
    if len(vector) < 2 or not all(item in (0, 1) for item in vector):
        return None
    for key, value in row.items():
        names = parsed(value) if re.search("name|class|label|categor", key, re.I) else None
        if isinstance(names, list) and [type(x) for x in names] == [str] * len(vector):
            return names
    if len(set(vector)) == len(vector):  # the labels 0 and 1
        return None
    raise BadRow(
        f'"{name}" is a 0/1 vector, and nothing names its places',
        'List their names in a column "label_names"',
    )


@dataclass(frozen=True)
class Form:
    """How all the answers of one task are written, so that a row with less looks like the rest."""

    fields: Sequence[str] = ()  # those that labels answer
    several: Sequence[str] = ()  # those of them that take a list
    has_spans: bool = False
    separator: str = ""
    blank_is_none: bool = False  # and not a row that nobody has labelled

    @property
    def is_object(self) -> bool:
        return self.has_spans or len(self.fields) > 1

    @property
    def description(self) -> str:
        if self.is_object:
            kinds = ["labels"] * bool(self.fields) + ["spans"] * self.has_spans
            return f"{' and '.join(kinds)}, answered as a JSON object"
        between = f" with {self.separator!r} between them" if self.separator else ""
        blank = " (a blank is none)" if self.blank_is_none else ""
        return f"several labels a row{between}{blank}, answered as a JSON list" * bool(self.several)

    def answer(self, marks: Marks) -> str | None:
        """None for a row without one."""
        if marks.is_blank and not self.blank_is_none:
            return None
        labels = marks.labels
        if len(self.fields) <= 1:  # another file may call the one field otherwise
            labels = {"".join(self.fields): [x for each in labels.values() for x in each]}
        values = {name: self._value(name, labels.get(name, [])) for name in self.fields or [""]}
        if not self.is_object:
            (value,) = values.values()
            return json_text(value) if isinstance(value, list) else value
        named = {"intent" if len(values) == 1 else x: y for x, y in values.items() if y is not None}
        if self.fields and not named and not marks.spans:
            return None
        copies: dict[str, list[str]] = {}
        for _, name, text in sorted(marks.spans, key=lambda span: span[0]) * self.has_spans:
            copies.setdefault(f"{name}_text" if name in named else name, []).append(text)
        return json_text(named | {name: x if x[1:] else x[0] for name, x in copies.items()})

    def _value(self, name: str, labels: list[str]) -> list[str] | str | None:
        if self.separator and name in self.several:
            labels = [part for label in labels for part in _split(label, self.separator)]
        labels = sorted(set(labels), key=lambda label: (label.casefold(), label))
        return labels if name in self.several or labels[1:] else next(iter(labels), None)


def form_of(rows: Iterable[Marks], may_be_unlabelled: bool, may_be_joined: bool) -> Form:
    """`may_be_unlabelled`: an empty list is what the tool writes for a row that nobody saw.

    `may_be_joined`: the labels are a table's cells, each of which may hold several.
    """
    values: dict[str, set[str]] = {}
    most_fields = 0
    several, has_spans, count, blank, empty = set(), False, 0, 0, 0
    for marks in rows:
        count, blank = count + 1, blank + marks.is_blank
        empty += not (marks.is_blank or marks.labels)
        has_spans, most_fields = has_spans or bool(marks.spans), max(most_fields, len(marks.labels))
        for name, labels in marks.labels.items():
            if len(seen := values.setdefault(name, set())) < MOST_LABELS:
                seen.update(labels)
            if len(set(labels)) > 1:
                several.add(name)
    if most_fields == 1 < len(values):  # one field, which was renamed on the way
        values, several = {"label": set().union(*values.values())}, {"label"} if several else set()
    separators = {x: found for x in values if may_be_joined and (found := separator_of(values[x]))}
    if empty and len(values) == 1 and not (has_spans or may_be_unlabelled):
        several |= set(values)
    # Where no row has another way to say "none", a blank says it.
    is_none = may_be_unlabelled or (bool(several or separators) and not empty and 2 * blank < count)
    fields = sorted(values, key=lambda name: name != "intent")
    separator = next(iter(separators.values()), "")
    return Form(
        fields, sorted(several | set(separators)), has_spans, separator, is_none and blank > 0
    )
