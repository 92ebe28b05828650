"""`cogexp evaluate`: score any GGUF files side by side."""

import argparse
import json
from dataclasses import asdict

from cogexp.api.tools import score
from cogexp.cli.arguments import add_runtime, keywords
from cogexp.core import console
from cogexp.core.results import finite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="GGUF", help="or run folders; then any data.KEY=VALUE")
    add("--json", action="store_true", help="print JSON instead of a table")

    add = parser.add_argument_group("perplexity and KL divergence").add_argument
    add("--text", metavar="FILE", help="a UTF-8 text to score")
    add("--chunks", type=int, metavar="N", help="score only its first N chunks")
    add("--reference", metavar="GGUF", help="default: the file with the most bits")

    add = parser.add_argument_group("your own task").add_argument
    add("--data", metavar="FILE", help="questions and answers, read as data.path is")
    add("--off-topic", metavar="FILE", help="requests that should get the file's fallback")
    add("--scorers", nargs="+", metavar="NAME", help="default: auto")
    add("--judge", metavar="GGUF_OR_URL", help="the model that grades, for the judge scorer")
    add("--judge-model", metavar="NAME", help="on a server that has several")
    add("--rubric", metavar="TEXT_OR_FILE", help="what the judge goes by")
    add = parser.add_argument_group("tool calls").add_argument
    add("--tools", metavar="FILE", help="rts, a BFCL file, or chats with tool calls")
    add("--mcp", metavar="SOURCE", help="the chats' tools: a saved tools/list reply, or a command")
    add = parser.add_argument_group("replies").add_argument
    add("--cases", type=int, metavar="N", help="score a fixed sample of N cases")
    add("--grammar", action="store_true", help="also ask with decoding held to a grammar")
    add("--replies", metavar="FILE", help="write each reply and its verdict here")
    add("--max-reply-tokens", type=int, metavar="N", help="default: by the expected reply")
    add("--temperature", type=float, metavar="T", help="default: 0")
    add("--top-k", type=int, metavar="K", help="default: 0, all tokens")
    add("--top-p", type=float, metavar="P", help="default: 1")
    add("--seed", type=int, metavar="N", help="default: 0")

    runtime = parser.add_argument_group("llama.cpp")
    add_runtime(runtime)
    runtime.add_argument(
        "--context",
        type=int,
        metavar="N",
        help="tokens in a chunk of text (default: 512), and at most in a case",
    )


def run(options: argparse.Namespace) -> int:
    from cogexp.evaluate.side_by_side import side_by_side

    results = score(*options.files, **keywords(options, "files"))
    if options.json:
        print(json.dumps(finite([asdict(result) for result in results]), indent=2))
    else:
        print(side_by_side(results))
    if not (options.data or options.tools or options.text):
        console.say("To measure quality, add --data FILE, --text FILE or --tools FILE.")
    elif (options.data or options.tools) and not options.replies:
        console.say("--replies FILE keeps each reply, with its reason for failing.")
    return 1 if any(result.error for result in results) else 0
