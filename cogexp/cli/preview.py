"""`cogexp preview`: how a data file is read, and which tokens are trained on."""

import argparse
import heapq
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cogexp.cli.arguments import add_data_overrides
from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ConfigError
from cogexp.data.read.rows import whole_request
from cogexp.data.read.sources import find_sources
from cogexp.data.records.reading import Item, ReadCounts, read_items, reading_lines
from cogexp.launch.data_options import data_config

if TYPE_CHECKING:
    from cogexp.data.examples import Example, Split

_SHOWN_CHARACTERS = 400  # of one turn, or one stretch of tokens
_BAR_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="file, folder, glob or hub id, as data.path")
    add_data_overrides(parser)
    parser.usage = "%(prog)s FILE [data.KEY=VALUE ...] [options]"
    parser.add_argument("--model", metavar="NAME", help="show the tokens as this model gets them")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="to show (default 3)")
    parser.add_argument("--full", action="store_true", help="do not shorten long texts")
    parser.add_argument("--json", action="store_true", help="print every record, one a line")


def run(options: argparse.Namespace) -> int:
    cfg = data_config(options.file, options.overrides)
    if options.examples < 0:
        raise ConfigError(f"--examples {options.examples} must be at least 0.")
    if options.model:
        _show_tokens(cfg, options)
    elif options.json:
        _print_json(item.record for item in read(cfg))
    else:
        shown = [item for index, item in enumerate(read(cfg)) if index < options.examples]
        for item in shown:
            _print(f"\n── {item.source}\n" + "\n".join(_record_lines(item.record, options.full)))
    return 0


def read(cfg: DataConfig) -> Iterator[Item]:
    """Every item, and then a word on what was read. Nothing is stored."""
    from cogexp.evaluate.task import ROWS_READ, task_from

    sample: list[tuple[int, int, dict[str, Any]]] = []  # by the least digests, so from all over
    request, counts, digests = whole_request(cfg.path, cfg), ReadCounts(), set()
    sources = find_sources(cfg.path, request)
    with console.progress("Reading", None, " rows") as bar:
        for item in read_items(cfg.path, sources, request, counts):
            digests.add(digest := item.digest())
            keep = heapq.heappush if len(sample) < 4 * ROWS_READ else heapq.heappushpop
            keep(sample, (digest, counts.rows, {} if counts.is_text else item.record))
            bar.update()
            yield item
    name = sources[0].name if len(sources) == 1 else cfg.path
    for line in reading_lines(name, counts, counts.rows - len(digests)):
        console.say(line)
    task = task_from([record for *_, record in sample], counts.labelled)
    console.say(task.announcement(ScoringConfig()))


def _print_json(records: Iterable[dict[str, Any]]) -> None:
    """All or nothing: a bad row late in the file must not leave output that looks whole."""
    with tempfile.SpooledTemporaryFile(10_000_000, "w+") as spool:
        for record in records:
            spool.write(json.dumps(record) + "\n")
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)


def _print(text: str, *, is_printable: bool = False) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    text = text if is_printable else console.printable(text)
    print(text.encode(encoding, "backslashreplace").decode(encoding))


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


def _show_tokens(cfg: DataConfig, options: argparse.Namespace) -> None:
    from cogexp.core.store import Store
    from cogexp.data.prepare import prepare_file
    from cogexp.evaluate.task import task_of
    from cogexp.models.source import locate
    from cogexp.models.tokenizer import load_tokenizer

    find_sources(cfg.path, whole_request(cfg.path, cfg))  # a wrong path fails before any download
    tokenizer = load_tokenizer(locate(options.model, weights=False).tokenizer_folder)
    with tempfile.TemporaryDirectory() as folder:
        tokenizer, split = prepare_file(cfg.path, cfg, tokenizer, Store(Path(folder)), part="data")
        console.say(task_of(split).announcement(ScoringConfig()))
        if options.json:
            _print_json(split.records)
            return
        colour = _wants_colour()
        _print(f"\nTrained tokens are {'green' if colour else 'between ⟦ and ⟧'}.")
        for example in split.examples[: options.examples]:
            counts = f"{len(example.ids):,} tokens, {example.trained.sum():,} trained"
            _print(f"\n── {example.source}: {counts}")
            _print(_marked(example, tokenizer, colour, options.full), is_printable=True)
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
