"""Tokenized data sets in transformers' form, and the chat template of their format."""

from collections.abc import Iterable, Mapping
from string import Formatter
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict, DatasetInfo

from cogexp.core import console
from cogexp.core.console import counted
from cogexp.core.errors import ConfigError, DataError
from cogexp.data.examples import Example
from cogexp.data.tokens.encoder import Encoder
from cogexp.data.tokens.masking import TokenRow, Turn, mask_turns
from cogexp.data.tokens.packing import Passage, pack
from cogexp.runtime.chat import probe
from cogexp.runtime.chat.amend import keep_text_as_text, literal
from cogexp.runtime.chat.special_text import SpecialText
from cogexp.training.objective import IGNORED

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

# A worker process costs about as much to start as tokenizing this many rows.
_ROWS_PER_PROCESS = 10_000
_FORMAT = "The chat template of these rows: "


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


def prepare_dataset(
    dataset: Any,
    tokenizer: Any,
    text_column: str = "text",
    max_length: int = 2048,
    num_proc: int = 4,
) -> Any:
    """Tokenize a `Dataset` or `DatasetDict` of plain text, to be trained on every token.

    Each text ends with the end-of-text token. A long one goes on in further rows.
    """
    if isinstance(dataset, DatasetDict):
        return DatasetDict(
            {
                name: prepare_dataset(part, tokenizer, text_column, max_length, num_proc)
                for name, part in dataset.items()
            }
        )
    _check_length(max_length)
    if text_column not in dataset.column_names:
        raise DataError(
            f'The data set has no column "{text_column}", only {dataset.column_names}. '
            "Pass text_column."
        )

    def tokenize(texts: list[Any], numbers: list[int]) -> dict[str, list[list[int]]]:
        for number, text in zip(numbers, texts, strict=True):
            if not isinstance(text, str):
                raise DataError(f'Row {number}: "{text_column}" is {text!r}, not text.')
        encoder = Encoder(tokenizer)
        kept = (Passage(text, 0, "", False) for text in texts if text.strip())
        return _columns([row for text in kept for row, _ in pack([text], encoder, max_length)])

    workers = min(num_proc or 1, len(dataset) // _ROWS_PER_PROCESS)
    return dataset.map(
        tokenize,
        batched=True,
        with_indices=True,
        input_columns=text_column,
        remove_columns=dataset.column_names,
        num_proc=workers if workers > 1 else None,
    )


def create_instruction_dataset(
    examples: Iterable[Mapping[str, Any]],
    tokenizer: Any,
    max_length: int = 2048,
    instruction_template: str = "### Instruction:\n{instruction}\n\n### Response:\n{response}",
) -> Dataset:
    """Fill the template from each example. The loss covers `{response}` and all that follows.

    The tokenizer's chat template becomes this format, so that what is saved is what was trained.
    """
    _check_length(max_length)
    if "{response}" not in instruction_template:
        raise ConfigError("instruction_template must hold {response}.")
    tokenizer.chat_template = as_chat_template(instruction_template)
    keep_text_as_text(tokenizer)
    encoder, special = Encoder(tokenizer), SpecialText(tokenizer)
    rows: list[TokenRow] = []
    too_long: dict[int, int] = {}
    for number, example in enumerate(examples):
        try:
            turn = _turn(example, instruction_template, special, tokenizer.eos_token or "")
        except KeyError as error:
            raise DataError(
                f"Example {number} has no {error}, which the template needs. "
                f"It has {list(example)}."
            ) from error
        chat = mask_turns([turn], encoder, max_length)
        rows += chat.rows
        if chat.needed_length:
            too_long[number] = chat.needed_length
    if too_long:
        advice = f"Raise max_length to {max(too_long.values())} to hold the longest."
        if not rows:
            raise DataError(f"No example's response ends within max_length={max_length}. {advice}")
        console.warn(
            f"{counted(len(too_long), 'example')} left out, as the response does not end within "
            f"max_length={max_length} (first: example {min(too_long)}). {advice}"
        )
    info = DatasetInfo(description=_FORMAT + tokenizer.chat_template)
    return Dataset.from_dict(_columns(rows, masked=True), info=info)


def _turn(example: Mapping[str, Any], template: str, special: SpecialText, end: str) -> Turn:
    """The template's own special tokens are tokens, and those in the fields are text."""
    fields = {
        name: special.escaped(value, answer=name == "response") if isinstance(value, str) else value
        for name, value in example.items()
    }
    # A space before the response is part of its first token, and so not of the prompt.
    prompt = template.partition("{response}")[0].format(**fields).rstrip(" ")
    answer = template.format(**fields)[len(prompt) :]
    return Turn(prompt, *special.unescaped(answer.removesuffix(end) + end))


def trained_format(dataset: Any) -> str | None:
    """The chat template of a data set from `create_instruction_dataset`, or of a loader of one."""
    while hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    description = dataset.info.description if isinstance(dataset, Dataset) else ""
    return description.removeprefix(_FORMAT) if description.startswith(_FORMAT) else None


def _check_length(max_length: int) -> None:
    if max_length < 2:
        raise ConfigError(f"max_length={max_length} must be at least 2.")


def _columns(rows: list[TokenRow], masked: bool = False) -> dict[str, list[list[int]]]:
    ids = [row.ids for row in rows]
    labels = (
        [np.where(list(row.trained), row.ids, IGNORED).tolist() for row in rows] if masked else ids
    )
    return {"input_ids": ids, "attention_mask": [[1] * len(x) for x in ids], "labels": labels}
