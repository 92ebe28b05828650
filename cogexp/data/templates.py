"""Rendering conversations with a model's chat template, and amending templates that lose data."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from cogexp.errors import DataError, ModelError, first_line

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None

# With today's date, the same data would give other tokens tomorrow. Llama 3.1 has this one fixed.
PINNED_DATE = datetime(2024, 7, 26)


class TemplateRefusal(DataError):
    """The chat template cannot render a conversation."""


class Renderer:
    """Renders as `apply_chat_template` does, but with the date pinned."""

    def __init__(self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            raise ModelError("The model has no chat template, so it cannot be given a chat.")
        self._tokenizer = tokenizer
        self._variables = {
            "documents": None,
            "strftime_now": PINNED_DATE.strftime,
            **tokenizer.special_tokens_map,
            **(template_kwargs or {}),
        }

    def __call__(self, messages: Sequence[Message], tools: Tools, *, prompt: bool) -> str:
        """With `prompt`, the text ends where the assistant's next turn begins."""
        template = _compile(self._tokenizer.get_chat_template(tools=tools or None))
        turns = [_for_template(message) for message in messages]
        try:
            return template.render(
                self._variables, messages=turns, tools=tools or None, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefusal(
                f"the model's chat template refuses this conversation ({first_line(error)})"
            ) from error


def render_prompt(
    tokenizer: Any,
    messages: Sequence[Message],
    tools: Tools = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> str:
    """The text after which training saw the assistant answer `messages`."""
    return Renderer(tokenizer, template_kwargs)(messages, tools, prompt=True)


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


def amend_template(
    tokenizer: Any, features: Collection[str], template_kwargs: Mapping[str, Any] | None = None
) -> list[str]:
    """Give `tokenizer` a template that shows all that the data holds. Returns what was changed.

    `features` has "system" where the data has system turns, "tools" where it lists tools,
    "calls" where it calls them and "results" where they answer. An amendment is a prelude to the
    model's own template, which keeps its turn markers and renders other chats as before.
    """
    changes = []
    if not tokenizer.chat_template:
        if tokenizer.eos_token is None:
            raise ModelError(
                "The tokenizer has no chat template and no end-of-text token, so answers could "
                "never end. Set its eos_token."
            )
        tokenizer.chat_template = _source("instruction")
        changes.append('The model has no chat template: using "### Instruction / ### Response".')
    loses_tools = not all(
        _shows(tokenizer, feature, template_kwargs)
        for feature in ("tools", "calls", "results")
        if feature in features
    )
    if (loses_tools or "system" in features) and not _shows(tokenizer, "system", template_kwargs):
        _prepend(tokenizer, "system")
        changes.append("The model's chat template has no system turn: it opens the user's turn.")
    if loses_tools:
        _prepend(tokenizer, "tools")
        changes.append(
            "The model's chat template leaves out tools or their calls: using one that shows them."
        )
    return changes


def _shows(tokenizer: Any, feature: str, template_kwargs: Mapping[str, Any] | None) -> bool:
    """Whether a word that is given only as `feature` reaches the rendered text."""
    word = "zebra_crossing"

    def only_as(name: str) -> str:
        return word if name == feature else "other"

    call_id = "call00001"  # Mistral's templates insist on nine characters
    call = {"name": "look", "arguments": {"at": only_as("calls")}}
    properties = {"at": {"type": "string", "description": "Where."}}
    parameters = {"type": "object", "properties": properties, "required": ["at"]}
    tool = {"name": "look", "description": only_as("tools"), "parameters": parameters}
    user = {"role": "user", "content": "Hello"}
    calls = [{"id": call_id, "type": "function", "function": call}]
    calling = {"role": "assistant", "content": "", "tool_calls": calls}
    result = {"role": "tool", "tool_call_id": call_id, "name": "look", "content": word}
    chats: dict[str, list[Message]] = {
        "system": [{"role": "system", "content": word}, user],
        "tools": [user],
        "calls": [user, calling],
        "results": [user, calling, result],
    }
    tools = None if feature == "system" else [{"type": "function", "function": tool}]
    render = Renderer(tokenizer, template_kwargs)
    try:
        return word in render(chats[feature], tools, prompt=feature != "calls")
    except TemplateRefusal:
        return False


def _prepend(tokenizer: Any, name: str) -> None:
    tokenizer.chat_template = _source(name) + tokenizer.get_chat_template()


def _source(name: str) -> str:
    return (Path(__file__).parent / "jinja" / f"{name}.jinja").read_text(encoding="utf-8")


@lru_cache(maxsize=16)
def _compile(source: str) -> Any:
    # transformers' own sandbox. Its public wrapper cannot be given another clock.
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        template = _compile_jinja_template(source)
    except TemplateSyntaxError as error:
        raise ModelError(
            f"The model's chat template is not valid Jinja (line {error.lineno}: {error.message})."
        ) from error
    template.globals = dict(template.globals)  # each render copies them, slowly from a ChainMap
    return template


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
