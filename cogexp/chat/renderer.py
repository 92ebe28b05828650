"""A tokenizer's chat template at work: the prompt of a conversation, and its ids."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from cogexp.chat.sandbox import render_chat
from cogexp.errors import ModelError

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None


class Renderer:
    """Renders as `apply_chat_template` does, but with the date pinned."""

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            raise ModelError("The model has no chat template, so it cannot be given a chat.")
        self._tokenizer = tokenizer
        self._variables = {**tokenizer.special_tokens_map, **(template_kwargs or {})}

    def __call__(self, messages: Sequence[Message], tools: Tools, *, prompt: bool) -> str:
        """With `prompt`, the text ends where the assistant's next turn begins."""
        template = self._tokenizer.get_chat_template(tools=tools or None)
        turns = [_for_template(message) for message in messages]
        return render_chat(template, turns, tools, prompt, **self._variables)


def render_prompt(
    tokenizer: Any,
    messages: Sequence[Message],
    tools: Tools = None,
) -> str:
    """The text after which training saw the assistant answer `messages`."""
    return Renderer(tokenizer)(messages, tools, prompt=True)


def encode(tokenizer: Any, text: str) -> list[int]:
    """A rendered prompt's ids. As in llama-server, a BOS that is due comes exactly once."""
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
    return with_bos(ids, added_bos(tokenizer))


def added_bos(tokenizer: Any) -> int | None:
    """The token that this tokenizer puts before every text, if any."""
    first = tokenizer.encode("a")[:1]
    return first[0] if first != tokenizer.encode("a", add_special_tokens=False)[:1] else None


def with_bos(ids: list[int], bos: int | None) -> list[int]:
    return ids if bos is None or ids[:1] == [bos] else [bos, *ids]


def _for_template(message: Message) -> dict[str, Any]:
    """Templates expect a call's arguments as an object, where OpenAI's shape has JSON text."""
    turn = {"content": ""} | {key: value for key, value in message.items() if value is not None}
    if "reasoning_content" in turn:
        turn["thinking"] = turn["reasoning_content"]  # its name in some templates
    if "tool_calls" in turn:
        return turn | {"tool_calls": [_with_parsed_arguments(c) for c in message["tool_calls"]]}
    return turn


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        return call
    return {**call, "function": {**call["function"], "arguments": json.loads(arguments)}}
