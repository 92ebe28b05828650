"""`cogexp predict`: a reply for each row of a data file."""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cogexp.cli.arguments import add_data_overrides, add_replying, replying
from cogexp.core import console
from cogexp.core.errors import CogexpError, ConfigError
from cogexp.launch.data_options import data_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, or a run or sweep folder for its pick")
    add("file", metavar="FILE", help="any data file; it needs no answers")
    add_data_overrides(parser)
    parser.usage = "%(prog)s MODEL FILE [data.KEY=VALUE ...] [options]"
    add("-o", "--out", type=Path, metavar="OUT", help="the rows and their replies: .csv or .jsonl")
    add("--json", action="store_true", help='print {"row", "reply"} on each line')
    add_replying(parser)


def run(options: argparse.Namespace) -> int:
    def show(number: int, reply: str | None) -> None:
        one_line = console.printable((reply or "").replace("\n", "\\n"))
        print(json.dumps({"row": number, "reply": reply}) if options.json else one_line, flush=True)

    if options.out and options.json:
        raise ConfigError("--json prints, and -o writes a file. For JSON in a file: -o OUT.jsonl.")
    predict(options, show)
    return 0


def predict(options: argparse.Namespace, take: Callable[[int, str | None], None]) -> None:
    from cogexp.api.model import find_model
    from cogexp.api.predictions import Prediction, Rows, check_output

    cfg, model = data_config(options.file, options.overrides), find_model(options.model)
    if options.out:
        check_output(options.out, options.file)
    rows = Rows(cfg) if cfg.columns else Rows(replace(cfg, columns=model.columns), False)
    prediction = Prediction(model.path, rows, replying(options, model))
    if options.out:
        prediction.write(options.out)
        console.say(f"Wrote {options.out}.")
    else:
        prediction.run(take)
    if missing := prediction.unanswered.count:
        raise CogexpError(
            f"{missing:,} of {prediction.count:,} rows got no reply (first: "
            f"{prediction.unanswered.first}). All the others have theirs."
        )
