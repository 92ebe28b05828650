"""A turn's content, from any service's spelling into text, thoughts, calls and results."""

from dataclasses import dataclass
from typing import Any

from cogexp.data.calls import read_call
from cogexp.data.flags import is_trained
from cogexp.data.rows import BadRow
from cogexp.data.values import as_text, first_of, simplify, structured

TEXT, THOUGHT, CALL, RESULT = "text", "thought", "call", "result"
# By a part's "type", or by its one telling key where it has none, as in Gemini and Bedrock.
_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), TEXT),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_content"), THOUGHT),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), CALL),
    **dict.fromkeys(("tool_result", "function_response", "function_call_output"), RESULT),
}
_MEDIA = ("image", "audio", "video", "file", "document", "inline_data")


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
