"""The frame of a task's answers: fixed text, choices, and copies of spans of the request.

Every answer is read as plain values at paths, as in JSON. A label is one value at the empty path,
and tool calls are a list of objects. So one reader and one writer serve them all.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from cogexp.core.errors import DataError
from cogexp.core.sequences import common_length
from cogexp.data.examples import Record
from cogexp.data.frames import LABEL_KINDS, are_labels, kind_of, plain
from cogexp.data.records.shapes import system_of

Path = tuple[Any, ...]  # of keys, and of places in lists
ITEM = -1  # in a path: any place in a list of plain values
ABSENT, TEXT = "", "\0"  # options: nothing is written, or a value that is learnt as text
CALL = "<tool_call>\n", "\n</tool_call>"

# Thai, Lao, Burmese, Khmer, kana and Han. A value may begin at any of their signs.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
# Vowel signs, as of Hindi, are part of a word, and no \w.
_MARKS = "".join(x for x in map(chr, range(0x300, 0xE00)) if unicodedata.category(x)[0] == "M")
LETTERS = rf"[^\W\d_{UNSPACED}]+(?:[{_MARKS}]+[^\W\d_{UNSPACED}]*)*"
UNIT = re.compile(rf"{LETTERS}|\d+|\S")  # a copy is made of whole ones
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_INSIDE_A_UNIT = re.compile(rf"(?:[^\W\d_{UNSPACED}]|[{_MARKS}]){{2}}|\d\d")
_FITTING, _MOSTLY, _ALWAYS = 0.95, 0.5, 0.98
_MOST_PATHS, _LONGEST_TEXT, _OFTEN, _NAMED = 512, 40, 3, 6


class NoFrame(DataError):
    """Its message is the reason, as a clause."""


class Number(str):
    """As it was written, since 1.50 is copied as 1.50."""


class Leaf(NamedTuple):
    path: Path
    text: str
    quoted: bool
    is_constant: bool = False  # true, false, null, or an empty list or object

    @property
    def literal(self) -> str:
        return json.dumps(self.text, ensure_ascii=False) if self.quoted else self.text


class Row(NamedTuple):
    """A request and its answer, by the numbers of a frame's fields and options."""

    parts: tuple[str, ...]  # of the request: other words, a copied value, other words, and so on
    tags: tuple[int, ...] = ()  # the field of each copied value
    chosen: tuple[int, ...] = ()  # the options that write something
    texts: tuple[tuple[int, str], ...] = ()  # fields, with values that are learnt as text

    @property
    def request(self) -> str:
        return "".join(self.parts)

    @property
    def filled(self) -> tuple[int, ...]:
        """The field of each value that is spelt out: the copies, and then the texts."""
        return self.tags + tuple(field for field, _ in self.texts) if self.texts else self.tags


@dataclass(frozen=True)
class Field:
    path: Path
    member: str = ""  # in a list of choices, each has a field of its own, which is there or not
    copied: bool = False
    quoted: bool = True  # what is spelt out here is a string

    @property
    def name(self) -> str:
        return ".".join(x for x in self.path if isinstance(x, str)) or "the answer"


