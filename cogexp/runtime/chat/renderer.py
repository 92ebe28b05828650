"""A chat template at work, rendered as transformers does, and the thoughts in a reply."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from cogexp.core.errors import ModelError, first_line

# With today's date, the same data would give other tokens tomorrow. Llama 3.1 has this one fixed.
PINNED_DATE = datetime(2024, 7, 26)

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None

# Most models' tags, then Gemma 4's and Mistral's.
THINKING_TAGS = {"<think>": "</think>", "<|channel>": "<channel|>", "[THINK]": "[/THINK]"}
OPENINGS = tuple(THINKING_TAGS)
QUOTING = " \"'`"  # after one of these, a closing tag that nothing opened is only mentioned


class TemplateError(ModelError):
    """A chat template is malformed, or refuses a conversation."""


class TemplateRefusal(TemplateError):
    """The chat template is sound Jinja, but cannot render this conversation."""


class _GenerationTag(Extension):
    """transformers' `{% generation %}` marks the answers, and writes nothing itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """Python looks up names such as __html__ by itself, and so outside the sandbox."""

    def __init__(self, /, *args: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name} is unsafe")
        super().__setitem__(name, value)


def render_chat(
    template: str,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None = None,
    add_generation_prompt: bool = True,
    **variables: Any,
) -> str:
    """The prompt. `variables` holds bos_token, eos_token and the template's own switches.

    The sandbox limits what a template can reach, not how long it runs: render a stranger's
    template in a child process with a time limit.
    """
    try:
        return _compile(template).render(
            {"documents": None, **variables},
            messages=messages,
            tools=tools or None,
            add_generation_prompt=add_generation_prompt,
        )
    except jinja2.TemplateSyntaxError as error:
        raise TemplateError(
            f"The chat template is not valid Jinja (line {error.lineno}: {error.message})."
        ) from error
    except Exception as error:  # a template can raise whatever Python can
        raise TemplateRefusal(
            f"the chat template refuses this conversation ({first_line(error)})"
        ) from error


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_refuse, strftime_now=PINNED_DATE.strftime, namespace=_Namespace
    )
    compiled = sandbox.from_string(template)
    compiled.globals = dict(compiled.globals)  # each render copies them, slowly from a ChainMap
    return compiled


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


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


def split_thoughts(text: str, goes_on: bool = False) -> tuple[str, str]:
    """The thoughts that open a turn, and the answer after them, which calls may `go on` from.

    A block that nothing follows is the answer itself. The prompt may have opened the block.
    special_text.jinja has the same rule.
    """
    for opening, closing in THINKING_TAGS.items():
        thoughts, closed, answer = text.partition(closing)
        unopened = opening not in thoughts and thoughts.rstrip(QUOTING) == thoughts
        opens = thoughts.lstrip().startswith(opening) or unopened
        if closed and opens and (answer.strip() or goes_on):
            return thoughts.strip().removeprefix(opening).strip(), answer
    return "", text


def is_still_thinking(reply: str) -> bool:
    return reply.lstrip().startswith(OPENINGS) and not any(
        closing in reply for closing in THINKING_TAGS.values()
    )


def without_thoughts(reply: str, ended: bool = False) -> str:
    """In a text that has `ended`, a tag that is never closed is text too."""
    return "" if not ended and is_still_thinking(reply) else split_thoughts(reply)[1]
