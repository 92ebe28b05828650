"""What a teacher is sent: a request with its examples, or a call for new requests."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import heapify, heapreplace
from random import Random
from typing import Any

import numpy as np

from cogexp.core.store import fingerprint
from cogexp.data.examples import Record, sample_indices
from cogexp.data.frames import plain
from cogexp.data.framing import Frame, request_of
from cogexp.data.records.shapes import system_of
from cogexp.making.remote_teacher.fitting import Fitter, answer_of, calls_of
from cogexp.runtime.asking import Chat, asking

WRITTEN_AT_ONCE = 8
_EXAMPLES, _EXAMPLE_CHARACTERS = 16, 6000
_ROWS_SEARCHED, _CHARACTERS_COMPARED, _REQUESTS_AT_ONCE = 10_000, 1000, 500
_SEEDS, _MOST_LISTED = 6, 500
_LIST_ITEM = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+\"?(.+?)\"?\s*$", re.MULTILINE)


class Examples:
    """The rows that a teacher may be shown."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.digests = set(map(fingerprint, records))
        single = [x for x in records if [y["role"] for y in _turns(x)] == ["user", "assistant"]]
        self._rows = [single[at] for at in sample_indices(len(single), _ROWS_SEARCHED)]

    def nearest(self, records: Sequence[Record]) -> Iterator[list[Record]]:
        """For each, rows with its system prompt and tools that ask another thing. Nearest first."""
        if not self._rows:
            yield from ([] for _ in records)
            return
        vectorizer, known, settings = self._index
        for start in range(0, len(records), _REQUESTS_AT_ONCE):
            part = records[start : start + _REQUESTS_AT_ONCE]
            likeness = (vectorizer.transform(map(_compared, part)) @ known.T).toarray()
            for record, own in zip(part, likeness, strict=True):
                order, asked = np.argsort(-own, kind="stable"), question_of(record)
                rows = (self._rows[at] for at in order[settings[order] == _setting(record)])
                yield _few((row for row in rows if question_of(row) != asked), _EXAMPLES)

    @cached_property
    def _index(self) -> tuple[Any, Any, Any]:
        from sklearn.feature_extraction.text import TfidfVectorizer  # which takes a second

        # Letters, since some scripts have no spaces.
        vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True)
        known = vectorizer.fit_transform(map(_compared, self._rows))
        return vectorizer, known, np.array(list(map(_setting, self._rows)))


def question_of(record: Record) -> str:
    """The same for rows that ask the same, whatever their case, spacing and last mark."""
    turns = (" ".join(x["content"].casefold().split()) for x in asking(record)["messages"])
    return fingerprint([[text.rstrip(".?!。？！ ") for text in turns], record.get("tools")])


def _turns(record: Record) -> list[Record]:
    return record["messages"][record["messages"][0]["role"] == "system" :]


def _setting(record: Record) -> str:
    return fingerprint([system_of(record["messages"]), record.get("tools")])


def _compared(record: Record) -> str:
    return request_of(record)[:_CHARACTERS_COMPARED]


def _few(rows: Iterator[Record], most: int) -> list[Record]:
    """At least one, and no more than a small context holds."""
    taken: list[Record] = []
    characters = 0
    for row in rows:
        characters += len(request_of(row)) + len(answer_of(row))
        if taken and (len(taken) == most or characters > _EXAMPLE_CHARACTERS):
            break
        taken.append(row)
    return taken


def instructions(record: Record, fitter: Fitter | None) -> str:
    """The row's system prompt, and the choices that neither it nor the tools list."""
    lines = [system_of(record["messages"])]
    if fitter:
        told = lines[0] + json.dumps(record.get("tools", ""), ensure_ascii=False)
        lines.append("Answer in the form of the examples, and say nothing else.")
        for keys, choices in fitter.open_choices().items():
            if len(choices) <= _MOST_LISTED and not all(_names(told, x) for x in choices):
                name = ".".join(keys) or "the answer"
                lines.append(f"The choices for {name}: {'; '.join(choices.values())}")
    return "\n\n".join(filter(None, lines))


