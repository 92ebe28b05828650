"""Reading turns, tool calls and tools, in OpenAI's, ShareGPT's and Anthropic's spellings."""

import json
from collections.abc import Mapping
from typing import Any

from cogexp.data.examples import Record
from cogexp.data.rows import BadRow
from cogexp.data.values import as_text, is_blank, json_text, structured

_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_OTHER_PARTS = (
    *("tool_use", "tool_result", "thinking", "refusal", "image", "image_url", "input_image"),
    *("audio", "input_audio", "video", "file", "input_file", "document"),
)


def read_turns(turns: Any, column: str) -> list[Record]:
    if not isinstance(turns, list) or not turns:
        raise BadRow(f'"{column}" is not a list of turns')
    messages: list[Record] = []
    for number, turn in enumerate(turns, 1):
        try:
            for message in _read_turn(turn):
                _append(messages, message)
        except BadRow as error:
            raise BadRow(f"in turn {number}, {error}", error.remedy) from error
    return messages


def check_chat(messages: list[Record]) -> None:
    if not any(m["role"] == "assistant" and m.get("weight") != 0 for m in messages):
        raise BadRow("the chat has no assistant turn to train on", "Add the answer")


def read_tools(tools: Any) -> list[Record]:
    if not tools:
        return []
    return [_read_tool(tool) for tool in (tools if isinstance(tools, list) else [tools])]


def _append(messages: list[Record], message: Record) -> None:
    """ShareGPT gives each call a turn of its own, where the model writes them in one."""
    last = messages[-1] if messages else {}
    if last.get("role") == "assistant" and message.get("tool_calls") and not message["content"]:
        last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
    else:
        messages.append(message)


def _first(turn: Mapping[str, Any], *keys: str) -> Any:
    return next((turn[key] for key in keys if turn.get(key) is not None), None)


def _read_turn(turn: Any) -> list[Record]:
    if isinstance(turn, str) and turn.lstrip().startswith("{"):
        turn = structured(turn, "messages")
    if not isinstance(turn, dict):
        raise BadRow('there is no object with "role" and "content"')
    turn = {key.strip().lower(): value for key, value in turn.items()}
    speaker = _first(turn, "role", "from", "speaker")
    if speaker is None:
        raise BadRow('"role" is missing', "Add it")
    role = _SPEAKERS.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow(
            f'the role "{str(speaker)[:40]}" is not known', "Use system, user, assistant or tool"
        )
    content = _first(turn, "content", "value", "text", "refusal")
    if role == "call":
        return [_assistant_turn({"tool_calls": structured(content, "value")}, [])]
    parts = _parts(content)
    if role == "assistant":
        return [_assistant_turn(turn, parts)]
    if role == "tool":
        labels = {key: as_text(turn[key]) for key in ("tool_call_id", "name") if turn.get(key)}
        return [{"role": "tool", "content": _text_of(parts), **labels}]

    results = [_result(part) for part in parts if part["type"] == "tool_result"]
    text = _text_of([part for part in parts if part["type"] != "tool_result"])
    if text.strip():
        return [*results, {"role": role, "content": text}]
    if role == "user" and not results:
        raise BadRow("the user's text is empty", "Fill it in")
    return results


def _parts(content: Any) -> list[Record]:
    """Content as a list of typed parts. A list of anything else is an answer in JSON."""

    def is_part(part: Any) -> bool:
        return isinstance(part, dict) and (
            part.get("type") in _OTHER_PARTS or (part.get("type") in _TEXT_PARTS and "text" in part)
        )

    if isinstance(content, list) and content and all(map(is_part, content)):
        return content
    return [{"type": "text", "text": content}]


def _text_of(parts: list[Record]) -> str:
    for part in parts:
        if part["type"] not in (*_TEXT_PARTS, "refusal"):
            raise BadRow(f"a part is of type {part['type']}, and only text trains", "Remove it")
    # llama-server also puts a newline between parts.
    return "\n".join(as_text(_first(part, "text", "refusal")) for part in parts)


def _result(part: Record) -> Record:
    result = {"role": "tool", "content": _text_of(_parts(part.get("content")))}
    return result | ({"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {})


def _assistant_turn(turn: Mapping[str, Any], parts: list[Record]) -> Record:
    listed = _first(turn, "tool_calls", "function_call")
    listed = [] if is_blank(listed) else structured(listed, "tool_calls")
    calls = [
        *(listed if isinstance(listed, list) else [listed]),
        *(part for part in parts if part["type"] == "tool_use"),
    ]
    spoken = [part for part in parts if part["type"] not in ("tool_use", "thinking")]
    message: Record = {"role": "assistant", "content": _text_of(spoken)}
    thoughts = [turn, *(part for part in parts if part["type"] == "thinking")]
    reasoning = [_first(item, "reasoning_content", "reasoning", "thinking") for item in thoughts]
    if any(reasoning):
        message["reasoning_content"] = "\n".join(as_text(text) for text in reasoning if text)
    if calls:
        message["tool_calls"] = [_read_call(call) for call in calls]
    elif not message["content"].strip():
        raise BadRow("the assistant's answer is empty", "Fill it in")
    if turn.get("weight") == 0:
        message["weight"] = 0
    return message


def _named_function(value: Any, what: str) -> tuple[str, Record]:
    value = structured(value, what)
    function = value.get("function", value) if isinstance(value, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(function, dict) or not isinstance(name, str) or not name.strip():
        raise BadRow(f'a {what} has no "name"', "Add it")
    return as_text(name), function


def _read_call(call: Any) -> Record:
    name, function = _named_function(call, "tool call")
    arguments = _first(function, "arguments", "parameters", "args", "input")
    arguments = {} if is_blank(arguments) else structured(arguments, "arguments")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {name} are not a JSON object")
    label = {"id": as_text(call["id"])} if isinstance(call, dict) and call.get("id") else {}
    function = {"name": name, "arguments": json_text(arguments)}
    return {**label, "type": "function", "function": function}


def _read_tool(tool: Any) -> Record:
    name, given = _named_function(tool, "tool")
    function: Record = {"name": name}
    if not is_blank(given.get("description")):
        function["description"] = as_text(given["description"])
    parameters = _first(given, "parameters", "input_schema", "inputSchema")
    if not is_blank(parameters):
        function["parameters"] = json.loads(json_text(structured(parameters, "parameters")))
        if not isinstance(function["parameters"], dict):
            raise BadRow(f"the parameters of {name} are not a JSON schema")
    return {"type": "function", "function": function}
