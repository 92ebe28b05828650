"""A case is one assistant turn to be asked of a model, with the answer that is expected."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cogexp.data.examples import NO_ANSWER, Record, is_answered
from cogexp.data.records.shapes import system_of
from cogexp.evaluate.tool_calls.calls import Call, CallFormat, Schemas, same_json, show
from cogexp.evaluate.tool_calls.formats import Message, written_calls


@dataclass(frozen=True)
class Expected:
    """A call whose arguments must be exactly these."""

    call: Call

    def fault(self, arguments: dict[str, Any]) -> str | None:
        """Why these arguments are wrong, or None if they are right."""
        wanted = self.call.arguments
        for key, value in wanted.items():
            if key not in arguments:
                return f"{show(key)} is missing"
            if not same_json(arguments[key], value):
                return f"{show(key)} is {show(arguments[key])}, not {show(value)}"
        return next(
            (f"{show(key)} is not expected" for key in arguments if key not in wanted), None
        )


@dataclass(frozen=True)
class Case:
    id: str
    messages: list[Message]  # those before the turn
    tools: list[dict[str, Any]] | None = None  # for the template to list
    expected: Sequence[Expected] | None = None  # empty: no call is due; None: no tools
    schemas: Schemas = field(default_factory=dict)
    format: CallFormat | None = None  # None: the template's
    answer: str = ""  # the expected turn's text
    thoughts: str = ""  # and its reasoning before that
    source: str = ""
    record: Record = field(default_factory=dict, compare=False)  # the whole row, for a scorer

    @property
    def is_answered(self) -> bool:
        return is_answered(self.record)


def schemas_of(tools: Sequence[dict[str, Any]]) -> Schemas:
    functions = [tool.get("function", tool) for tool in tools]
    return {function["name"]: function.get("parameters") or {} for function in functions}


def cases_of(records: Sequence[Record], described: dict[str, Schemas]) -> list[list[Case]]:
    """Each record's assistant turns, with their numbers as ids.

    A chat may offer its tools in its `tools`, or describe them in its system prompt and answer
    in plain JSON. `described` has the schemas that belong to known system prompts. Under another
    prompt, the tools are those that the answers name.
    """
    chats = [record.get("messages") or [] for record in records]
    prompted: dict[str, tuple[Schemas, CallFormat]] = {}
    for messages in chats:
        for turn in _turns(messages):
            if written := written_calls(messages[turn].get("content")):
                schemas, _ = prompted.setdefault(system_of(messages), ({}, written[1]))
                schemas.update({call.name: {} for call in written[0]})
                schemas.update(described.get(system_of(messages), {}))
    return [
        [
            replace(
                _case(str(number), messages, turn, record.get("tools") or None, prompted),
                record=record,
            )
            for number, turn in enumerate(_turns(messages), 1)
        ]
        for record, messages in zip(records, chats, strict=True)
    ]


def _turns(messages: list[Message]) -> Iterator[int]:
    for index, message in enumerate(messages):
        if index and message["role"] == "assistant" and message.get("weight", 1):
            yield index


def _case(
    name: str,
    messages: list[Message],
    turn: int,
    tools: list[dict[str, Any]] | None,
    prompted: dict[str, tuple[Schemas, CallFormat]],
) -> Case:
    answer, system = messages[turn], system_of(messages)
    if answer == NO_ANSWER:
        return Case(name, messages[:turn], tools)
    calls: list[Call] | None = [_call(item) for item in answer.get("tool_calls") or []]
    schemas, form = schemas_of(tools or []), None
    if calls:
        schemas = {call.name: {} for call in calls} | schemas
    elif written := written_calls(answer.get("content")):
        calls, form = written
        schemas = prompted[system][0] | schemas
    elif system and system in prompted and not tools:
        schemas, form = prompted[system]
    elif not tools:
        calls = None
    expected = None if calls is None else [Expected(call) for call in calls]
    texts = answer.get("content") or "", answer.get("reasoning_content") or ""
    return Case(name, messages[:turn], tools, expected, schemas, form, *texts)


def _call(item: dict[str, Any]) -> Call:
    function = item.get("function", item)
    arguments = function.get("arguments") or {}
    return Call(
        function["name"], json.loads(arguments) if isinstance(arguments, str) else arguments
    )


def to_ask(chat: Sequence[Case]) -> list[Case]:
    """Of one chat's turns: each where tools are on offer, or else the last."""
    return [case for case in chat if case.expected is not None] or list(chat[-1:])