class Frame:
    """Raises NoFrame unless nearly all of the `records` fit one."""

    def __init__(self, records: Iterable[Record], labelled: bool = False) -> None:
        records = list(records)
        told = _instructions(records)
        self.calls = any("tool_calls" in record["messages"][-1] for record in records)
        answers = Counter(plain(record["messages"][-1]["content"]) for record in records)
        labelled = not self.calls and kind_of(answers, labelled)[0] in LABEL_KINDS
        is_tight = 2 * sum('": ' in x or '", ' in x for x in answers) < sum(
            '":' in x or '",' in x for x in answers
        )
        self._comma, self._colon = (",", ":") if is_tight else (", ", ": ")
        answered = [x for record in records if (x := self._answered(record))]
        if len(answered) < _FITTING * len(records):
            raise NoFrame("the rows are not one request and one answer each")
        self._classify(answered, labelled, told)
        self._rank(answered)
        placed = [own for pair in answered if (own := self._placed(*pair))]
        if len(placed) < _FITTING * len(records):
            raise NoFrame("their lists repeat choices, or have another order than the request")
        self._tabulate(placed)
        self.pieces = cache(self._pieces)

    def read(self, record: Record) -> Row | None:
        """None where the answer does not fit."""
        placed = (answered := self._answered(record)) and self._placed(*answered)
        if not placed or not all(fact in self._option_of for fact in placed[1]):
            return None
        return placed[0]._replace(chosen=tuple(self._option_of[fact] for fact in placed[1]))

    def write(self, row: Row) -> str:
        values = [*row.parts[1::2], *(text for _, text in row.texts)]
        return "".join(
            x if isinstance(x, str) else self.spelt(row.filled[x], values[x])
            for x in self.pieces(row.filled, row.chosen)
        )

    def spelt(self, field: int, value: str) -> str:
        return json.dumps(value, ensure_ascii=False)[1:-1] if self.fields[field].quoted else value

    def covered(self, fields: Iterable[int]) -> set[int]:
        """These fields, and those that hold them."""
        return {one for field in fields for one in (field, *self._holders[field])}

    def wanted(self, row: Row) -> list[int]:
        """The option of each field that holds no copy and no other field."""
        said = {self.options[option][0]: option for option in row.chosen}
        said |= {field: self._option_of.get((field, TEXT), -1) for field, _ in row.texts}
        hidden = self.covered([*said, *row.tags]) - said.keys()
        options = (said.get(at, x) for at, x in enumerate(self.absences) if at not in hidden)
        return [option for option in options if option >= 0]

    def lead_of(self, row: Row) -> int:
        """The option that decides which fields an answer has, such as a tool's name, or -1."""
        return next((x for x in row.chosen if self.options[x][0] == self.lead), -1)

    def fixed_texts(self) -> list[str]:
        """Every piece that any answer in the frame can have, but for the values that it spells."""
        ranks = {field.path: self._ranks[at] for at, field in enumerate(self.fields)}
        texts = {self._between(path, None) for path in ranks} | {'"' * self.spells}
        literals: dict[Path, list[str]] = defaultdict(list)
        for at, literal in self.options:
            literals[self.fields[at].path] += [literal] * (literal not in (ABSENT, TEXT))
        for at in self._spelt:
            literals[self.fields[at].path].append('"' * self.fields[at].quoted)
        for path, own in literals.items():
            earlier = [x for x in ranks if self.by_appearance or ranks[x] <= ranks[path]]
            earlier = [x for x in earlier if not _holds(x, path) and not _holds(path, x)]
            earlier = [x for x in earlier if x != path or ITEM in path]
            leads = {self._between(before, path) for before in (None, *earlier)}
            texts |= {lead + literal for lead in leads for literal in own}
        return sorted(texts - {""})

    @property
    def copies(self) -> bool:
        return any(field.copied for field in self.fields)

    @property
    def spells(self) -> bool:
        """Whether answers have more than fixed text and choices."""
        return bool(self._spelt)

    def names(self, fields: Iterable[int]) -> list[str]:
        return _some(list(dict.fromkeys(self.fields[at].name for at in fields)))

    def __str__(self) -> str:
        counts = Counter(
            self.fields[at].path for at, x in self.options if x not in (ABSENT, TEXT, "[]", "{}")
        )
        fields = {field.path: field for field in self.fields}
        parts = [
            f"{fields[path].name} is {'any' if ITEM in path else 'one'} of {count:,} choices"
            for path, count in counts.items()
            if count > 1 and not fields[path].copied
        ]
        parts = _some(list(dict.fromkeys(parts)))
        if copied := self.names(at for at, field in enumerate(self.fields) if field.copied):
            parts.append(f"copied from the request: {', '.join(copied)}")
        if self.written:
            parts.append(f"learnt as text: {', '.join(self.names(self.written))}")
        return "tool calls, in which " * self.calls + ("; ".join(parts) or "one fixed text")

    def _answered(self, record: Record) -> tuple[str, list[Leaf]] | None:
        turns = [turn for turn in record["messages"] if turn["role"] != "system"]
        if [turn["role"] for turn in turns] != ["user", "assistant"]:
            return None
        text, calls = turns[1]["content"].strip(), turns[1].get("tool_calls")
        if "reasoning_content" in turns[1] or plain(text) != text or (calls and text):
            return None
        value: Any = text
        if calls:
            functions = [call["function"] for call in calls]
            value = [{"name": x["name"], "arguments": parsed(x["arguments"])} for x in functions]
        elif not self.calls and isinstance(whole := parsed(text), dict | list):
            value = whole
        return turns[0]["content"], list(_leaves(value, ()))

    def _classify(
        self, answered: Sequence[tuple[str, list[Leaf]]], labelled: bool, told: str
    ) -> None:
        values: dict[Path, list[tuple[Leaf, list[int]]]] = defaultdict(list)
        self._contexts = Counter[tuple[Path, int, str]]()
        for request, leaves in answered:
            for leaf in leaves:
                values[leaf.path].append((leaf, places := _places(request, leaf)))
                if len(places) == 1:
                    self._contexts.update(_around(request, places[0], leaf))
        steps = {(x[:at], isinstance(x[at], str)) for x in values for at in range(len(x))}
        if len(values) > _MOST_PATHS or len(steps) > len({prefix for prefix, _ in steps}):
            raise NoFrame("their keys and lists differ too much from row to row")
        for path in [x[:-1] for x in values if ITEM in x] + [()]:
            values.setdefault(path, [])
        self.fields: list[Field] = []
        self._choices: set[tuple[Path, str]] = set()
        for path, found in values.items():
            found = [(leaf, places) for leaf, places in found if not leaf.is_constant]
            counts = Counter(leaf.literal for leaf, _ in found)
            share = sum(bool(places) for _, places in found) / max(len(found), 1)
            is_listed = all(re.search(rf"\b{re.escape(x.text)}\b", told) for x, _ in found)
            repeats = are_labels(counts.elements()) or len(counts) == 1
            is_choice = labelled or (bool(found) and is_listed) or (repeats and share < _ALWAYS)
            quoted = 2 * sum(leaf.quoted for leaf, _ in found) > len(found)
            # Numbers that are mostly in the request are copies, however few of them there are.
            is_choice &= labelled or share < _MOSTLY or not all(map(NUMBER.fullmatch, counts))
            if is_choice and ITEM in path:
                self.fields += [Field(path, literal) for literal in sorted(counts)]
            else:
                self.fields.append(Field(path, "", not is_choice and share >= _MOSTLY, quoted))
            missed = Counter(leaf.literal for leaf, places in found if not places)
            often = [x for x, n in missed.items() if n >= _OFTEN and share >= _MOSTLY]
            self._choices |= {
                (path, x) for x in (counts if is_choice else often * (ITEM not in path))
            }
        self._field_of = {(x.path, x.member): at for at, x in enumerate(self.fields)}
        above = [(at, x.path) for at, x in enumerate(self.fields) if not x.member]
        self._holders = [[at for at, x in above if _holds(x, field.path)] for field in self.fields]

    def _rank(self, answered: Sequence[tuple[str, list[Leaf]]]) -> None:
        """An order of keys and members that goes against as few of the answers as may be."""

        def steps(path: Path, member: str) -> tuple[Any, ...]:
            return (*path[:-1], (member,)) if member else path

        follows: dict[tuple[Any, ...], Counter[tuple[Any, ...]]] = defaultdict(Counter)
        for _, leaves in answered:
            own = [steps(x.path, x.literal * ((x.path, "") not in self._field_of)) for x in leaves]
            for first, second in pairwise(own):
                if first != second:
                    end = common_length(first, second) + 1
                    follows[first[:end]][second[:end]] += 1
        paths = [steps(field.path, field.member) for field in self.fields]
        waiting = dict.fromkeys((x[: at + 1] for x in paths for at in range(len(x))), 0)
        for later in follows.values():
            for node, count in later.items():
                waiting[node] += count
        place: dict[tuple[Any, ...], int] = {}
        while waiting:
            node = min(waiting, key=waiting.__getitem__)
            place[node] = len(place)
            del waiting[node]
            for other in follows[node].keys() & waiting.keys():
                waiting[other] -= follows[node][other]
        self._ranks = [tuple(place[x[: at + 1]] for at in range(len(x))) for x in paths]

    def _placed(
        self, request: str, leaves: list[Leaf]
    ) -> tuple[Row, list[tuple[int, str]], list[int]] | None:
        """The row but for its choices, those, and where in the request each copy begins."""
        facts, texts, wanted = [], [], []
        for order, leaf in enumerate(leaves):
            own = self._field_of.get((leaf.path, ""))
            if (at := self._field_of.get((leaf.path, leaf.literal), own)) is None:
                return None
            field = self.fields[at]
            if field.copied and field.quoted == leaf.quoted and (free := _places(request, leaf)):
                wanted.append((order, at, leaf, free))
            elif leaf.is_constant or (leaf.path, leaf.literal) in self._choices:
                facts.append((at, leaf.literal))
            elif field.quoted == leaf.quoted:
                texts.append((at, leaf.text))
            else:
                return None
        spans: list[tuple[int, int, int, int]] = []
        for order, at, leaf, places in sorted(wanted, key=lambda x: (len(x[3]), -len(x[2].text))):
            size = len(leaf.text)
            free = [x for x in places if all(x + size <= a or b <= x for a, b, *_ in spans)]
            if free[1:]:  # by the words that stand beside this field's values in other rows
                free.sort(
                    key=lambda x: -sum(self._contexts[y] ** 0.5 for y in _around(request, x, leaf))
                )
            if free:
                spans.append((free[0], free[0] + size, at, order))
            else:
                texts.append((at, leaf.text))
        spans.sort()
        in_lists = sorted(
            (x[2:] for x in spans if ITEM in self.fields[x[2]].path), key=lambda x: x[0]
        )
        if in_lists != sorted(in_lists) or len(set(facts)) < len(facts):
            return None
        parts = cut(request, [span[:2] for span in spans])
        row = Row(parts, tuple(span[2] for span in spans), (), tuple(texts))
        return row, [fact for fact in facts if fact[1]], [span[3] for span in spans]

    def _tabulate(self, placed: Sequence[tuple[Row, list[tuple[int, str]], list[int]]]) -> None:
        """The options of each field, and which fields go with which."""
        seen, covered, lengths = Counter[tuple[int, str]](), Counter[int](), defaultdict(list)
        ranked = appearing = 0
        for row, facts, order in placed:
            seen.update([*facts, *((field, TEXT) for field, _ in row.texts)])
            covered.update(self.covered([*row.filled, *(field for field, _ in facts)]))
            for field, text in row.texts:
                lengths[field].append(len(text))
            ranks = [self._ranks[tag] for _, tag in sorted(zip(order, row.tags, strict=True))]
            ranked, appearing = (
                ranked + (ranks == sorted(ranks)),
                appearing + (order == sorted(order)),
            )
        self.by_appearance = appearing > ranked
        # The fields whose values are often neither a choice nor a copy.
        self.written = [at for at, x in lengths.items() if len(x) > (1 - _FITTING) * len(placed)]
        for at in self.written:
            if not self.fields[at].path or sum(lengths[at]) > _LONGEST_TEXT * len(lengths[at]):
                raise NoFrame(f"{self.fields[at].name} is free text")
        self._spelt = {at for at, field in enumerate(self.fields) if field.copied} | lengths.keys()
        options = set(seen) | {(at, ABSENT) for at, x in enumerate(self.fields) if x.member}
        options |= {(at, ABSENT) for at in range(len(self.fields)) if covered[at] < len(placed)}
        for at in set(range(len(self.fields))) - {at for at, _ in options}:
            inner = [
                x.path[len(self.fields[at].path)]
                for x in self.fields
                if _holds(self.fields[at].path, x.path)
            ]
            options.add((at, ABSENT if not inner else "{}" if isinstance(inner[0], str) else "[]"))
        self.options = sorted(options)
        self._option_of = {option: at for at, option in enumerate(self.options)}
        self.absences = [self._option_of.get((at, ABSENT), -1) for at in range(len(self.fields))]
        values = Counter(at for at, literal in seen if literal != TEXT)
        leads = [
            at
            for at, field in enumerate(self.fields)
            if values[at] > 1 and field.path and not field.copied and 2 * covered[at] > len(placed)
        ]
        self.lead = min(leads, key=self._ranks.__getitem__, default=-1)
        self.allowed: dict[int, set[int]] = {}
        self.required: dict[int, set[int]] = {}
        members = {at for at, field in enumerate(self.fields) if field.member}
        for row, facts, _ in placed:
            lead = next((self._option_of[x] for x in facts if x[0] == self.lead), -1)
            own = self.covered([*row.filled, *(field for field, _ in facts)])
            self.allowed.setdefault(lead, set(members)).update(own)
            self.required.setdefault(lead, own - members).intersection_update(own)

    def _pieces(self, filled: tuple[int, ...], chosen: tuple[int, ...]) -> tuple[str | int, ...]:
        """An answer's fixed texts, each with its choice, and the numbers of the values between."""
        facts: list[tuple[int, str | int]] = [(field, at) for at, field in enumerate(filled)]
        facts += [x for at in chosen if (x := self.options[at])[0] not in filled and x[1] != TEXT]
        holding = {at for field, _ in facts for at in self._holders[field]}

        def order(fact: tuple[int, str | int]) -> tuple[int, ...]:
            rank, value = self._ranks[fact[0]], fact[1]
            if self.by_appearance and isinstance(value, int):
                return *rank[:-1], 2**30 + value
            return rank

        pieces: list[str | int] = []
        before = None
        for at, value in sorted((x for x in facts if x[0] not in holding), key=order):
            field = self.fields[at]
            lead, quote, before = self._between(before, field.path), '"' * field.quoted, field.path
            pieces += [lead + value] if isinstance(value, str) else [lead + quote, value, quote]
        return tuple(x for x in (*pieces, self._between(before, None)) if x != "")

    def _between(self, before: Path | None, path: Path | None) -> str:
        """The text from the end of one value to the start of the next."""

        def bracket(steps: Path, depth: int, side: int) -> str:
            if self.calls and not depth:
                return CALL[side]
            return ("{}" if isinstance(steps[depth], str) else "[]")[side]

        def key(step: str | int) -> str:
            return (
                json.dumps(step, ensure_ascii=False) + self._colon if isinstance(step, str) else ""
            )

        depth, middle = 0, ""
        if before and path:
            depth = common_length(before[:-1], path[:-1]) + 1
            comma = f"{CALL[1]}\n{CALL[0]}" if self.calls and depth == 1 else self._comma
            middle = comma + key(path[depth - 1])
        before, path = before or (), path or ()
        closings = [bracket(before, at, 1) for at in reversed(range(depth, len(before)))]
        openings = [bracket(path, at, 0) + key(path[at]) for at in range(depth, len(path))]
        return "".join([*closings, middle, *openings])


