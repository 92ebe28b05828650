"""`cogexp compare`: the table, the report and the pick for any runs or sweeps."""

import argparse
import json
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import Any

from cogexp.core import console
from cogexp.core.config.publishing import LoggerConfig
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
        default="none",
        help="also log the comparison as a summary run",
    )


def run(options: argparse.Namespace) -> int:
    values, text = write(options)
    if options.json:
        print(json.dumps(values, indent=2))
        console.say(text.rpartition("\n")[2])
    else:
        print(text, flush=True)
    return 0


def write(options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """Write the report and its tables. Gives comparison.json, and the text to print."""
    from cogexp.core.loggers import open_logger
    from cogexp.core.runs import agreed
    from cogexp.report.comparison import as_json, compare
    from cogexp.report.summary import runs_in, write_comparison

    runs = runs_in(options.folders)
    given = {item.name: getattr(options, item.name) for item in fields(PickConfig)}
    given = {name: value for name, value in given.items() if value is not None}
    pick = PickConfig(**{**agreed(runs, PickConfig), **given})
    logging = LoggerConfig(**{**agreed(runs, LoggerConfig), "name": options.logger})
    out = options.out or _usual_folder(options.folders)
    comparison = compare(runs, pick)
    with open_logger(logging, out, {"pick": asdict(pick)}, "compare", job_type="summary") as logger:
        return as_json(comparison), write_comparison(comparison, out, logger)


def _usual_folder(folders: list[Path]) -> Path:
    if len(folders) == 1:
        return folders[0]
    return Path("outputs", "compare", datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
