"""`cogexp preview`: how a data file is read, and which tokens are trained on."""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cogexp.api.previews import Preview
from cogexp.cli.arguments import add_overrides
from cogexp.core import console
from cogexp.core.errors import ConfigError

if TYPE_CHECKING:
    from cogexp.data.examples import Example, Split

_SHOWN_CHARACTERS = 400  # of one turn, or one stretch of tokens
_BAR_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="file, folder, glob or hub id, as data.path")
    add_overrides(parser, "KEY=VALUE")
    parser.usage = "%(prog)s FILE [KEY=VALUE ...] [options]"
    parser.add_argument("--model", metavar="NAME", help="show the tokens as this model gets them")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="to show (default 3)")
    parser.add_argument("--full", action="store_true", help="do not shorten long texts")
    parser.add_argument("--json", action="store_true", help="print every record, one a line")


def run(options: argparse.Namespace) -> int:
    if options.examples < 0:
        raise ConfigError(f"--examples {options.examples} must be at least 0.")
    if re.match(r"\+*[\w.]+=", options.file) and not Path(options.file.split("/")[0]).exists():
        preview = Preview(None, [options.file, *options.overrides])  # they name the data too
    else:
        preview = Preview(options.file, options.overrides)
    if options.model:
        preview.tokens(options.model, partial(_show_tokens, options))
    elif options.json:
        preview.read(lambda items: _print_json(item.record for item in items))
    else:
        first = preview.read(lambda xs: [x for at, x in enumerate(xs) if at < options.examples])
        for item in first:
            _print(f"\n── {item.source}\n" + "\n".join(_record_lines(item.record, options.full)))
    return 0


def _print_json(records: Iterable[dict[str, Any]]) -> None:
    """All or nothing: a bad row late in the file must not leave output that looks whole."""
    with tempfile.SpooledTemporaryFile(10_000_000, "w+") as spool:
        for record in records:
            spool.write(json.dumps(record) + "\n")
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)


def _print(text: str) -> None:
    print(console.printable(text))


def _shorten(text: str, full: bool) -> str:
    if full or len(text) <= _SHOWN_CHARACTERS + 50:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]} … {len(text) - 2 * half:,} more characters … {text[-half:]}"


def _record_lines(record: dict[str, Any], full: bool) -> Iterator[str]:
    entries = [("text", record["text"])] if "text" in record else []
    if "tools" in record:
        entries.append(("tools", ", ".join(tool["function"]["name"] for tool in record["tools"])))
    for turn in record.get("messages", ()):
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        entries.append(("thinking", turn.get("reasoning_content")))
        entries.append(("untrained" if turn.get("weight") == 0 else turn["role"], turn["content"]))
        entries += [("call", f"{call['name']} {call['arguments']}") for call in calls]
    entries += [("rejected", turn["content"]) for turn in record.get("rejected", ())]
    for label, text in entries:
        if text:
            yield f"{label:<10} " + _shorten(text, full).replace("\n", "\n" + " " * 11)


def _show_tokens(options: argparse.Namespace, tokenizer: Any, split: "Split") -> None:
    if options.json:
        _print_json(split.records)
        return
    colour = _wants_colour()
    _print(f"\nTrained tokens are {'green' if colour else 'between ⟦ and ⟧'}.")
    for example in split.examples[: options.examples]:
        counts = f"{len(example.ids):,} tokens, {example.trained.sum():,} trained"
        _print(f"\n── {example.source}: {counts}")
        print(_marked(example, tokenizer, colour, options.full))
    _print("\n" + _histogram(split))


def _wants_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))


def _marked(example: "Example", tokenizer: Any, colour: bool, full: bool) -> str:
    opening, closing = ("\x1b[32m", "\x1b[0m") if colour else ("⟦", "⟧")
    pieces = []
    pairs = zip(example.ids.tolist(), example.trained.tolist(), strict=True)
    for trained, stretch in groupby(pairs, key=lambda pair: pair[1]):
        ids = [token for token, _ in stretch]
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        text = console.printable(_shorten(text, full))
        pieces.append(opening + text + closing if trained else text)
    return "".join(pieces)


def _histogram(split: "Split") -> str:
    step = 1
    while step * 12 < split.max_tokens:
        step *= 2
    bins = Counter((len(example.ids) - 1) // step for example in split.examples)
    rows = [
        [f"{index * step + 1:,}–{(index + 1) * step:,}", f"{bins[index]:,}"]
        for index in range(min(bins), max(bins) + 1)
    ]
    header, *lines = console.table(["tokens", "examples"], rows, left=0).splitlines()
    bars = (
        "█" * -(-_BAR_WIDTH * bins[index] // max(bins.values()))
        for index in range(min(bins), max(bins) + 1)
    )
    return "\n".join([header, *(f"{a}  {b}".rstrip() for a, b in zip(lines, bars, strict=True))])