def request_of(record: Record) -> str:
    return next((x["content"] for x in reversed(record["messages"]) if x["role"] == "user"), "")


def cut(request: str, spans: Iterable[tuple[int, int]]) -> tuple[str, ...]:
    edges = [0, *(edge for span in spans for edge in span), len(request)]
    return tuple(request[start:end] for start, end in pairwise(edges))


def _instructions(records: Sequence[Record]) -> str:
    """The system prompt and the tools, which all rows must share, since they are not read."""
    if not records or any("messages" not in record or "rejected" in record for record in records):
        raise NoFrame("the rows are not one request and one answer each")
    told = [(system_of(record["messages"]), record.get("tools")) for record in records]
    if any(own != told[0] for own in told):
        raise NoFrame("the rows differ in their system prompts or their tools")
    return told[0][0] + json.dumps(told[0][1] or "", ensure_ascii=False)


def parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_int=Number, parse_float=Number)
    except (ValueError, RecursionError):
        return None


def _leaves(value: Any, path: Path) -> Iterator[Leaf]:
    if isinstance(value, str):
        yield Leaf(path, value, bool(path) and not isinstance(value, Number), not value)
    elif not value or not isinstance(value, dict | list):
        yield Leaf(path, json.dumps(value), False, True)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    else:
        for at, item in enumerate(value):
            yield from _leaves(item, (*path, ITEM if isinstance(item, str) else at))


def _holds(outer: Path, inner: Path) -> bool:
    return len(outer) < len(inner) and inner[: len(outer)] == outer


def _places(request: str, leaf: Leaf) -> list[int]:
    """Where the request has the value, and not as a part of a longer word or number."""
    places: list[int] = []
    at = -1
    while not leaf.is_constant and (at := request.find(leaf.text, at + 1)) >= 0:
        pairs = (request[max(edge - 1, 0) : edge + 1] for edge in (at, at + len(leaf.text)))
        if not any(_INSIDE_A_UNIT.fullmatch(pair) for pair in pairs):
            places.append(at)
    return places


def _around(request: str, start: int, leaf: Leaf) -> list[tuple[Path, int, str]]:
    end = start + len(leaf.text)
    before, after = (
        ["0" if x.isdigit() else x for x in UNIT.findall(text.lower())]
        for text in (request[max(start - 24, 0) : start], request[end : end + 24])
    )
    sides = before[-1:], before[-2:], after[:1], after[:2]
    return [(leaf.path, side, " ".join(units)) for side, units in enumerate(sides)]


def _some(names: list[str]) -> list[str]:
    return names[:_NAMED] + [f"and {len(names) - _NAMED:,} more"] * (len(names) > _NAMED)
