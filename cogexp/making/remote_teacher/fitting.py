"""A teacher's reply as a row to learn, in the frame and the spelling of the user's own."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from cogexp.data.examples import Record
from cogexp.data.frames import plain, spellings_in
from cogexp.data.framing import NUMBER, Frame, Number, Row, parsed, request_of
from cogexp.evaluate.tool_calls.calls import find_calls
from cogexp.runtime.asking import asking

Keys = tuple[str, ...]  # a path, without its places in lists

_FENCED = re.compile(r"```(?:[\w-]*\n)?(.*?)```", re.DOTALL)
_AROUND_A_LABEL = " \n\"'`*“”„«»「」.。"


def with_answer(record: Record, reply: str, tools: Collection[str] = ()) -> Record:
    """Calls are taken out of the teacher's format, since the student's template has its own."""
    chat = asking(record)
    known = {*tools, *(tool["function"]["name"] for tool in chat.get("tools", ()))}
    calls = [
        {
            "type": "function",
            "function": {"name": x.name, "arguments": json.dumps(x.arguments, ensure_ascii=False)},
        }
        for x in find_calls(reply, known)
        if x.name in known
    ]
    turn: Record = {"role": "assistant", "content": "" if calls else reply.strip()}
    return chat | {"messages": [*chat["messages"], turn | ({"tool_calls": calls} if calls else {})]}


def calls_of(record: Record) -> list[Record]:
    return [call["function"] for call in record["messages"][-1].get("tool_calls", ())]


def answer_of(record: Record) -> str:
    """With each call as a line of JSON."""
    lines = [
        f'{{"name": {json.dumps(x["name"], ensure_ascii=False)}, "arguments": {x["arguments"]}}}'
        for x in calls_of(record)
    ]
    return "\n".join(lines) or plain(record["messages"][-1]["content"])


class Fitter:
    def __init__(self, frame: Frame, own: Sequence[Record]) -> None:
        self.frame = frame
        self._tools = {call["name"] for record in own for call in calls_of(record)}
        # The frame may know more, from held-out rows.
        rows = list(filter(None, map(frame.read, own)))
        self._texts = {text for row in rows for text in row.texts}
        self._options = {option for row in rows for option in row.chosen}
        paths = [_keys(field.path) for field in frame.fields]
        self._names = spellings_in(Counter(key for keys in paths for key in keys))
        self._copied = {
            paths[at]: field.quoted
            for at, field in enumerate(frame.fields)
            if field.copied and at not in frame.written
        }
        # Each choice's text, with how JSON writes it.
        self.choices: dict[Keys, dict[str, str]] = defaultdict(dict)
        for at, literal in (frame.options[x] for x in sorted(self._options)):
            if literal not in ("[]", "{}"):
                is_quoted = frame.fields[at].path and literal.startswith('"')
                self.choices[paths[at]][json.loads(literal) if is_quoted else literal] = literal
        self._spellings = {keys: spellings_in(Counter(list(x))) for keys, x in self.choices.items()}

    def open_choices(self) -> dict[Keys, dict[str, str]]:
        """Those of the fields that hold nothing else, and have several."""
        free = {*self._copied, *(_keys(self.frame.fields[at].path) for at in self.frame.written)}
        return {keys: x for keys, x in self.choices.items() if len(x) > 1 and keys not in free}

    def fitted(self, record: Record, reply: str) -> Record | None:
        """None where the reply does not fit the frame."""
        row = self._row(record, reply)
        return row and with_answer(record, self.frame.write(row), self._tools)

    def is_right(self, record: Record, reply: str) -> bool:
        """Against the record's own answer. Values that are learnt as text have many wordings."""

        def facts(row: Row) -> Counter[Hashable]:
            texts = [(at, "" if at in self.frame.written else text) for at, text in row.texts]
            return Counter([*row.chosen, *zip(row.tags, row.parts[1::2], strict=True), *texts])

        given, due = self._row(record, reply), self.frame.read(record)
        return bool(given and due and facts(given) == facts(due))

    def _row(self, record: Record, reply: str) -> Row | None:
        answered, request = with_answer(record, plain(reply), self._tools), request_of(record)
        for call in calls_of(answered):
            call["arguments"] = self._spelt(parsed(call["arguments"]), ("arguments",), request)
        if text := answered["messages"][-1]["content"]:
            answered["messages"][-1]["content"] = self._whole(text, request)
        row = self.frame.read(answered)
        return row if row and self._is_known(row) else None

    def _whole(self, text: str, request: str) -> str:
        text = found[1].strip() if (found := _FENCED.search(text)) else text
        if isinstance(value := parsed(text), dict | list):
            return self._spelt(value, (), request)
        label = self._choice(text, ()) or self._choice(text.strip(_AROUND_A_LABEL), ())
        return label or (_as_in(request, text) if () in self._copied else text)

    def _spelt(self, value: Any, keys: Keys, request: str) -> str:
        if isinstance(value, list):
            return f"[{', '.join(self._spelt(item, keys, request) for item in value)}]"
        if isinstance(value, dict):
            named = ((self._names.answer(key), item) for key, item in value.items())
            pairs = (f"{json.dumps(k)}: {self._spelt(x, (*keys, k), request)}" for k, x in named)
            return f"{{{', '.join(pairs)}}}"
        text = value if isinstance(value, str) else json.dumps(value)
        is_copy = keys in self._copied and isinstance(value, str)
        if not (is_copy and text in request) and (literal := self._choice(text, keys)):
            return literal
        if is_copy:
            is_number = NUMBER.fullmatch(text) and not self._copied[keys]
            return text if is_number else json.dumps(_as_in(request, text))
        return text if isinstance(value, Number) else json.dumps(value)

    def _choice(self, text: str, keys: Keys) -> str | None:
        if keys not in self._spellings:
            return None
        choices = self.choices[keys]
        return choices.get(text) or choices.get(self._spellings[keys].answer(text))

    def _is_known(self, row: Row) -> bool:
        """A frame reads an invented choice as text, and an answer that lacks a field as well."""
        frame, lead = self.frame, self.frame.lead_of(row)
        fields = frame.covered([*row.filled, *(frame.options[at][0] for at in row.chosen)])
        # Words that two fields copy are a text in the second.
        texts = (
            x for x in row.texts if x[1] not in row.parts[1::2] or not frame.fields[x[0]].copied
        )
        return (
            all(x[0] in frame.written or x in self._texts for x in texts)
            and self._options.issuperset(row.chosen)
            and lead in frame.allowed
            and frame.required[lead] <= fields <= frame.allowed[lead]
        )


def _keys(path: Sequence[Any]) -> Keys:
    return tuple(step for step in path if isinstance(step, str))


def _as_in(request: str, text: str) -> str:
    found = text not in request and re.search(re.escape(text), request, re.IGNORECASE)
    return found[0] if found else text
