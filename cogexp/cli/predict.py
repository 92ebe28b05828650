"""`cogexp predict`: a reply for each row of a data file."""

import argparse
import json

from cogexp.api.options import PredictOptions
from cogexp.cli.arguments import add_overrides, add_replying, keywords
from cogexp.core import console
from cogexp.core.errors import CogexpError, ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, or a run or sweep folder for its pick")
    add("file", metavar="FILE", help="any data file; it needs no answers")
    add_overrides(parser, "data.KEY=VALUE")
    parser.usage = "%(prog)s MODEL FILE [data.KEY=VALUE ...] [options]"
    add("-o", "--out", metavar="OUT", help="the rows and their replies: .csv, .xlsx or .jsonl")
    add("--json", action="store_true", help='print {"row", "reply", "confidence"} on each line')
    add_replying(parser)


def run(options: argparse.Namespace) -> int:
    from cogexp.api.predictions import Reply, predict_rows

    def show(number: int, reply: Reply | None) -> None:
        if options.json:
            confidence = None if reply is None else reply.confidence
            line = json.dumps({"row": number, "reply": reply, "confidence": confidence})
        else:
            line = console.printable((reply or "").replace("\n", "\\n"))
        print(line, flush=True)

    if options.out and options.json:
        raise ConfigError("--json prints, and -o writes a file. For JSON in a file: -o OUT.jsonl.")
    chosen = PredictOptions.of(keywords(options, "model", "file", "overrides"))
    if failure := predict_rows(options.model, options.file, options.overrides, chosen, show):
        raise CogexpError(failure)
    return 0
