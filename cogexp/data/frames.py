"""The form that a task's answers have: a label, several labels, JSON, a number or text."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from cogexp.runtime.chat.renderer import without_thoughts

LABEL_KINDS = ("label", "labels")
_MOST = 0.9  # a few odd answers do not change the kind
_MOST_LABELS, _LONGEST_LABEL, _FEW_NUMBERS = 5000, 100, 12
_SHORT_WORDS = 5
_MERGES_SHOWN = 5

_GROUP_MARKS = " '’\xa0\u202f"
_DIGITS = re.compile(
    rf"(?:(?<![\w.)])[-−])?(?:\d+(?:[.,]\d+|[{_GROUP_MARKS}]\d{{3}}(?!\d))*|(?<![\w.])\.\d+)"
)
# By decimal mark: the sign, the whole part and the decimals. India groups digits in twos.
_WRITTEN = {
    mark: re.compile(
        rf"([-−]?)([1-9]\d{{0,2}}(?:(?:,\d\d)*[{other}{_GROUP_MARKS}]\d{{3}})+|\d*)(?:[{mark}](\d+))?"
    )
    for mark, other in (".,", ",.")
}
# Not between two digits, where 1-2 is not 12, and not where a hyphen is a minus: A-, level -1.
_SPACING = re.compile(r"(?<=[^\W\d_])(?:[\s_]+|-)(?=[^\W_])|(?<=\d)(?:[\s_]+|-)(?=[^\W\d_])")


def plain(reply: str, ended: bool = True) -> str:
    """Without thoughts, and without the space around it."""
    return without_thoughts(reply, ended).strip()


def are_labels(answers: Iterable[Hashable], labelled: bool = False) -> bool:
    """Whether each is a class: a column's name says so, or few of them come up often."""
    if labelled:
        return True
    counts = Counter(answers)
    rows, lone = counts.total(), sum(count == 1 for count in counts.values())
    return 2 <= len(counts) <= rows / 2 and lone <= rows / 10


def kind_of(answers: Counter[str], labelled: bool) -> tuple[str, str]:
    """The name of the scorer that suits these answers, and why."""

    def mostly(holds: Callable[[str], Any]) -> bool:
        return sum(n for text, n in answers.items() if holds(text)) >= _MOST * answers.total()

    def classes(texts: Counter[str]) -> int:
        if not 0 < max(map(len, texts), default=0) <= _LONGEST_LABEL:
            return 0
        merged: Counter[str] = Counter()
        for text, count in texts.items():
            merged[_identity(text)] += count
        return len(merged) * (len(merged) <= _MOST_LABELS and are_labels(merged, labelled))

    if mostly(_is_a_set) and (count := classes(label_counts(answers))):
        return "labels", f"the answers are lists from {count:,} labels"
    if mostly(lambda text: isinstance(_json(text), dict | list)):
        return "json", "the answers are JSON"
    count, numeric = classes(answers), mostly(_ends_in_a_number)
    if count and (labelled or not numeric or count <= _FEW_NUMBERS):
        return "label", f"the answers are {count:,} labels"
    if numeric:
        return "number", "the answers end in a number"
    if mostly(lambda text: len(text.split()) <= _SHORT_WORDS and len(text) <= _LONGEST_LABEL):
        return "exact", "the answers are a few words each"
    return "text", "the answers are free text"


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def listed_labels(text: str) -> list[str] | None:
    """Those of a JSON list of strings."""
    value = _json(text)
    return value if isinstance(value, list) and all(isinstance(x, str) for x in value) else None


def _is_a_set(text: str) -> bool:
    """Where items repeat, as the tags of a sentence's words do, their order matters."""
    labels = listed_labels(text)
    return labels is not None and len(set(labels)) == len(labels)


def labels_in(answer: str) -> list[str]:
    labels = listed_labels(answer)
    return [answer] if labels is None else labels


