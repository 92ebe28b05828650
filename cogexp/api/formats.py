"""The format that a model is trained in through the Python API, as its chat template."""

from string import Formatter
from typing import Any

from cogexp import console
from cogexp.chat import probe
from cogexp.chat.amend import literal
from cogexp.data.examples import Example
from cogexp.errors import ConfigError

_SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
_TEMPLATE = """\
{%- set system = messages[0]['content'] if messages[0]['role'] == 'system' else '' -%}
@OPENING@{%- for message in messages -%}
    {%- if message['role'] == 'assistant' -%}
        {{- @ANSWER@ + eos_token + '\\n\\n' -}}
    {%- elif message['role'] != 'system' -%}
        {{- @PROMPT@ -}}
    {%- endif -%}
{%- endfor -%}"""
_SYSTEM_FIRST = "{%- if system -%}{{- system + '\\n\\n' -}}{%- endif -%}\n"


def as_chat_template(instruction_template: str) -> str:
    """The user's message takes the place of the fields before `{response}`."""
    before, _, after = instruction_template.partition("{response}")
    pieces = [(text, name) for text, name, _, _ in Formatter().parse(before.rstrip(" "))]
    asked = [at for at, (_, name) in enumerate(pieces) if name and name not in _SYSTEM_FIELDS]
    if not asked:
        raise ConfigError("instruction_template must hold a field before {response}.")
    first, last = asked[0], asked[-1]
    if last > first:
        inner = "".join(f"{text}{{{name}}}" for text, name in pieces[first + 1 : last + 1])
        shape = f"{{{pieces[first][1]}}}{inner}"
        console.warn(f"a chat has one message for all fields. Once served, ask as in {shape!r}.")
    prompt = []
    for at, (text, name) in enumerate(pieces):
        if not first < at <= last:
            prompt.append(literal(text))
            prompt += ["message['content']" if at == first else "system"] if name else []
    ending = "".join(text for text, *_ in Formatter().parse(after))
    space = before[len(before.rstrip(" ")) :]
    values = {
        "OPENING": "" if "system" in prompt else _SYSTEM_FIRST,
        "PROMPT": " + ".join(prompt),
        "ANSWER": f"{literal(space)} + message['content'] + {literal(ending)}",
    }
    return "".join(values.get(part, part) for part in _TEMPLATE.split("@"))


def warn_of_another_format(tokenizer: Any, example: Example) -> None:
    """For rows that the user tokenized: a server would ask in the template's format, not theirs."""
    prompt = example.ids[: int(example.trained.argmax())]
    rendered = probe.render(tokenizer, [probe.say("user", probe.ASKED)])
    if len(prompt) < 2 or not rendered:
        return
    lead_in = rendered.rpartition(probe.ASKED)[2].strip()
    if lead_in not in tokenizer.decode(example.ids, clean_up_tokenization_spaces=False):
        console.warn(
            f"the rows are not in the tokenizer's chat format, whose prompts end in {lead_in!r}. A "
            "server would ask in that format. Set tokenizer.chat_template to the one you train in."
        )
