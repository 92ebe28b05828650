"""`cogexp compare`: the table, the report and the pick for any runs or sweeps."""

import argparse
import json
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cogexp import console
from cogexp.config.logger import LoggerConfig
from cogexp.config.pick import PickConfig

if TYPE_CHECKING:
    from cogexp.report.runs import Run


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
    add(
        "--accuracy-tolerance",
        type=float,
        metavar="SHARE",
        help=f"allowed gap in accuracy (default: the runs' own, or {usual.accuracy_tolerance})",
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
    from cogexp.loggers import open_logger
    from cogexp.report.comparison import as_json, compare
    from cogexp.report.summary import runs_in, write_comparison

    runs = runs_in(options.folders)
    given = {item.name: getattr(options, item.name) for item in fields(PickConfig)}
    given = {name: value for name, value in given.items() if value is not None}
    pick = PickConfig(**{**_agreed(runs, PickConfig), **given})
    logging = LoggerConfig(**{**_agreed(runs, LoggerConfig), "name": options.logger})
    out = options.out or _usual_folder(options.folders)
    comparison = compare(runs, pick)
    with open_logger(logging, out, {"pick": asdict(pick)}, "compare", job_type="summary") as logger:
        text = write_comparison(comparison, out, logger)
        if options.json:
            print(json.dumps(as_json(comparison), indent=2))
            console.say(text.rpartition("\n")[2])
        else:
            print(text, flush=True)
    return 0


def _agreed(runs: "list[Run]", section: type[PickConfig | LoggerConfig]) -> dict[str, Any]:
    """The keys of a section on which all runs agree, so that a sweep keeps its own pick."""
    agreed = {}
    for item in fields(section):
        key = section.prefix + item.name
        values = [run.config[key] for run in runs if key in run.config]
        # An interpolation cannot be resolved as the run saw it.
        if values and values.count(values[0]) == len(values) and "${" not in str(values[0]):
            agreed[item.name] = values[0]
    return agreed


def _usual_folder(folders: list[Path]) -> Path:
    if len(folders) == 1:
        return folders[0]
    return Path("outputs", "compare", datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
