"""The format of call that is asked for, a grammar that holds to it, and when a reply has lost it.

An untrained model rambles, and following it to the end would cost more than all other scoring.
Nothing here changes a strict verdict on a call that is due.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cogexp.evaluate.grammar import Rules, constant, key_rule, literal
from cogexp.evaluate.tool_calls.calls import (
    ARGUMENT_KEYS,
    DIALECTS,
    NAME_KEYS,
    Call,
    CallFormat,
    Schemas,
    find_calls,
    json_values,
)
from cogexp.runtime.chat.probe import ANSWER, ARGUMENTS, ASKED, NAMES, calling, say, tool
from cogexp.runtime.chat.renderer import OPENINGS

Message = dict[str, Any]
# Takes messages, tools, and whether to add the generation prompt.
Render = Callable[[list[Message], list[dict[str, Any]] | None, bool], str]

_NAME = NAMES[0]

PATIENCE = 24  # tokens of text before any JSON
_FIRST_PAIR = re.compile(r'\{\s*"([^"]*)"\s*:\s*(?:"([^"]*)")?')
_OTHER_KEYS = (*ARGUMENT_KEYS, "tool_calls", "type", "id")


def written_calls(content: Any) -> tuple[list[Call], CallFormat] | None:
    """The calls in an answer that is nothing but their JSON, and the format that they are in."""
    try:
        value = json.loads(content)
    except (ValueError, TypeError, RecursionError):
        return None
    listed = isinstance(value, list)
    items = value if listed else [value]
    if not items or not all(isinstance(item, dict) and len(item) == 2 for item in items):
        return None
    for name_key in NAME_KEYS:
        for arguments_key in ARGUMENT_KEYS:
            form = CallFormat(name_key, arguments_key, listed=listed)
            calls = [call for item in items if (call := form.as_call(item))]
            if len(calls) == len(items):
                return calls, form
    return None


def template_format(render: Render) -> CallFormat | None:
    """How a template writes a call, found by rendering one beside a plain answer.

    None unless it is one JSON object with the name and the arguments, or in a known dialect.
    """
    asked = say("user", ASKED)
    head, found, tail = render([asked, say("assistant", ANSWER)], [tool()], False).rpartition(
        ANSWER
    )
    called = render([asked, calling()], [tool()], False)
    ending = tail.strip()
    if found and called.startswith(head.rstrip()):
        turn = called[len(head.rstrip()) :].rstrip().removesuffix(ending)
        for value, start, end in json_values(turn):
            name_key = next((key for key in value if value[key] == _NAME), None)
            arguments_key = next((key for key in value if value[key] == ARGUMENTS), None)
            if name_key and arguments_key and _NAME not in turn[:start]:
                return _around(turn[:start], turn[end:], name_key, arguments_key)
    return _dialect(called.rstrip().removesuffix(ending))


def _dialect(called: str) -> CallFormat | None:
    """The one that reads the probe back from between the text's last tags."""
    for name, (opening, closing, read) in DIALECTS.items():
        _, found, body = called.rpartition(opening)
        body = body.partition(closing)[0] if closing else body
        with suppress(ValueError):  # it is in another dialect
            if found and read(body.strip(), {}) == [(_NAME, ARGUMENTS)]:
                return CallFormat(opening=opening, closing=closing, dialect=name)
    return None


def _around(before: str, after: str, name_key: str, arguments_key: str) -> CallFormat:
    listed = before.rstrip().endswith("[") and after.lstrip().startswith("]")
    if listed:
        before, after = before.rstrip()[:-1], after.lstrip()[1:]
    opening = before.strip()
    padding = before[len(before.rstrip()) :] if opening else ""
    closing = after.strip() if opening else ""
    return CallFormat(name_key, arguments_key, opening, closing, listed, padding)


def call_grammar(schemas: Schemas, form: CallFormat, optional: bool, several: bool) -> str:
    """`optional` allows plain text instead of a call, and `several` more calls than one."""
    rules = Rules()
    choices = [
        f"{literal('{')} {key_rule(form.name_key)} {constant(name)} comma "
        f"{key_rule(form.arguments_key)} {rules.of({'type': 'object', **schema})} {literal('}')}"
        for name, schema in schemas.items()
    ]
    body = rules.add(" | ".join(choices))
    if form.listed:
        body = rules.add(f'"[" {body} {f"(comma {body})*" if several else ""} "]"')
    opening = literal(form.opening + form.padding)
    closing = literal(form.padding + form.closing if form.closing else "")
    block = rules.add(f"{opening} {body} {closing}")
    root = f'{block} ("\\n" {block})*' if several and not form.listed else block
    if optional:
        # Text must not hold what starts a call, or it would let a malformed call through.
        banned = "".join(f"\\U{ord(mark):08x}" for mark in "{" + (form.opening[:1] or "["))
        root = f"{root} | [^{banned}]+"
    return rules.grammar(root)


@dataclass(frozen=True)
class LostJson:
    def __call__(self, text: str, tokens: int) -> bool:
        return tokens >= PATIENCE // 2 and not text.lstrip().startswith(("{", "[", *OPENINGS))


@dataclass(frozen=True)
class LostCall:
    due: tuple[str, ...]  # the names of the expected calls

    def __call__(self, text: str, tokens: int) -> bool:
        text = text.strip()
        if text.startswith(("{", "[")):
            return self._has_all_calls(text) and self._text_follows(text)
        if not text or any(tag.startswith(text[: len(tag)]) for tag in OPENINGS):
            return False
        # Text has come first, so only the lenient verdict is still open.
        if "{" not in text:
            return tokens >= PATIENCE
        return self._has_all_calls(text) or (bool(self.due) and self._starts_wrong(text))

    def _has_all_calls(self, text: str) -> bool:
        return "}" in text and len(find_calls(text, self.due)) >= max(len(self.due), 1)

    @staticmethod
    def _text_follows(text: str) -> bool:
        return text[text.rindex("}") + 1 :].lstrip()[:1] not in ("", ",", "]", "{")

    def _starts_wrong(self, text: str) -> bool:
        pair = _FIRST_PAIR.search(text)
        if pair is None or pair[1] in _OTHER_KEYS:
            return False
        return pair[1] not in NAME_KEYS or (pair[2] is not None and pair[2] not in self.due)
