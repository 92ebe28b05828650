"""Rendering a chat template as transformers does. A file's template is untrusted code."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cogexp.errors import LlamaError, first_line

# Templates that write today's date would make scores change from day to day.
_DATE = datetime(2024, 7, 26)


class TemplateError(LlamaError):
    """A chat template is malformed, or refuses a conversation."""


class _GenerationTag(Extension):
    """transformers' `{% generation %}` marks the answers, and writes nothing itself."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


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
            messages=messages,
            tools=tools or None,
            documents=None,
            add_generation_prompt=add_generation_prompt,
            **variables,
        )
    except Exception as error:  # a template can raise whatever Python can
        raise TemplateError(f"The chat template fails: {first_line(error)}") from error


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_DATE.strftime)
    return sandbox.from_string(template)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
