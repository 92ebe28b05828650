"""Amending a chat template that would lose data, so that what is served is what was trained.

An amendment is a prelude to the model's own template, which keeps its turn markers and renders
other chats as before.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from cogexp.core.errors import ModelError
from cogexp.runtime.chat import probe
from cogexp.runtime.chat.probe import calling, render, result, say, tool
from cogexp.runtime.chat.renderer import PINNED_DATE

_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


def amend_template(
    tokenizer: Any,
    features: Collection[str],
    template_kwargs: Mapping[str, Any] | None = None,
    system: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
) -> list[str]:
    """Give `tokenizer` a template that shows all that the data holds. Returns what was changed.

    `features` has "system" where the data has system turns, "tools" where it lists tools,
    "calls" where it calls them, "results" where they answer, and "training" where it is learnt.
    `system` and `tools` become those of every chat that has none, and `template_kwargs` are
    written into the template.
    """

    def shows(feature: str, call_id: str = probe.CALL_ID) -> bool:
        return _shows(tokenizer, feature, call_id)

    changes = []
    if not tokenizer.chat_template:
        if tokenizer.eos_token is None:
            raise ModelError(
                "The tokenizer has no chat template and no end-of-text token, so answers could "
                "never end. Set its eos_token."
            )
        tokenizer.chat_template = _source("instruction")
        changes.append('The model has no chat template: using "### Instruction / ### Response".')
    if tools and isinstance(tokenizer.chat_template, dict):  # a request without tools needs it too
        tokenizer.chat_template = tokenizer.get_chat_template(tools=tools)
    if {"tools", "training"} <= set(features):
        _set(tokenizer, "tools", None)  # those that an earlier run's rows shared
    _pin(tokenizer, template_kwargs or {})
    # llama-server knows LFM2's template by these words, and then parses calls in no other form.
    if (
        "calls" in features
        and "List of tools: " in str(tokenizer.chat_template)
        and not shows("calls")
    ):
        _prepend(tokenizer, _source("python_calls"))
        changes.append("The model's chat template leaves out calls: writing them as LFM2 does.")
    loses_tools = not all(shows(x) for x in ("tools", "calls", "results") if x in features)
    # llama-server cannot parse OLMo 3's calls, so a model that is trained on calls learns ours.
    own = str(tokenizer.chat_template)
    if {"calls", "training"} <= set(features) and "<function_calls>" in own:
        loses_tools |= "<tool_call>" not in own
    if (loses_tools or system or "system" in features) and not shows("system"):
        _prepend(tokenizer, _source("system"))
        changes.append("The model's chat template has no system turn: it opens the user's turn.")
    if loses_tools:
        _prepend(tokenizer, _source("tools"))
        changes.append(
            "The model's chat template leaves out tools or their calls, or llama-server "
            "cannot parse them: using one that shows them."
        )
    elif "calls" in features and not shows("calls", "call_with_a_long_id"):
        _prepend(tokenizer, _source("call_ids"))
        changes.append("The model's chat template takes only call ids of nine characters: adapted.")
    if system:
        _prepend(tokenizer, _source("default_system").replace("SYSTEM", literal(system)))
    if tools:
        _set(tokenizer, "tools", f"tools or {literal(list(tools))}")
    return changes


def _pin(tokenizer: Any, variables: Mapping[str, Any]) -> None:
    """Fix what a server would fill in by itself: today's date, and thinking turned on."""
    _rewrite(
        tokenizer, lambda text: _TODAY.sub(lambda m: literal(PINNED_DATE.strftime(m[2])), text)
    )
    if re.search("tools is (not )?none", str(tokenizer.chat_template)):
        _prepend(tokenizer, "{%- set tools = tools or none -%}")  # a server leaves it undefined
    chat = [say("user", probe.ASKED)]
    usual = render(tokenizer, chat)
    served = {
        "date_string": ("1 Jan 1970", PINNED_DATE.strftime("%d %b %Y")),
        "enable_thinking": (True, False),
    }
    defaults = {
        name: ours
        for name, (theirs, ours) in served.items()
        if render(tokenizer, chat, template_kwargs={name: theirs}) != usual
    }
    for name, value in (defaults | dict(variables)).items():
        _set(tokenizer, name, literal(value))


def _set(tokenizer: Any, name: str, expression: str | None) -> None:
    """In place of an earlier run's value, which None only takes away."""
    start, end = f"{{#- pinned -#}}{{%- set {name} = ", " -%}{#- end -#}"
    earlier = re.compile(f"{re.escape(start)}.*?{re.escape(end)}")
    line = start + expression + end if expression else ""
    _rewrite(tokenizer, lambda text: line + earlier.sub("", text))


def literal(value: Any) -> str:
    """A value in Jinja, with only the escapes that llama.cpp's engine knows too."""
    if isinstance(value, str):
        escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"}
        return f'"{value.translate(str.maketrans(escapes))}"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, float):  # its lexer reads no exponents
        return f'("{value}" | float)' if "e" in str(value) else str(value)
    return "none" if value is None else json.dumps(value)


def _shows(tokenizer: Any, feature: str, call_id: str) -> bool:
    """Whether a word that is given only as `feature` reaches the rendered text."""
    user, call = say("user", probe.ASKED), calling(id=call_id)
    word, chat = {
        "system": (probe.SYSTEM, [say("system", probe.SYSTEM), user]),
        "tools": (probe.PURPOSE, [user]),
        "calls": (probe.ARGUMENTS["at"], [user, call]),
        "results": (probe.RESULTS[0], [user, call, result(id=call_id)]),
    }[feature]
    tools = None if feature == "system" else [tool()]
    return word in (render(tokenizer, chat, tools, feature != "calls") or "")


def _prepend(tokenizer: Any, prelude: str) -> None:
    """Once only, since a model that is trained on has the preludes of its earlier runs."""

    _rewrite(tokenizer, lambda template: prelude + template.replace(prelude, ""))


def _rewrite(tokenizer: Any, amended: Callable[[str], str]) -> None:
    own = tokenizer.chat_template
    named = isinstance(own, dict)
    tokenizer.chat_template = {k: amended(v) for k, v in own.items()} if named else amended(own)


def _source(name: str) -> str:
    return (Path(__file__).parent / "jinja" / f"{name}.jinja").read_text(encoding="utf-8")
