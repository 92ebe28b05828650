"""`cogexp evaluate`: score any GGUF files side by side."""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cogexp import console
from cogexp.cli.arguments import gpu_layers
from cogexp.errors import ConfigError
from cogexp.files import write_text
from cogexp.results import finite, json_line

if TYPE_CHECKING:
    from cogexp.evaluate.side_by_side import Settings

_NEEDS = {
    "chunks": "text",
    **dict.fromkeys(["mcp", "cases", "grammar", "replies", "max_reply_tokens"], "tools"),
    **dict.fromkeys(["temperature", "top_k", "seed"], "tools"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = _within(int, 1)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="GGUF")
    add("--json", action="store_true", help="print JSON instead of a table")

    add = parser.add_argument_group("perplexity and KL divergence").add_argument
    add("--text", type=Path, metavar="FILE", help="a UTF-8 text to score")
    add("--chunks", type=count, metavar="N", help="score only its first N chunks")
    add("--reference", type=Path, metavar="GGUF", help="default: the file with the most bits")

    add = parser.add_argument_group("tool calls").add_argument
    add("--tools", metavar="FILE", help="rts, a BFCL file, or chats with tool calls")
    add("--mcp", metavar="SOURCE", help="the chats' tools: a saved tools/list reply, or a command")
    add("--cases", type=count, metavar="N", help="score a fixed sample of N cases")
    add("--grammar", action="store_true", help="also ask with decoding held to the schemas")
    add("--replies", type=Path, metavar="FILE", help="write each reply and its verdict here")
    add("--max-reply-tokens", type=count, metavar="N", help="default: by the expected reply")
    add("--temperature", type=_within(float, 0), default=0.0, metavar="T", help="default: 0")
    add("--top-k", type=_within(int, 0), default=0, metavar="K", help="default: 0, all tokens")
    add("--top-p", type=_within(float, 0, 1), default=1.0, metavar="P", help="default: 1")
    add("--seed", type=_within(int, 0), default=0, metavar="N", help="default: 0")

    add = parser.add_argument_group("llama.cpp").add_argument
    add("--threads", type=count, metavar="N", help="default: OMP_NUM_THREADS, or else all cores")
    add(
        "--context",
        type=_within(int, 8),
        metavar="N",
        help="tokens in a chunk of text (default: 512), and at most in a tool case",
    )
    add("--gpu-layers", type=gpu_layers, default="auto", metavar="N", help="default: auto")


def _within(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) <= most or value == math.inf:
            limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be {limits}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in its own message
    return parse


def run(options: argparse.Namespace) -> int:
    from cogexp.evaluate.side_by_side import score_files
    from cogexp.evaluate.tables import side_by_side

    scored = score_files(options.files, options.reference, _settings(options))
    results = [item.result for item in scored]
    if options.json:
        print(json.dumps(finite([asdict(result) for result in results]), indent=2))
    else:
        print(side_by_side(results))
    if options.replies:
        lines = [{"path": item.result.path, **asdict(x)} for item in scored for x in item.lines]
        write_text(options.replies, "".join(map(json_line, lines)))
    elif options.tools:
        console.say("--replies FILE keeps each reply, with its reason for failing.")
    elif not options.text:
        console.say("To measure quality, add --text FILE or --tools FILE.")
    return 1 if any(result.error for result in results) else 0


def _settings(options: argparse.Namespace) -> "Settings":
    from cogexp.evaluate.side_by_side import Settings
    from cogexp.evaluate.suites import load_suite
    from cogexp.evaluate.text import check_text
    from cogexp.llama.runtime import Sampling

    for name, needed in _NEEDS.items():
        if getattr(options, name) and not getattr(options, needed):
            raise ConfigError(f"--{name.replace('_', '-')} needs --{needed}.")
    if options.text:
        check_text(options.text)
    suite = load_suite(options.tools, options.mcp, options.cases) if options.tools else None
    if suite:
        suite.warn_of_unlisted_tools("--mcp")
    if suite and len(suite.cases) < suite.total:
        console.say(f"Scoring {len(suite.cases)} of the {suite.total} cases.")
    return Settings(
        text=options.text,
        max_chunks=options.chunks,
        cases=suite.cases if suite else [],
        grammar=options.grammar,
        max_reply_tokens=options.max_reply_tokens,
        sampling=Sampling(
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            seed=options.seed,
        ),
        context=options.context,
        threads=options.threads,
        gpu_layers=options.gpu_layers,
    )
