"""Reading a chat's turns and their content, in the spellings of the hosted services."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cogexp.data.examples import Record
from cogexp.data.read.rows import BadRow, as_text, first_of, is_blank, simplify, structured
from cogexp.data.records.calls import read_call
from cogexp.data.records.columns import is_trained

TEXT, THOUGHT, CALL, RESULT = "text", "thought", "call", "result"
# By a part's "type", or by its one telling key where it has none, as in Gemini and Bedrock.
_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), TEXT),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_content"), THOUGHT),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), CALL),
    **dict.fromkeys(("tool_result", "function_response", "function_call_output"), RESULT),
}
_MEDIA = ("image", "audio", "video", "file", "document", "inline_data")

_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
_SPEAKER_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "parts", "text", "message", "refusal")
_CALL_KEYS = ("tool_calls", "toolcalls", "function_call")
_DETAIL_KEYS = ("train_detail", "training_detail")
# OpenAI's Responses format lists these beside the turns.
_ITEMS = {"function_call": "assistant", "reasoning": "assistant", "function_call_output": "user"}
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass(frozen=True)
class Part:
    kind: str
    value: Any  # text; for a call or a result, its record
    trained: bool = True


def read_parts(content: Any) -> list[Part]:
    if not isinstance(content, list | dict):
        return [Part(TEXT, as_text(content))]
    return [_read_part(part) for part in (content if isinstance(content, list) else [content])]


def are_parts(content: Any) -> bool:
    """Whether a value that might as well be data, such as a tool's result, is content in parts."""

    def is_part(part: Any) -> bool:
        if not isinstance(part, dict):
            return False
        kind = simplify(str(part.get("type", "")))
        typed = kind in _KINDS or kind.removeprefix("input_").startswith(_MEDIA)
        return typed if kind else list(part) in (["text"], ["json"])

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


def result_text(content: Any) -> str:
    """What a tool returned. It is shown to the model and never trained, so any JSON will do."""
    if not are_parts(content):
        return as_text(content)
    return "\n".join(as_text(x["json"]) if "json" in x else text_of(read_parts(x)) for x in content)


def text_of(parts: list[Part]) -> str:
    if other := next((part for part in parts if part.kind != TEXT), None):
        raise BadRow(
            f"a {other.kind} stands where only text can", "Move it to the assistant's turn"
        )
    return "\n".join(part.value for part in parts)  # as llama-server joins parts


def _read_part(part: Any) -> Part:
    if isinstance(part, str):
        return Part(TEXT, as_text(part))
    keys = {simplify(key): item for key, item in part.items()} if isinstance(part, dict) else {}
    typed = "type" in keys
    telling = (key for key in keys if key in _KINDS or key.startswith(_MEDIA))
    name = simplify(str(keys["type"])) if typed else next(telling, "")
    if name.removeprefix("input_").startswith(_MEDIA):
        raise BadRow(f"a part is of type {name}, and only text trains", "Remove it")
    kind = THOUGHT if keys.get("thought") is True else _KINDS.get(name)
    if kind in (TEXT, THOUGHT):
        text = _inner_text(first_of(keys, name, "text", "value", "content", "summary"))
        # Untyped, {"text": …, "start": 3} is more likely an answer in JSON than a part.
        alone = typed or not keys.keys() - {name, "thought", "thought_signature", "train"}
        if text is not None and alone:
            return Part(kind, as_text(text), is_trained(keys))
    elif kind is not None:
        inner = structured(first_of(keys, name, "value") or part, name)
        value = read_call(inner) if kind == CALL else _read_result(inner)
        return Part(kind, value, is_trained(keys))
    raise BadRow(
        f"the content holds {as_text(part)[:60]}, which is no known kind of part",
        "Write it as text (an answer in JSON as a string)",
    )


def _inner_text(value: Any) -> str | None:
    """Thoughts come wrapped: Bedrock's in an object, and OpenAI's and Mistral's in a list."""
    if isinstance(value, dict):
        return _inner_text(first_of(value, "reasoningText", "text"))
    if isinstance(value, list):
        texts = [_inner_text(item) for item in value]
        return None if None in texts else "\n".join(map(str, texts))
    return None if value is None else as_text(value)


def _read_result(result: Any) -> dict[str, Any]:
    if not isinstance(result, dict):
        return {"role": "tool", "content": as_text(result)}
    content = result_text(first_of(result, "content", "response", "output"))
    labels = {
        "tool_call_id": first_of(result, "tool_use_id", "toolUseId", "call_id", "id"),
        "name": result.get("name"),
    }
    return {"role": "tool", "content": content} | {k: as_text(v) for k, v in labels.items() if v}


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    turn = {key.lower(): item for key, item in value.items()}
    known = str(first_of(turn, *_SPEAKER_KEYS)).strip().lower() in _SPEAKERS
    usual = {"role", "content"} <= turn.keys() or {"from", "value"} <= turn.keys()
    return usual or (known and not turn.keys().isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS)))


def as_turns(value: Any) -> list[Any] | None:
    """The turns in a column that may as well hold text, or an answer in JSON."""
    if isinstance(value, str) and value.startswith("\n\nHuman:"):  # Anthropic's preference data
        _, *said = _TRANSCRIPT_TURN.split(value)
        return [{"role": x, "content": y} for x, y in zip(said[::2], said[1::2], strict=True)]
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|from|content)["']""", value):
        value = structured(value, "the turns")  # a table's cell
    listed = value if isinstance(value, list) else [value]
    return listed if any(map(is_turn, listed)) else None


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
    if any(_only_thinks(message) for message in messages):
        raise BadRow("an assistant's turn has thoughts but no answer", "Fill it in")
    return messages