def label_counts(answers: Counter[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for answer, count in answers.items():
        counts.update(dict.fromkeys(labels_in(answer), count))
    return counts


def without_zero_decimals(label: str) -> str:
    """A table with an empty cell writes the label 1 as 1.0."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def _identity(label: str) -> str:
    return without_zero_decimals(" ".join(_SPACING.sub("", label).casefold().split()))


def text_answer(record: dict[str, Any]) -> str | None:
    """A chat's last turn, where that is an answer in words and no tool is on offer."""
    last = record.get("messages", [{}])[-1]
    is_text = last.get("role") == "assistant" and not ("tools" in record or "tool_calls" in last)
    return plain(last["content"]) if is_text else None


@dataclass(frozen=True)
class Spellings:
    """One spelling for the labels that differ only in case or spacing."""

    usual: dict[str, str]  # by what the spellings of a label have in common
    merged: dict[str, str]  # each other spelling that was met, with the usual one

    def answer(self, text: str) -> str:
        labels = labels_in(text)
        usual = [self.usual.get(_identity(label), label) for label in labels]
        if usual == labels:
            return text
        if labels == [text]:
            return usual[0]
        return json.dumps(list(dict.fromkeys(usual)), ensure_ascii=False)

    def record(self, record: dict[str, Any]) -> dict[str, Any]:
        # A pair may prefer one spelling to another.
        if not (text := text_answer(record)) or "rejected" in record:
            return record
        *asked, last = record["messages"]
        before, _, after = last["content"].rpartition(text)
        content = before + self.answer(text) + after
        return record | {"messages": [*asked, last | {"content": content}]}

    def lines(self) -> list[str]:
        """What was merged, for the user."""
        others = defaultdict(list)
        for other, usual in sorted(self.merged.items()):
            others[usual].append(repr(other))
        merges = [f"{' and '.join(names)} into {usual!r}" for usual, names in others.items()]
        if len(merges) > _MERGES_SHOWN:
            merges[_MERGES_SHOWN:] = [f"and so for {len(merges) - _MERGES_SHOWN:,} more labels"]
        return [f"  Spellings of one label are merged: {'; '.join(merges)}."] if merges else []


def spellings_in(*parts: Counter[str]) -> Spellings:
    """Each label's commonest spelling, in the first of these counts of answers that has it."""
    usual: dict[str, str] = {}
    merged = {}
    for counts in map(label_counts, parts):
        for label, _ in sorted(counts.items(), key=lambda x: (-x[1], len(x[0]), x[0])):
            if (first := usual.setdefault(_identity(label), label)) != label:
                merged[label] = first
    return Spellings(usual, merged)


def spellings_of(records: Iterable[dict[str, Any]], labelled: bool) -> Spellings:
    """For rows that are read outside a run. It merges nothing unless their answers are labels."""
    answers = Counter(filter(None, map(text_answer, records)))
    has_labels = answers and kind_of(answers, labelled)[0] in LABEL_KINDS
    return spellings_in(answers) if has_labels else spellings_in()


def last_number(text: str, decimal_mark: str = ".") -> Decimal | None:
    """`decimal_mark` settles only what can be read both ways, such as 1,250."""
    if not (found := _DIGITS.findall(text)):
        return None
    written = _WRITTEN[decimal_mark].fullmatch(found[-1]) or _as_number(found[-1])
    if written is None:  # several numbers, as in 1,2,3
        return Decimal(re.findall(r"\d+(?:\.\d+)?", found[-1])[-1])
    sign, whole, decimals = written.groups("")
    return Decimal(sign.replace("−", "-") + re.sub(r"\D", "", whole) + "." + decimals)


def decimal_mark_of(answers: Iterable[str]) -> str:
    """The one that reads more of these answers' last numbers."""
    numbers = [number for text in answers for number in _DIGITS.findall(text)[-1:]]
    return max(_WRITTEN, key=lambda mark: sum(bool(_WRITTEN[mark].fullmatch(x)) for x in numbers))


def _as_number(digits: str) -> re.Match[str] | None:
    return _WRITTEN["."].fullmatch(digits) or _WRITTEN[","].fullmatch(digits)


def _ends_in_a_number(text: str) -> bool:
    """A date or a code does too, but its last digits are not the answer."""
    word = "".join(text.rstrip(" €").split()[-1:]).strip("$€£%*(){}")
    word = word.removeprefix("\\boxed{").rstrip(".!}$")
    return bool(_DIGITS.fullmatch(word) and _as_number(word))
