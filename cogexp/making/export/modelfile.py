"""An Ollama Modelfile for a GGUF file.

Ollama's templates are in Go's language, not Jinja. So the model's template renders chats made
of marker words, and the text found between the markers becomes the Go template's fixed parts.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from cogexp.core import console
from cogexp.core.files import write_text
from cogexp.runtime.chat.probe import (
    ANSWER,
    ARGUMENTS,
    ASKED,
    ASKED_AGAIN,
    NAMES,
    PARAMETERS,
    PURPOSE,
    RESULTS,
    SYSTEM,
    Message,
    calling,
    end_of_turn,
    render,
    result,
    say,
    tool,
)
from cogexp.runtime.chat.renderer import added_bos

_NO_TEMPLATE = "{{ .Prompt }}"


class _Unlike(Exception):
    """The Jinja template does not write a chat's parts once each and in order."""


def write_modelfile(gguf: Path, tokenizer: Any, target: Path) -> None:
    source = os.path.relpath(gguf.absolute(), target.absolute().parent)
    lines = [f"# ollama create NAME -f {target.name}", f"FROM {_quoted(f'./{source}')}"]
    try:
        template = _Layout(tokenizer).template()
        lines.append(f'TEMPLATE """{template}"""')
    except _Unlike:
        console.warn(f"{target.name} has no TEMPLATE: the model's has no form that Ollama reads.")
    # Replies were scored greedily. Ollama's own defaults sample, and penalize repeated tokens.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    stops = dict.fromkeys((end_of_turn(tokenizer), tokenizer.eos_token_id))
    for token in tokenizer.convert_ids_to_tokens([id for id in stops if id is not None]):
        lines.append(f"PARAMETER stop {_quoted(token)}")
    write_text(target, "\n".join(lines) + "\n")


class _Layout:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        bos = added_bos(tokenizer)
        self._bos = "" if bos is None else tokenizer.convert_ids_to_tokens(bos)  # Ollama adds it

    def template(self) -> str:
        if not self._tokenizer.chat_template:
            return _NO_TEMPLATE
        chat = [say("user", ASKED), say("assistant", ANSWER), say("user", ASKED_AGAIN)]
        _, to_answer, to_user, to_reply = self._around(chat, ASKED, ANSWER, ASKED_AGAIN)
        # The text between two turns, by the kind of each. "reply" is the turn to be generated.
        joints = {
            "user assistant": to_answer,
            "assistant user": to_user,
            "user reply": to_reply,
        }
        opening, calls = self._opening(), ""
        try:
            with_tools = self._opening(with_tools=True)
            calls, tool_joints = self._calls(to_answer)
            opening = "{{ if .Tools }}" + with_tools + "{{ else }}" + opening + "{{ end }}"
            joints |= tool_joints
        except _Unlike:
            pass  # Ollama then says that the model does not support tools, which is so.
        return _go_template(opening, joints, calls)

    def _opening(self, with_tools: bool = False) -> str:
        """All that comes before the user's first words, with a system message or without."""
        plain = self._head([], with_tools)
        try:
            told = self._head([say("system", SYSTEM)], with_tools)
        except _Unlike:  # the template has no place for one, so it opens the user's turn
            told = plain + "{{ .System }}\n\n"
        return "{{ if .System }}" + told + "{{ else }}" + plain + "{{ end }}"

    def _head(self, system: list[Message], with_tools: bool) -> str:
        tools = [tool(name) for name in NAMES] if with_tools else None
        head = self._around([*system, say("user", ASKED)], ASKED, tools=tools)[0]
        head = head.removeprefix(self._bos)
        if system and head.count(SYSTEM) != 1:
            raise _Unlike
        if tools is None:
            return _with_system(head)
        return _listing(head)

    def _calls(self, to_answer: str) -> tuple[str, dict[str, str]]:
        """How an assistant's calls are written, and what joins calls and results to other turns."""
        arguments = json.dumps(ARGUMENTS)
        start = [say("user", ASKED), calling(1), result(0)]
        marks = (ASKED, NAMES[0], arguments, RESULTS[0])
        end = [say("assistant", ANSWER), say("user", ASKED_AGAIN)]
        _, to_call, middle, to_result, result_to_answer, _ = self._around(
            start + end, *marks, ANSWER
        )
        if not to_call.startswith(to_answer):
            raise _Unlike
        joints = {
            "calls tool": to_result,
            "tool assistant": result_to_answer,
            "tool reply": self._around(start, *marks)[-1],
        }
        optional = {
            "calls user": ([*start[:2], end[1]], arguments, ASKED_AGAIN),
            "tool user": ([*start, end[1]], RESULTS[0], ASKED_AGAIN),
            "tool tool": ([start[0], calling(2), result(0), result(1)], *RESULTS),
            "call call": ([start[0], calling(2), result(0), result(1)], arguments, NAMES[1]),
        }
        for kinds, (chat, left, right) in optional.items():
            try:
                joints[kinds] = self._around(chat, left, right)[1]
            except _Unlike:  # the template refuses such a chat, so the model never saw one
                joints[kinds] = "\n"
        call = "{{ $call.Function.Name }}" + _text(middle) + "{{ json $call.Function.Arguments }}"
        # Ollama spots calls in a reply by the text that follows `if .ToolCalls`.
        written = _text(to_call.removeprefix(to_answer))
        return written + _each("$call", ".ToolCalls", joints.pop("call call"), call), joints

    def _around(self, chat: list[Message], *marks: str, tools: Any = None) -> list[str]:
        text = render(self._tokenizer, chat, tools)
        if text is None:
            raise _Unlike
        return _cut(text, *marks)


