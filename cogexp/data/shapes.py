"""Turning a row of any known shape into a record: plain text, or a chat in OpenAI's shape."""

from collections.abc import Callable, Mapping
from typing import Any

from cogexp.data.chats import check_chat, read_tools, read_turns
from cogexp.data.columns import Layout, cell, simplify
from cogexp.data.examples import Record
from cogexp.data.rows import BadRow
from cogexp.data.values import as_text, is_blank, structured


def to_record(cells: Mapping[str, Any], layout: Layout) -> Record:
    def optional(role: str) -> Any:
        value = cell(cells, layout.columns[role]) if role in layout.columns else None
        return None if is_blank(value) else value

    def required(role: str) -> Any:
        if (value := optional(role)) is None:
            column = layout.columns[role]
            state = "empty" if column.split(".")[0] in cells or column in cells else "missing"
            raise BadRow(f'"{column}" is {state}', "Fill it in")
        return value

    def listed(role: str, read: Callable[[Any], list[Record]]) -> list[Record]:
        if (value := optional(role)) is None:
            return []
        try:
            return read(structured(value, layout.columns[role]))
        except BadRow as error:
            remedy = f"{error.remedy}, ignore the column with +data.columns.{role}=''"
            raise BadRow(str(error), remedy) from error

    if layout.shape == "text":
        return {"text": as_text(required("text"))}
    if layout.shape == "chat":
        name = layout.columns["messages"]
        messages = read_turns(structured(required("messages"), name), name)
    else:
        # Alpaca-style files may ask in `input` alone. A context alone asks nothing.
        input_can_ask = optional("input") and simplify(layout.columns["input"]) == "input"
        question = optional("instruction") if input_can_ask else required("instruction")
        messages = [
            *listed("history", _history),
            *_question(question, optional("input")),
            *_answer(required("output")),
        ]
    system = optional("system")
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(system)})
    check_chat(messages)
    tools = listed("tools", read_tools)
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _is_chat(value: Any) -> bool:
    """TRL's prompt and completion columns may each hold a list of turns."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(
            isinstance(turn, dict) and "role" in turn and turn.keys() & {"content", "tool_calls"}
            for turn in value
        )
    )


def _question(instruction: Any, context: Any) -> list[Record]:
    if _is_chat(instruction):
        if context is not None:
            raise BadRow("the instruction is a chat, so the input has no place", "Merge them")
        return read_turns(instruction, "instruction")
    parts = [as_text(part) for part in (instruction, context) if part is not None]
    return [{"role": "user", "content": "\n\n".join(parts)}]


def _answer(output: Any) -> list[Record]:
    if _is_chat(output):
        return read_turns(output, "output")
    return [{"role": "assistant", "content": as_text(output)}]


def _history(pairs: Any) -> list[Record]:
    """Earlier turns, as LLaMA-Factory's [question, answer] pairs or as a chat."""
    if _is_chat(pairs):
        return read_turns(pairs, "history")
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise BadRow('"history" is not a list of [question, answer] pairs')
    return [
        {"role": role, "content": as_text(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
