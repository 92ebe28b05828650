"""Amending a chat template that would lose data, so that what is served is what was trained.

An amendment is a prelude to the model's own template, which keeps its turn markers and renders
other chats as before.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cogexp.core.errors import ModelError
from cogexp.runtime.chat import probe
from cogexp.runtime.chat.probe import calling, render, result, say, tool
from cogexp.runtime.chat.renderer import PINNED_DATE, QUOTING
from cogexp.runtime.chat.special_text import BREAK, SpecialText

_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_KEEPING_TEXT = re.compile(r"\{#- Puts a zero-width .*?End of the zero-width spaces. -#\}\n", re.S)
_MOST_KEYS = 64
# In the template of a task model, which has learnt its system prompt and tools and reads neither.
REQUEST_ALONE = "{#- Only the last request is read. -#}"


def amend_template(
    tokenizer: Any,
    features: Collection[str],
    template_kwargs: Mapping[str, Any] | None = None,
    system: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
) -> list[str]:
    """Give `tokenizer` a template that shows all that the data holds. Returns what was changed.

    `features` has "system" where the data has system turns, "tools" where it lists tools,
    "calls" where it calls them, "remarks" where words go with a call, "results" where tools
    answer, "thoughts" where it reasons, and "training" where it is learnt. `system` and `tools`
    become those of every chat that has none, and `template_kwargs` are written into the template.
    """
    if REQUEST_ALONE in str(tokenizer.chat_template) and "training" not in features:
        return []
    changes, variables = [], dict(template_kwargs or {})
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
    _pin(tokenizer, variables)
    changes += _show_turns(tokenizer, {*features, "system"} if system else set(features))
    if "thoughts" in features and variables.get("enable_thinking", True):
        changes += _show_thoughts(tokenizer, "calls" in features)
    if "training" in features:
        keep_text_as_text(tokenizer)
    if system:
        text = literal(SpecialText(tokenizer).escaped(system))
        _prepend(tokenizer, _source("default_system").replace("SYSTEM", text))
    if tools:
        _set(tokenizer, "tools", f"tools or {SpecialText(tokenizer).escaped(literal(tools))}")
    return changes


def _show_turns(tokenizer: Any, features: set[str]) -> Iterator[str]:
    own = str(tokenizer.chat_template)
    # llama-server knows LFM2's template by these words, and then parses calls in no other form.
    if "calls" in features and "List of tools: " in own and not _shows(tokenizer, "calls"):
        _prepend(tokenizer, _source("python_calls"))
        yield "The model's chat template leaves out calls: writing them as LFM2 does."
    wanted = features & {"tools", "calls", "remarks", "results"}
    loses_tools = not all(_shows(tokenizer, feature) for feature in wanted)
    # llama-server cannot parse OLMo 3's calls, so a model that is trained on calls learns ours.
    if {"calls", "training"} <= features and "<function_calls>" in own:
        loses_tools |= "<tool_call>" not in own
    if (loses_tools or "system" in features) and not _shows(tokenizer, "system"):
        _prepend(tokenizer, _source("system"))
        yield "The model's chat template has no system turn: it opens the user's turn."
    if loses_tools:
        _prepend(tokenizer, _source("tools"))
        yield (
            "The model's chat template leaves out tools, their calls or the words beside them, or "
            "llama-server cannot parse them: using one that shows them."
        )
    elif "calls" in features and not _shows(tokenizer, "calls", "call_with_a_long_id"):
        _prepend(tokenizer, _source("call_ids"))
        yield "The model's chat template takes only call ids of nine characters: adapted."


def _show_thoughts(tokenizer: Any, with_calls: bool) -> Iterator[str]:
    chat, template = [say("user", probe.ASKED)], tokenizer.chat_template
    usual = render(tokenizer, chat)
    _set(tokenizer, "enable_thinking", "true")
    if (prompt := render(tokenizer, chat)) == usual:
        tokenizer.chat_template = template  # a request may still turn it off
    else:
        yield "The data has thoughts: turning the model's thinking on."
    shown = _shows(tokenizer, "thoughts") and (not with_calls or _shows(tokenizer, "plans"))
    if not shown and not (prompt or "").rstrip().endswith("<think>"):
        _prepend(tokenizer, _source("thoughts"))
        yield "The model's chat template leaves out thoughts: writing them between <think> tags."


def keep_text_as_text(tokenizer: Any) -> None:
    """Have the template keep a chat's text from being read as special tokens."""
    special = SpecialText(tokenizer)
    # No token is written whole, since llama-server tells templates apart by those in their source.
    values = {
        "TOKENS": literal(special.halves),
        "TAGS": special.escaped(literal(special.tags)),
        "BREAK": literal(BREAK),
        "QUOTING": literal(QUOTING),
        "SIZE": str(_MOST_KEYS),
        "MAPPING": "{" + ", ".join(f"k[{at}]: v[{at}]" for at in range(_MOST_KEYS)) + "}",
    }
    prelude = "".join(values.get(part, part) for part in _source("special_text").split("@"))
    own = tokenizer.chat_template
    tokenizer.chat_template = _each(own, lambda text: prelude + _KEEPING_TEXT.sub("", text))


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
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, float):  # its lexer reads no exponents
        return f'("{value}" | float)' if "e" in str(value) else str(value)
    return "none" if value is None else json.dumps(value)


def _shows(tokenizer: Any, feature: str, call_id: str = probe.CALL_ID) -> bool:
    """Whether a word that is given only as `feature` reaches the rendered text."""
    user, call = say("user", probe.ASKED), calling(id=call_id)
    thought = {"reasoning_content": probe.THOUGHT}
    word, chat = {
        "system": (probe.SYSTEM, [say("system", probe.SYSTEM), user]),
        "tools": (probe.PURPOSE, [user]),
        "calls": (probe.ARGUMENTS["at"], [user, call]),
        "remarks": (probe.ANSWER, [user, call | {"content": probe.ANSWER}]),
        "results": (probe.RESULTS[0], [user, call, result(id=call_id)]),
        "thoughts": (probe.THOUGHT, [user, say("assistant", probe.ANSWER) | thought]),
        "plans": (probe.THOUGHT, [user, call | thought]),
    }[feature]
    tools = None if feature in ("system", "thoughts") else [tool()]
    return word in (render(tokenizer, chat, tools, chat[-1]["role"] != "assistant") or "")


def _prepend(tokenizer: Any, prelude: str) -> None:
    """Once only, since a model that is trained on has the preludes of its earlier runs."""
    _rewrite(tokenizer, lambda template: prelude + template.replace(prelude, ""))


def _rewrite(tokenizer: Any, amended: Callable[[str], str]) -> None:
    """What keeps text as text stays first, or it would break the tokens that preludes write."""

    def behind_it(text: str) -> str:
        first = found[0] if (found := _KEEPING_TEXT.match(text)) else ""
        return first + amended(text.removeprefix(first))

    tokenizer.chat_template = _each(tokenizer.chat_template, behind_it)


def _each(template: Any, amended: Callable[[str], str]) -> Any:
    named = isinstance(template, dict)
    return {name: amended(text) for name, text in template.items()} if named else amended(template)


def _source(name: str) -> str:
    return (Path(__file__).parent / "jinja" / f"{name}.jinja").read_text(encoding="utf-8")
