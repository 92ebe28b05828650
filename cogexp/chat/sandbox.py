"""Rendering a chat template as transformers does. A file's template is untrusted code."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from cogexp.errors import ModelError, first_line

# With today's date, the same data would give other tokens tomorrow. Llama 3.1 has this one fixed.
PINNED_DATE = datetime(2024, 7, 26)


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
