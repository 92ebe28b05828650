"""`cogexp evaluate`: score any GGUF files side by side."""

import argparse
import json
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from cogexp.cli.arguments import gpu_layers, within
from cogexp.core import console
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ConfigError
from cogexp.core.files import write_text
from cogexp.core.results import QuantResult, finite, json_line
from cogexp.launch.data_options import data_config

if TYPE_CHECKING:
    from cogexp.evaluate.side_by_side import Settings

_ASKING = ("cases", "grammar", "replies", "max_reply_tokens", "temperature", "top_k", "seed")
_NEEDS = {
    "chunks": ["text"],
    "mcp": ["tools"],
    "overrides": ["data"],
    **{name: ["judge"] for name in ("rubric", "judge_model")},
    **{name: ["tools", "data"] for name in (*_ASKING, "scorers", "judge")},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = within(int, 1)
    add = parser.add_argument
    add("files", nargs="+", metavar="GGUF", help="or run folders; then any data.KEY=VALUE")
    add("--json", action="store_true", help="print JSON instead of a table")

    add = parser.add_argument_group("perplexity and KL divergence").add_argument
    add("--text", type=Path, metavar="FILE", help="a UTF-8 text to score")
    add("--chunks", type=count, metavar="N", help="score only its first N chunks")
    add("--reference", type=Path, metavar="GGUF", help="default: the file with the most bits")

    add = parser.add_argument_group("your own task").add_argument
    add("--data", metavar="FILE", help="questions and answers, read as data.path is")
    add("--scorers", nargs="+", metavar="NAME", help="default: auto")
    add("--judge", metavar="GGUF_OR_URL", help="the model that grades, for the judge scorer")
    add("--judge-model", metavar="NAME", help="on a server that has several")
    add("--rubric", metavar="TEXT_OR_FILE", help="what the judge goes by")
    add = parser.add_argument_group("tool calls").add_argument
    add("--tools", metavar="FILE", help="rts, a BFCL file, or chats with tool calls")
    add("--mcp", metavar="SOURCE", help="the chats' tools: a saved tools/list reply, or a command")
    add = parser.add_argument_group("replies").add_argument
    add("--cases", type=count, metavar="N", help="score a fixed sample of N cases")
    add("--grammar", action="store_true", help="also ask with decoding held to a grammar")
    add("--replies", type=Path, metavar="FILE", help="write each reply and its verdict here")
    add("--max-reply-tokens", type=count, metavar="N", help="default: by the expected reply")
    add("--temperature", type=within(float, 0), default=0.0, metavar="T", help="default: 0")
    add("--top-k", type=within(int, 0), default=0, metavar="K", help="default: 0, all tokens")
    add("--top-p", type=within(float, 0, 1), default=1.0, metavar="P", help="default: 1")
    add("--seed", type=within(int, 0), default=0, metavar="N", help="default: 0")

    add = parser.add_argument_group("llama.cpp").add_argument
    add("--threads", type=count, metavar="N", help="default: OMP_NUM_THREADS, or else all cores")
    add(
        "--context",
        type=within(int, 8),
        metavar="N",
        help="tokens in a chunk of text (default: 512), and at most in a case",
    )
    add("--gpu-layers", type=gpu_layers, default="auto", metavar="N", help="default: auto")


def run(options: argparse.Namespace) -> int:
    from cogexp.evaluate.side_by_side import side_by_side

    results = evaluate(options)
    if options.json:
        print(json.dumps(finite([asdict(result) for result in results]), indent=2))
    else:
        print(side_by_side(results))
    if not (options.data or options.tools or options.text):
        console.say("To measure quality, add --data FILE, --text FILE or --tools FILE.")
    elif (options.data or options.tools) and not options.replies:
        console.say("--replies FILE keeps each reply, with its reason for failing.")
    return 1 if any(result.error for result in results) else 0


def evaluate(options: argparse.Namespace) -> list[QuantResult]:
    from cogexp.api.model import find_model
    from cogexp.evaluate.side_by_side import score_files

    options.overrides = [word for word in options.files if re.match(r"\+*data\.[\w.]+=", word)]
    paths = [Path(word) for word in options.files if word not in options.overrides]
    if not paths:
        raise ConfigError("Name a GGUF file to score.")
    paths = [find_model(path).path if path.is_dir() else path for path in paths]
    inputs = (options.data, options.tools, options.text, *paths)
    if options.replies and options.replies.resolve() in [Path(x).resolve() for x in inputs if x]:
        raise ConfigError(f"--replies {options.replies} is also read. Write to another file.")
    outcomes = score_files(paths, options.reference, _settings(options))
    if options.replies:
        lines = [{"path": item.result.path, **asdict(x)} for item in outcomes for x in item.lines]
        write_text(options.replies, "".join(map(json_line, lines)))
    return [outcome.result for outcome in outcomes]


def _settings(options: argparse.Namespace) -> "Settings":
    from cogexp.evaluate.side_by_side import Settings, read_cases
    from cogexp.evaluate.text import check_text
    from cogexp.evaluate.tool_calls.suites import load_suite
    from cogexp.runtime.llama.jobs import Sampling

    for name, needed in _NEEDS.items():
        if getattr(options, name) and not any(getattr(options, other) for other in needed):
            given = "data.KEY=VALUE" if name == "overrides" else f"--{name.replace('_', '-')}"
            raise ConfigError(f"{given} needs --{' or --'.join(needed)}.")
    if options.data and options.tools:
        raise ConfigError("--data reads tool calls too. Give it or --tools, not both.")
    if options.text:
        check_text(options.text)
    shared = (
        "grammar",
        "max_reply_tokens",
        "threads",
        "gpu_layers",
        "judge",
        "judge_model",
        "rubric",
    )
    scoring = ScoringConfig(
        scorers=options.scorers or "auto", **{x: getattr(options, x) for x in shared}
    )
    sampling = Sampling(
        temperature=options.temperature, top_k=options.top_k, top_p=options.top_p, seed=options.seed
    )
    settings = Settings(
        options.text, options.chunks, scoring=scoring, sampling=sampling, context=options.context
    )
    if options.data:
        task, cases = read_cases(data_config(options.data, options.overrides), options.cases)
        console.say(task.announcement(scoring).replace("gguf_eval.scorers", "--scorers"))
        return replace(settings, task=task, cases=cases)
    if not options.tools:
        return settings
    suite = load_suite(options.tools, options.mcp, options.cases)
    suite.warn_of_unlisted_tools("--mcp")
    if len(suite.cases) < suite.total:
        console.say(f"Scoring {len(suite.cases)} of the {suite.total} cases.")
    return replace(settings, cases=suite.cases)