def check_chat(messages: list[Record]) -> None:
    if not any(m["role"] == "assistant" and m.get("weight") != 0 for m in messages):
        raise BadRow("the chat has no assistant turn to train on", "Add the answer")


def check_questions(messages: list[Record]) -> None:
    for number, message in enumerate(messages, 1):
        if message["role"] == "user" and not message["content"].strip():
            raise BadRow(f"in turn {number}, the user's text is empty", "Fill it in")


def _only_thinks(message: Record) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def _append(messages: list[Record], message: Record) -> None:
    """Some give each call, or the thoughts, a turn of their own. The model writes them in one."""
    last = messages[-1] if messages else {}
    if message["role"] != "assistant" or last.get("role") != "assistant":
        messages.append(message)
    elif _only_thinks(last):
        last.update(message)
    elif not message["content"] and "tool_calls" in message:
        last.update(
            message,
            content=last["content"],
            tool_calls=last.get("tool_calls", []) + message["tool_calls"],
        )
    else:
        messages.append(message)


def _read_turn(turn: Any) -> list[Record]:
    if isinstance(turn, str) and turn.lstrip().startswith("{"):
        turn = structured(turn, "messages")
    if not isinstance(turn, dict):
        raise BadRow('there is no object with "role" and "content"')
    if "role" not in turn and str(turn.get("type")) in _ITEMS:
        turn = {"role": _ITEMS[turn["type"]], "content": [turn]}
    turn = {key.strip().lower(): value for key, value in turn.items()}
    speaker = first_of(turn, *_SPEAKER_KEYS, "type")
    if speaker is None and {"input", "output"} <= turn.keys():  # XTuner's exchanges
        said = {"system": turn.get("system"), "user": turn["input"], "assistant": turn["output"]}
        flags = {"weight": int(is_trained(turn))}
        turns = [{"role": role, "content": text, **flags} for role, text in said.items()]
        return [message for each in turns for message in _read_turn(each)]
    if speaker is None:
        raise BadRow('"role" is missing', "Add it")
    role = _SPEAKERS.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow(
            f'the role "{str(speaker)[:40]}" is not known', "Use system, user, assistant or tool"
        )
    content = first_of(turn, *_CONTENT_KEYS)
    if role == "call":
        return [_assistant_turn(turn | {"tool_calls": structured(content, "value")}, [])]
    if role == "tool" and "parts" not in turn:
        labels = {key: as_text(turn[key]) for key in ("tool_call_id", "name") if turn.get(key)}
        return [{"role": "tool", "content": result_text(content), **labels}]
    parts = read_parts(content)
    if role == "assistant":
        return [_assistant_turn(turn, parts)]
    results = [part.value for part in parts if part.kind == RESULT]
    text = text_of([part for part in parts if part.kind != RESULT])
    if text.strip() or (role == "user" and not results):
        return [*results, {"role": role, "content": text}]
    return results


def _assistant_turn(turn: Mapping[str, Any], parts: list[Part]) -> Record:
    listed = first_of(turn, *_CALL_KEYS)
    listed = [] if is_blank(listed) else structured(listed, "tool_calls")
    calls = [read_call(call) for call in (listed if isinstance(listed, list) else [listed])]
    calls += [part.value for part in parts if part.kind == CALL]
    text, spans = _spoken([part for part in parts if part.kind not in (CALL, THOUGHT)])
    spans += _detailed_spans(first_of(turn, *_DETAIL_KEYS), len(text))
    message: Record = {"role": "assistant", "content": text if text.strip() else ""}
    thoughts = [first_of(turn, "reasoning_content", "reasoning", "thinking", "tool_plan")]
    thoughts += [part.value for part in parts if part.kind == THOUGHT]
    if any(thoughts):
        message["reasoning_content"] = "\n".join(text_of(read_parts(x)) for x in thoughts if x)
    if calls:
        message["tool_calls"] = calls
    elif not (message["content"] or any(thoughts)):
        raise BadRow("the assistant's answer is empty", "Fill it in")
    if not is_trained(turn, _DETAIL_KEYS) or (parts and not any(x.trained for x in parts)):
        message["weight"] = 0
    elif any(not part.trained for part in parts if part.kind != TEXT):
        raise BadRow(
            "a call or a thought is flagged as not to be trained, but the rest of its turn is not",
            'Remove it, or give the turn "weight": 0',
        )
    elif spans:
        message["untrained"] = spans
    return message


def _spoken(parts: list[Part]) -> tuple[str, list[list[int]]]:
    """The text, and where in it the parts lie that are not trained."""
    text = text_of(parts)
    if all(part.trained for part in parts):
        return text, []
    # Parts that are flagged are pieces of one text, and not its paragraphs.
    text, spans = "", []
    for part in parts:
        if not part.trained:
            spans.append([len(text), len(text) + len(part.value)])
        text += part.value
    return text, spans


def _detailed_spans(details: Any, length: int) -> list[list[int]]:
    """Axolotl's offsets, whose end is the last character, or -1 for the text's."""
    try:
        spans = [
            [int(detail["begin_offset"]), int(detail["end_offset"]) % max(length, 1) + 1]
            if detail["end_offset"] < length
            else [int(detail["begin_offset"]), length]
            for detail in details or ()
            if not is_trained(detail)
        ]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadRow(
            '"train_detail" is not a list of begin_offset, end_offset and train'
        ) from error
    return spans
