"""What a chat template does, found by rendering small chats with it."""

from collections.abc import Mapping
from typing import Any

from cogexp.data.templates import Renderer, TemplateRefusal

Message = dict[str, Any]

ANSWER = "Seventeen"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds <two> numbers, naïvely & fast.",
            "parameters": {
                "type": "object",
                "properties": {"a": {"type": "integer", "description": "The first."}},
                "required": ["a"],
            },
        },
    }
]


def say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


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
    text = render(tokenizer, [say("user", "Hello"), say("assistant", ANSWER)], prompt=False)
    if text is None or ANSWER not in text:
        return None
    after = text.rpartition(ANSWER)[2].lstrip()
    closers = [
        (len(token.content), id)
        for id, token in tokenizer.added_tokens_decoder.items()
        if after.startswith(token.content)
    ]
    return max(closers)[1] if closers else None
