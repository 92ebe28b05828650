"""Turning a row of any known shape into a record: plain text, or a chat."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cogexp.data.examples import Record
from cogexp.data.read.rows import BadRow, as_text, first_of, is_blank, simplify, structured
from cogexp.data.records.calls import read_tools
from cogexp.data.records.chats import (
    are_parts,
    as_turns,
    check_chat,
    check_questions,
    is_turn,
    read_parts,
    read_turns,
    text_of,
)
from cogexp.data.records.columns import Layout, UnknownShape, allows, cell, has_some, recognise

Cells = Mapping[str, Any]
_DEEPEST = 3


def to_record(
    cells: Cells, layout: Layout, needs_answer: bool = True, may_be_empty: bool = False
) -> Record:
    """In preference data the chosen answer ends `messages`, and `rejected` is the other ending."""
    row = _Cells(cells, layout, may_be_empty)
    if layout.shape == "text":
        if isinstance(text := row.required("text"), dict | list):
            raise BadRow(f'"{layout.columns["text"]}" is a list or an object, not text')
        return {"text": as_text(text)}
    asked = _chat(row) if layout.shape == "chat" else _question(row)
    ends_in_an_answer = layout.shape == "chat" and asked[-1]["role"] == "assistant"
    output = (
        row.required("output") if needs_answer and layout.shape != "chat" else row.get("output")
    )
    messages = asked if output is None or ends_in_an_answer else _answered(asked, output)
    record = {"messages": _with_system(messages, row.get("system"))}
    if (rejected := row.get("rejected")) is not None:
        record |= _pair(record["messages"], rejected)
    if needs_answer:
        check_chat(record["messages"])
    if not may_be_empty:
        check_questions(record["messages"])
    if tools := row.listed("tools", read_tools):
        record["tools"] = tools
    return record


def lacks_answer(record: Record) -> bool:
    return "messages" in record and record["messages"][-1]["role"] != "assistant"


def system_of(messages: list[Record]) -> str:
    """The system prompt that opens a chat, or an empty text."""
    return str(messages[0].get("content")) if messages[0]["role"] == "system" else ""


def is_kept(cells: Mapping[str, Any], layout: Layout) -> bool:
    """False for a row that says it is not to be trained."""
    for column in layout.flags:
        value = cell(cells, column)
        try:
            if not is_blank(value) and not allows(column, value):
                return False
        except BadRow as error:
            remedy = f"{error.remedy}, ignore the column with +data.columns.keep=''"
            raise BadRow(str(error), remedy) from error
    return True


@dataclass(frozen=True)
class _Cells:
    cells: Mapping[str, Any]
    layout: Layout
    may_be_empty: bool

    def get(self, role: str) -> Any:
        if role not in self.layout.columns:
            return None
        column, parts = self.layout.columns[role], self.layout.joined.get(role, ())
        value = cell(self.cells, column)
        if len(parts) > 1 and column not in self.cells:
            texts = (_text(cell(self.cells, part)) for part in parts)
            value = "\n\n".join(text for text in texts if text.strip())
        return None if is_blank(value) else value

    def required(self, role: str) -> Any:
        if (value := self.get(role)) is None:
            column = self.layout.columns[role]
            there = has_some(column, self.cells)
            if self.may_be_empty and (there or all(map(is_blank, self.cells.values()))):
                return [{"role": "user", "content": ""}] if role == "messages" else ""
            raise BadRow(f'"{column}" is {"empty" if there else "missing"}', "Fill it in")
        return value

    def listed(self, role: str, read: Callable[[Any], list[Record]]) -> list[Record]:
        if (value := self.get(role)) is None:
            return []
        try:
            return read(structured(value, self.layout.columns[role]))
        except BadRow as error:
            remedy = f"{error.remedy}, ignore the column with +data.columns.{role}=''"
            raise BadRow(str(error), remedy) from error


def _chat(row: _Cells) -> list[Record]:
    name, turns = row.layout.columns["messages"], row.required("messages")
    messages = read_turns(as_turns(turns) or structured(turns, name), name)
    if not messages:
        raise BadRow(f'"{name}" holds no turn with any text', "Fill it in")
    return messages


def _question(row: _Cells) -> list[Record]:
    # Alpaca-style files may ask in `input` alone. A context alone asks nothing.
    context = row.get("input")
    input_can_ask = context and simplify(row.layout.columns["input"]) == "input"
    instruction = row.get("instruction") if input_can_ask else row.required("instruction")
    history = row.listed("history", _history)
    if turns := as_turns(instruction):
        if context is not None:
            raise BadRow("the instruction is a chat, so the input has no place", "Merge them")
        return [*history, *_untrained(read_turns(turns, "instruction"))]
    parts = [_text(part) for part in (instruction, context) if part not in (None, "")]
    return [*history, {"role": "user", "content": "\n\n".join(parts)}]


def _answered(asked: list[Record], output: Any) -> list[Record]:
    """An answer that is a whole chat repeats the question, or stands in for it."""
    answer = _answer(output)
    opens_a_chat = answer[0]["role"] != "assistant" and any(x["role"] == "user" for x in answer)
    if not opens_a_chat:
        return [*asked, *answer]
    system = [x for x in asked[:1] if x["role"] == "system" and answer[0]["role"] != "system"]
    return [*system, *answer]


def _answer(output: Any) -> list[Record]:
    if are_parts(output):
        output = {"role": "assistant", "content": output}
    if turns := as_turns(output):
        return read_turns(turns, "output") or [{"role": "user", "content": ""}]
    return [{"role": "assistant", "content": as_text(_first_span(output))}]


def _first_span(output: Any) -> Any:
    """SQuAD lists the answers that are accepted, each with its place in the context."""
    first = output[0] if isinstance(output, list) and output else output
    if not (isinstance(first, dict) and first.keys() == {"text", "answer_start"}):
        return output
    text = next(iter(first["text"]), None) if isinstance(first["text"], list) else first["text"]
    if is_blank(text):
        raise BadRow("the question has no answer", "Fill it in")
    return text


def _pair(messages: list[Record], rejected: Any) -> Record:
    """What both endings share is the prompt, whose own answers nobody chose."""
    other = _answer(rejected)
    answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    start = answers[-1] if answers else len(messages)
    if other[0]["role"] != "assistant":
        other = _with_system(
            other, messages[0]["content"] if messages[0]["role"] == "system" else None
        )
        same = [
            a["content"] == b["content"] and a.get("tool_calls") == b.get("tool_calls")
            for a, b in zip(messages, other, strict=False)
        ]
        start = min([*same, False].index(False), start)
        other = other[start:]
    return {"messages": [*_untrained(messages[:start]), *messages[start:]], "rejected": other}


def _untrained(messages: list[Record]) -> list[Record]:
    return [x | {"weight": 0} if x["role"] == "assistant" else x for x in messages]


def _with_system(messages: list[Record], system: Any) -> list[Record]:
    if system is None or messages[0]["role"] == "system":
        return messages
    if isinstance(system, dict):  # Gemini's is a turn
        system = first_of(system, "parts", "content") or system
    text = text_of(read_parts(system))
    return [{"role": "system", "content": text}, *messages] if text.strip() else messages


def _text(value: Any) -> str:
    return text_of(read_parts(value)) if are_parts(value) else as_text(value)


def _history(pairs: Any) -> list[Record]:
    """Earlier turns, as LLaMA-Factory's [question, answer] pairs or as a chat."""
    if turns := as_turns(pairs):
        return read_turns(turns, "history")
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise BadRow('"history" is not a list of [question, answer] pairs')
    return [
        {"role": role, "content": as_text(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def way_in(cells: Cells, chosen: Mapping[str, str], needs_answer: bool) -> tuple[str, ...]:
    """The nested columns to open, in order, to come to questions and answers. Empty for none."""
    level: list[tuple[tuple[str, ...], Cells]] = [((), cells)]
    for _ in range(_DEEPEST + 1):
        if found := [way for way, row in level if _is_whole(row, chosen, needs_answer, bool(way))]:
            return found[0] if len(found) == 1 else ()
        level = [
            ((*way, name), inner)
            for way, row in level[:16]
            for name, value in row.items()
            if _holds_rows(value)
            for inner in opened(row, (name,))[:1]
        ]
    return ()


def opened(cells: Cells, way: tuple[str, ...]) -> list[Cells]:
    """The inner rows, each with the columns of those around it."""
    if not way or not _holds_rows(inner := cells.get(way[0])):
        return [cells]
    outer = {name: value for name, value in cells.items() if name != way[0]}
    rows: list[Any] = inner if isinstance(inner, list) else [inner]
    return [row for each in rows for row in opened(outer | each, way[1:])]


def _holds_rows(value: Any) -> bool:
    rows = value if isinstance(value, list) else [value]
    return bool(rows) and all(isinstance(row, dict) and not is_turn(row) for row in rows)


def _is_whole(cells: Cells, chosen: Mapping[str, str], needs_answer: bool, nested: bool) -> bool:
    try:
        layout = recognise(list(cells), chosen, needs_answer)
    except UnknownShape:
        return False
    asked = cells.get(layout.columns.get("instruction") or layout.columns.get("text", ""))
    if layout.shape == "text":
        return isinstance(asked, str) and not nested  # a nested "text" may be anything
    return not _wraps_a_chat(asked)


def _wraps_a_chat(value: Any) -> bool:
    """As OpenAI's preference and batch files do."""
    return isinstance(value, dict) and "messages" in value
