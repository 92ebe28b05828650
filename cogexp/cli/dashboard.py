"""`cogexp dashboard`: a run or a sweep in wandb's viewer for the terminal."""

import argparse
from pathlib import Path

from cogexp.api.tools import dashboard


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="FOLDER", help="a run or a sweep, finished or still running"
    )


def run(options: argparse.Namespace) -> int:
    dashboard(options.folder)
    return 0