def _names(text: str, choice: str) -> bool:
    return choice in text and bool(re.search(rf"(?<!\w){re.escape(choice)}(?!\w)", text))


def answering(record: Record, examples: Sequence[Record], fitter: Fitter | None) -> Chat:
    system, turns = instructions(record, fitter), [_sent(x) for x in _turns(asking(record))]
    pairs = [(request_of(row), answer_of(row)) for row in reversed(examples)]
    # As earlier turns, a call would need its result, and a chat would seem to go on from them.
    if pairs and (len(turns) > 1 or any(map(calls_of, examples))):
        shown = "\n\n".join(f"Request: {_json(asked)}\nAnswer: {said}" for asked, said in pairs)
        system, pairs = f"{system}\n\nExamples:\n\n{shown}".lstrip(), []
    messages = [{"role": "system", "content": system}] * bool(system)
    for asked, said in pairs:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
    return {"messages": messages + turns} | ({"tools": x} if (x := record.get("tools")) else {})


def _sent(turn: Record) -> Record:
    """Servers refuse keys that they do not know, such as a turn's weight."""
    return {
        key: turn[key] for key in ("role", "content", "tool_calls", "tool_call_id") if key in turn
    }


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass
class Topic:
    """Rows of which more are wanted."""

    choice: str  # that their answers share, in words, or nothing
    rows: list[Record]
    wanted: int = 0

    def key(self, number: int) -> list[Any]:
        return ["write", _setting(self.rows[0]), self.choice, number]

    def seeds(self, number: int) -> list[Record]:
        return _few(iter(Random(number).sample(self.rows, min(len(self.rows), _SEEDS))), _SEEDS)

    def writing(self, number: int, seeds: Sequence[Record]) -> Chat:
        system, tools = system_of(self.rows[0]["messages"]), self.rows[0].get("tools")
        parts = [
            "People send requests to an assistant.",
            system and f"Its instructions, which are not for you: {_json(system)}",
            tools and f"Its tools: {_json(tools)}",
            f"Some requests{self.choice and f' for which {self.choice}'}:",
            _json(list(map(request_of, seeds))),
            f"Write {WRITTEN_AT_ONCE} new requests of that kind, in the same language. Vary the "
            f"wording, the length and the details. This is set {number + 1}, so avoid the obvious "
            "ones. Reply with a JSON list of strings, and nothing else.",
        ]
        content = "\n\n".join(filter(None, parts))
        return {"messages": [{"role": "user", "content": content}], "temperature": 1}

    def asked(self, request: str) -> Record:
        first = self.rows[0]
        system = first["messages"][: -len(_turns(first))]
        tools = {"tools": first["tools"]} if "tools" in first else {}
        return {"messages": [*system, {"role": "user", "content": request}]} | tools


def topics_of(records: Sequence[Record], frame: Frame | None, count: int) -> list[Topic]:
    """A row stands for its rarest choice, and each new one goes where there are fewest."""
    chosen = [row.chosen if frame and (row := frame.read(x)) else () for x in records]
    counts = Counter(option for own in chosen for option in own)
    groups: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for record, own in zip(records, chosen, strict=True):
        choice = ""
        if frame and own:
            field, literal = frame.options[min(own, key=counts.__getitem__)]
            choice = f"{frame.fields[field].name} is {literal}"
        groups[choice, _setting(record)].append(record)
    topics = [Topic(choice, rows) for (choice, _), rows in sorted(groups.items())]
    heapify(sizes := [(len(topic.rows), at) for at, topic in enumerate(topics)])
    for _ in range(count):
        size, at = sizes[0]
        topics[at].wanted += 1
        heapreplace(sizes, (size + 1, at))
    return [topic for topic in topics if topic.wanted]


def requests_written(reply: str) -> list[str]:
    """Those of a JSON list, or of the list in words that a small model gives for one."""
    text = plain(reply)
    try:
        listed = json.loads(text[text.find("[") : text.rfind("]") + 1])
    except (ValueError, RecursionError):
        listed = _LIST_ITEM.findall(text)
    return [x.strip() for x in listed if isinstance(x, str) and x.strip()]
