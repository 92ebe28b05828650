"""Amending a chat template that would lose data, so that what is served is what was trained.

An amendment is a prelude to the model's own template, which keeps its turn markers and renders
other chats as before.
"""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cogexp.chat import probe
from cogexp.chat.probe import calling, render, result, say, tool
from cogexp.errors import ModelError


def amend_template(
    tokenizer: Any,
    features: Collection[str],
    template_kwargs: Mapping[str, Any] | None = None,
    system: str | None = None,
) -> list[str]:
    """Give `tokenizer` a template that shows all that the data holds. Returns what was changed.

    `features` has "system" where the data has system turns, "tools" where it lists tools,
    "calls" where it calls them and "results" where they answer. `system` becomes the system turn
    of every chat that has none.
    """

    def shows(feature: str, call_id: str = probe.CALL_ID) -> bool:
        return _shows(tokenizer, feature, template_kwargs, call_id)

    changes = []
    if not tokenizer.chat_template:
        if tokenizer.eos_token is None:
            raise ModelError(
                "The tokenizer has no chat template and no end-of-text token, so answers could "
                "never end. Set its eos_token."
            )
        tokenizer.chat_template = _source("instruction")
        changes.append('The model has no chat template: using "### Instruction / ### Response".')
    loses_tools = not all(shows(x) for x in ("tools", "calls", "results") if x in features)
    if (loses_tools or system or "system" in features) and not shows("system"):
        _prepend(tokenizer, _source("system"))
        changes.append("The model's chat template has no system turn: it opens the user's turn.")
    if loses_tools:
        _prepend(tokenizer, _source("tools"))
        changes.append(
            "The model's chat template leaves out tools or their calls: using one that shows them."
        )
    elif "calls" in features and not shows("calls", "call_with_a_long_id"):
        _prepend(tokenizer, _source("call_ids"))
        changes.append("The model's chat template takes only call ids of nine characters: adapted.")
    if system:
        _prepend(tokenizer, _source("default_system").replace("SYSTEM", literal(system)))
    return changes


def literal(value: Any) -> str:
    """A value in Jinja, with only the escapes that llama.cpp's engine knows too."""
    if isinstance(value, str):
        escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"}
        return f'"{value.translate(str.maketrans(escapes))}"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    return "none" if value is None else json.dumps(value)


def _shows(tokenizer: Any, feature: str, kwargs: Mapping[str, Any] | None, call_id: str) -> bool:
    """Whether a word that is given only as `feature` reaches the rendered text."""
    user, call = say("user", probe.ASKED), calling(id=call_id)
    word, chat = {
        "system": (probe.SYSTEM, [say("system", probe.SYSTEM), user]),
        "tools": (probe.PURPOSE, [user]),
        "calls": (probe.ARGUMENTS["at"], [user, call]),
        "results": (probe.RESULTS[0], [user, call, result(id=call_id)]),
    }[feature]
    tools = None if feature == "system" else [tool()]
    return word in (render(tokenizer, chat, tools, feature != "calls", kwargs) or "")


def _prepend(tokenizer: Any, prelude: str) -> None:
    """Once only, since a model that is trained on has the preludes of its earlier runs."""

    def amended(template: str) -> str:
        return prelude + template.replace(prelude, "")

    own = tokenizer.chat_template
    named = isinstance(own, dict)
    tokenizer.chat_template = {k: amended(v) for k, v in own.items()} if named else amended(own)


def _source(name: str) -> str:
    return (Path(__file__).parent / "jinja" / f"{name}.jinja").read_text(encoding="utf-8")
