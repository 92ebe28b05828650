"""`cogexp compare`: the table, the report and the pick for any runs or sweeps."""

import argparse
import json
from pathlib import Path

from cogexp.api.options import CompareOptions
from cogexp.api.tools import compare_runs
from cogexp.cli.arguments import keywords
from cogexp.core import console
from cogexp.core.config.shipping import PickConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual = PickConfig()
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="a run, or a folder that holds runs")
    add("--json", action="store_true", help="print the comparison as JSON")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="where the report goes (default: DIR itself; for several, under outputs/compare/)",
    )
    add("--metric", metavar="NAME", help="what to pick by (default: the runs' own, or auto)")
    add(
        "--against",
        choices=["best", "full"],
        help="the best file, or the model before shrinking (default: the runs' own, or best)",
    )
    add(
        "--accuracy-tolerance",
        type=float,
        metavar="SHARE",
        help="allowed gap in a score (default: the runs' own, or 0.02 to 0.08 by their examples)",
    )
    add(
        "--loss-tolerance",
        type=float,
        metavar="NATS",
        help=f"allowed gap in held-out loss (default: the runs' own, or {usual.loss_tolerance})",
    )
    add("--max-mb", type=float, metavar="MB", help="the largest file that may be picked")
    add(
        "--logger",
        choices=["wandb", "mlflow", "none"],
        help="also log the comparison as a summary run",
    )


def run(options: argparse.Namespace) -> int:
    values, text = compare_runs(options.folders, CompareOptions.of(keywords(options, "folders")))
    if options.json:
        print(json.dumps(values, indent=2))
        console.say(text.rpartition("\n")[2])
    else:
        print(text, flush=True)
    return 0
