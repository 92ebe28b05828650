"""Tokenized data sets in transformers' form, and the chat template of their format."""

from collections.abc import Iterable, Mapping
from string import Formatter
from typing import Any

from datasets import Dataset, DatasetDict, DatasetInfo

from cogexp.core import console
from cogexp.core.errors import ConfigError, DataError
from cogexp.data.examples import Example
from cogexp.data.tokens.encoder import Encoder
from cogexp.runtime.chat import probe
from cogexp.runtime.chat.amend import literal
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

_COLUMNS = ("input_ids", "attention_mask", "labels")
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
        kept = [text for text in texts if text.strip()]
        rows = []
        for ids in tokenizer(kept)["input_ids"] if kept else []:
            twice = ids[:2] == [tokenizer.bos_token_id] * 2  # the text brought its own
            ids = _ended(ids[twice:], tokenizer)
            # A row's first token is never predicted, so it repeats the last one of the row before.
            starts = range(0, len(ids) - 1, max_length - 1)
            rows += [ids[start : start + max_length] for start in starts]
        return _columns(rows, rows)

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
    before, marker, _ = instruction_template.partition("{response}")
    if not marker:
        raise ConfigError("instruction_template must hold {response}.")
    rows, labels, cut = [], [], 0
    chat_template, encoder = as_chat_template(instruction_template), Encoder(tokenizer)
    for number, example in enumerate(examples):
        try:
            prompt, text = before.format(**example), instruction_template.format(**example)
        except KeyError as error:
            raise DataError(
                f"Example {number} has no {error}, which the template needs. "
                f"It has {list(example)}."
            ) from error
        # A space before the response is part of its first token, and so not of the prompt.
        prompt = prompt.rstrip(" ")
        asked = encoder.prompt(prompt)
        ids, start = (
            _ended(asked + encoder.after(prompt, text[len(prompt) :]), tokenizer),
            len(asked),
        )
        if start >= max_length:
            raise DataError(
                f"Example {number}: the prompt alone has {start} tokens, which leaves none "
                f"for the response. Raise max_length above {max_length}."
            )
        cut += len(ids) > max_length
        rows.append(ids[:max_length])
        labels.append(([IGNORED] * start + ids[start:])[:max_length])
    if cut:
        console.warn(f"{cut} of {len(rows)} examples were cut to max_length={max_length}.")
    tokenizer.chat_template = chat_template
    info = DatasetInfo(description=_FORMAT + chat_template)
    return Dataset.from_dict(_columns(rows, labels), info=info)


def trained_format(dataset: Any) -> str | None:
    """The chat template of a data set from `create_instruction_dataset`, or of a loader of one."""
    while hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    description = dataset.info.description if isinstance(dataset, Dataset) else ""
    return description.removeprefix(_FORMAT) if description.startswith(_FORMAT) else None


def _check_length(max_length: int) -> None:
    if max_length < 2:
        raise ConfigError(f"max_length={max_length} must be at least 2.")


def _ended(ids: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def _columns(rows: list[list[int]], labels: list[list[int]]) -> dict[str, list[list[int]]]:
    return dict(zip(_COLUMNS, (rows, [[1] * len(row) for row in rows], labels), strict=True))
