"""The parts of a made-up conversation, with which a template shows what it does.

Each text is a word that no template holds, so that it can be found again in what is rendered.
"""

from collections.abc import Mapping
from typing import Any

from cogexp.runtime.chat.renderer import Renderer, TemplateRefusal

Message = dict[str, Any]

SYSTEM, ASKED, ASKED_AGAIN, ANSWER = "SYSTEMTEXT", "FIRSTASK", "NEXTASK", "ANSWERTEXT"
RESULTS = ("FIRSTRESULT", "NEXTRESULT")
NAMES = ("first_tool", "next_tool")
PURPOSE, THOUGHT = "PURPOSETEXT", "THOUGHTTEXT"
PARAMETERS = {
    "type": "object",
    "properties": {"at": {"type": "string", "description": "Where."}},
    "required": ["at"],
}
ARGUMENTS = {"at": "ARGUMENTTEXT"}
CALL_ID = "call0000"  # and a digit: Mistral's templates insist on nine characters


def say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def tool(name: str = NAMES[0], purpose: str = PURPOSE) -> dict[str, Any]:
    function = {"name": name, "description": purpose, "parameters": PARAMETERS}
    return {"type": "function", "function": function}


def calling(count: int = 1, id: str = CALL_ID) -> Message:
    calls = [
        {"id": f"{id}{at}", "type": "function", "function": {"name": name, "arguments": ARGUMENTS}}
        for at, name in enumerate(NAMES[:count])
    ]
    return say("assistant", "") | {"tool_calls": calls}


def result(index: int = 0, id: str = CALL_ID) -> Message:
    return say("tool", RESULTS[index]) | {"tool_call_id": f"{id}{index}", "name": NAMES[index]}


def render(
    tokenizer: Any,
    messages: list[Message],
    tools: list[Any] | None = None,
    prompt: bool = True,
    template_kwargs: Mapping[str, Any] | None = None,
) -> str | None:
    """The chat as training renders it. None with no template, or one that refuses the chat."""
    if not tokenizer.chat_template:
        return None
    try:
        return Renderer(tokenizer, template_kwargs)(messages, tools, prompt=prompt)
    except TemplateRefusal:  # some take no system message, or no tools
        return None


def end_of_turn(tokenizer: Any) -> int | None:
    """The added token with which the template closes an answer, if it has one."""
    text = render(tokenizer, [say("user", ASKED), say("assistant", ANSWER)], prompt=False)
    if text is None or ANSWER not in text:
        return None
    after = text.rpartition(ANSWER)[2].lstrip()
    closers = [
        (len(token.content), id)
        for id, token in tokenizer.added_tokens_decoder.items()
        if after.startswith(token.content)
    ]
    return max(closers)[1] if closers else None