def _listing(head: str) -> str:
    """An opening that lists the two tools, as one that lists any."""
    for comma, colon in ((", ", ": "), (",", ":")):
        schema = json.dumps(PARAMETERS, separators=(comma, colon))
        if schema in head:
            break
    else:  # indented over many lines, so Ollama's own JSON is as near as it gets
        before, between, after = _cut(head, *(json.dumps(tool(n), indent=4) for n in NAMES))
        each = _each("$tool", ".Tools", between, "{{ json $tool }}")
        return _with_system(before) + each + _with_system(after)
    purpose, form = (f'"{PURPOSE}"', "%q") if f'"{PURPOSE}"' in head else (PURPOSE, "%s")
    marks = [mark for name in NAMES for mark in (name, purpose, schema)]
    before, to_purpose, to_schema, between, _, _, after = _cut(head, *marks)
    entry = [
        "{{ $tool.Function.Name }}" + _text(to_purpose),
        '{{ printf "' + form + '" $tool.Function.Description }}' + _text(to_schema),
        # By parts, since Ollama would put "required" first, where few examples have it.
        '{"type"' + colon + '"object"' + comma + '"properties"' + colon,
        "{{ with $tool.Function.Parameters.Properties }}{{ json . }}{{ else }}{}{{ end }}",
        "{{ with $tool.Function.Parameters.Required }}",
        comma + '"required"' + colon + "{{ json . }}{{ end }}}",
    ]
    each = _each("$tool", ".Tools", between, "".join(entry))
    return _with_system(before) + each + _with_system(after)


def _go_template(opening: str, joints: dict[str, str], calls: str) -> str:
    def joint_before(kind: str) -> str:
        found = [(key.split()[0], text) for key, text in joints.items() if key.endswith(f" {kind}")]
        return "".join(
            '{{ if eq $last "' + last + '" }}' + _text(text) + "{{ end }}" for last, text in found
        )

    parts = [opening + '{{ $last := "" }}', "{{- range .Messages }}"]
    for role in ("user", "assistant", "tool") if calls else ("user", "assistant"):
        # Ollama drops old turns one by one, and the opening can only lead into a user's turn.
        is_due = f'eq .Role "{role}"' if role == "user" else f'and $last (eq .Role "{role}")'
        parts += [
            "{{- if " + is_due + " }}" + joint_before(role) + "{{ .Content }}",
            '{{- $last = "' + role + '" }}',
        ]
        if role == "assistant" and calls:
            parts.append("{{- if .ToolCalls }}" + calls + '{{ $last = "calls" }}{{ end }}')
        parts.append("{{- end }}")
    return "\n".join([*parts, "{{- end }}" + joint_before("reply")])


def _cut(text: str, *marks: str) -> list[str]:
    """The text before, between and after `marks`."""
    parts = []
    for mark in marks:
        before, found, text = text.partition(mark)
        if not found:
            raise _Unlike
        parts.append(before)
    return [*parts, text]


def _each(item: str, items: str, between: str, body: str) -> str:
    start = "{{ range $i, " + item + " := " + items + " }}"
    return start + "{{ if $i }}" + _text(between) + "{{ end }}" + body + "{{ end }}"


def _with_system(text: str) -> str:
    return "{{ .System }}".join(map(_text, text.split(SYSTEM)))


def _text(text: str) -> str:
    """Text that stays text, both in a Go template and between a Modelfile's triple quotes."""

    def escaped(match: re.Match[str]) -> str:
        return '{{ "' + "".join(f"\\x{byte:02x}" for byte in match[0].encode()) + '" }}'

    return re.sub(r'\{\{+|\{\Z|"{3,}|[\x00-\x09\x0b-\x1f\x7f-\xa0\u2000-\u206f]', escaped, text)


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
