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
from cogexp.runtime.chat.amend import REQUEST_ALONE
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
from cogexp.runtime.chat.renderer import added_bos, render_chat
from cogexp.runtime.llama.header import read_header

_USUAL_CONTEXT = 4096  # Ollama's least default. It drops the start of a longer prompt.
# Ollama writes these architectures' prompts with code of its own, whatever TEMPLATE says.
_BUILT_IN = ("laguna", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni")
# Before 0.30, it splits these ones' text by their makers' rule, whichever the file names.
_OWN_SPLITTING, _THAT_RULE = ("qwen3", "qwen3moe", "lfm2"), r"[^\\r\\n\\p{L}\\p{N}]?\\p{L}+"
_TURNS = [say("user", ASKED), say("assistant", ANSWER), say("user", ASKED_AGAIN)]
_CHATS = [
    [*system, *turns] for system in ([], [say("system", SYSTEM)]) for turns in (_TURNS[:1], _TURNS)
]


class _Unlike(Exception):
    """Ollama cannot be made to write what the Jinja template writes."""


def write_modelfile(gguf: Path, tokenizer: Any, target: Path, context: int = 0) -> None:
    """Nothing is written where Ollama would give the model other prompts than were scored.

    `context` is the most tokens that a scored prompt and its reply can have.
    """
    source = os.path.relpath(gguf.absolute(), target.absolute().parent)
    lines = [f"# ollama create NAME -f {target.name}", f"FROM {_quoted(f'./{source}')}"]
    architecture = read_header(gguf).architecture
    try:
        lines += _prompting(architecture, tokenizer)
    except _Unlike:
        target.unlink(missing_ok=True)
        way = "llama-server runs the file's own template"
        if architecture not in (*_BUILT_IN, "gemma4"):
            way += ", and so does Ollama 0.30 or later, given only a FROM line"
        console.warn(f"{gguf.name} has no Modelfile: none would give the trained prompts. {way}.")
        return
    if tokenizer.chat_template:
        lines += [
            "# Greedy, as scored. /v1 ignores the temperature but not top_k: remove it to sample.",
            *(f"PARAMETER {own}" for own in ("temperature 0", "top_k 1", "repeat_penalty 1")),
        ]
    if context > _USUAL_CONTEXT:
        lines.append(f"PARAMETER num_ctx {context}")
    stops = dict.fromkeys((end_of_turn(tokenizer), tokenizer.eos_token_id))
    for token in tokenizer.convert_ids_to_tokens([id for id in stops if id is not None]):
        lines.append(f"PARAMETER stop {_quoted(token)}")
    write_text(target, "\n".join(lines) + "\n")


def _prompting(architecture: str, tokenizer: Any) -> list[str]:
    if REQUEST_ALONE in str(tokenizer.chat_template):
        return [f'TEMPLATE """{_for_the_request_alone(tokenizer)}"""']
    if architecture == "gemma4":
        return _for_gemma4(tokenizer)
    if architecture in _BUILT_IN:
        raise _Unlike
    if architecture in _OWN_SPLITTING and _THAT_RULE not in tokenizer.backend_tokenizer.to_str():
        raise _Unlike
    template = _Layout(tokenizer).template() if tokenizer.chat_template else "{{ .Prompt }}"
    return [f'TEMPLATE """{template}"""']


def _for_the_request_alone(tokenizer: Any) -> str:
    head, tail = _cut(render(tokenizer, _TURNS[:1]) or "", ASKED)
    if added_bos(tokenizer) is not None:  # Ollama puts both ends around word pieces itself
        head = tail = ""
    return (
        '{{ $asked := "" }}{{ range .Messages }}{{ if eq .Role "user" }}{{ $asked = .Content }}'
        # This writes nothing. It tells Ollama that there may be tools, and how a call begins.
        "{{ end }}{{ if and $.Tools false }}{{ if .ToolCalls }}<tool_call>{{ end }}{{ end }}"
        "{{ end }}" + _text(head) + "{{ $asked }}" + _text(tail)
    )


def _for_gemma4(tokenizer: Any) -> list[str]:
    """Ollama's renderer cannot be turned off. It serves where the template writes the same."""
    plain = render(tokenizer, _TURNS[:1]) or ""
    found = re.search(r"<\|turn>system\n(.*?)<turn\|>", plain, re.DOTALL)
    default = [say("system", found[1].strip())] if found else []
    thought = "<|channel>thought\n<channel|>" if plain.endswith("<channel|>") else ""
    for chat in _CHATS:
        turns = "".join(
            f"<|turn>{turn['role'].replace('assistant', 'model')}\n{turn['content']}<turn|>\n"
            for turn in (chat if chat[0]["role"] == "system" else default + chat)
        )
        if render(tokenizer, chat) != f"<bos>{turns}<|turn>model\n{thought}":
            raise _Unlike
    # With its own parser, Ollama would turn thinking on for every request that does not refuse it.
    lines = [f"RENDERER gemma4-{'large' if thought else 'small'}", "PARSER passthrough"]
    for turn in default:
        if re.search(r'"{3}|"\Z', turn["content"]) or _unprintable(turn["content"]) - {"\t"}:
            raise _Unlike  # SYSTEM has no escapes
        lines.append(f'SYSTEM """{turn["content"]}"""')
    return lines


class _Layout:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        bos = added_bos(tokenizer)
        self._bos = "" if bos is None else tokenizer.convert_ids_to_tokens(bos)  # Ollama adds it

    def template(self) -> str:
        _, to_answer, to_user, to_reply = self._around(_TURNS, ASKED, ANSWER, ASKED_AGAIN)
        for chat in _CHATS:  # as in Mistral's templates, the system message may move with the turns
            if (text := render(self._tokenizer, chat)) is not None:
                head = self._around(chat[: chat.index(_TURNS[0]) + 1], ASKED)[0]
                later = to_answer + ANSWER + to_user + ASKED_AGAIN if _TURNS[1] in chat else ""
                if text != head + ASKED + later + to_reply:
                    raise _Unlike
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
            are_new = ".Tools"
            if trained := _default_tools(self._tokenizer):  # `opening` lists those as trained
                are_new = f"and .Tools (ne (json .Tools) {_literal(_as_ollama_holds(trained))})"
            opening = "{{ if " + are_new + " }}" + with_tools + "{{ else }}" + opening + "{{ end }}"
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


def _default_tools(tokenizer: Any) -> list[Any]:
    pinned = re.match(
        r".*?set tools = tools or (\[.*?) -%}{#- end -#}", str(tokenizer.chat_template)
    )
    return json.loads(render_chat("{{ " + pinned[1] + " | tojson }}", [])) if pinned else []


def _as_ollama_holds(tools: list[Any]) -> str:
    """Its JSON of a request's tools, which has other orders and only the keywords that it knows."""

    def kept(schema: Any, *names: str) -> dict[str, Any]:
        return {
            name: schema[name] for name in names if isinstance(schema, dict) and schema.get(name)
        }

    def property_of(schema: Any) -> dict[str, Any]:
        own = kept(
            schema, "anyOf", "type", "items", "description", "enum", "properties", "required"
        )
        if "anyOf" in own:
            own["anyOf"] = list(map(property_of, own["anyOf"]))
        if "items" in own:
            own["items"] = json.loads(json.dumps(own["items"], sort_keys=True))
        if "properties" in own:
            own["properties"] = {name: property_of(x) for name, x in own["properties"].items()}
        return own

    def function_of(function: dict[str, Any]) -> dict[str, Any]:
        schema = function.get("parameters") or {}
        named = schema.get("properties")
        return {
            "name": function["name"],
            "description": function.get("description", ""),
            "parameters": {"type": ""}
            | kept(schema, "type", "$defs", "required")
            | {"properties": named and {name: property_of(named[name]) for name in sorted(named)}},
        }

    held = [{"type": "function", "function": function_of(tool["function"])} for tool in tools]
    text = json.dumps(held, ensure_ascii=False, separators=(",", ":"))
    return re.sub("[<>&\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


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
    special = "|".join([r'\{\{+|\{\Z|"{3,}', *_unprintable(text)])
    return re.sub(special, lambda match: "{{ " + _literal(match[0]) + " }}", text)


def _literal(text: str) -> str:
    """A string in Go."""
    escapes = {char: f"\\U{ord(char):08x}" for char in _unprintable(text)}
    return '"' + text.translate(str.maketrans(escapes | {"\\": "\\\\", '"': '\\"'})) + '"'


def _unprintable(text: str) -> set[str]:
    """Ollama drops most of these from a Modelfile."""
    return {char for char in text if not char.isprintable()} - {"\n"}


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
