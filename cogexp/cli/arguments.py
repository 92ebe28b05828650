"""Options that several tools share. Their values are checked in cogexp/api/options.py."""

import argparse
from typing import Any


def keywords(options: argparse.Namespace, *positional: str) -> dict[str, Any]:
    """The options, as the tool's function takes them."""
    return {name: value for name, value in vars(options).items() if name not in positional}


def add_overrides(parser: argparse.ArgumentParser, metavar: str) -> None:
    overrides = parser.add_argument(
        "overrides",
        nargs="+",
        default=[],
        metavar=metavar,
        help="as in training, such as +data.columns.output=reply or data.max_length=512",
    )
    # With nargs="*", argparse would refuse overrides that come after an option.
    overrides.required = False


def add_runtime(parser: argparse._ActionsContainer) -> None:
    add = parser.add_argument
    add("--threads", type=int, metavar="N", help="default: OMP_NUM_THREADS, or else all cores")
    add("--gpu-layers", metavar="N", help="default: auto")


def add_replying(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--grammar", action="store_true", help="hold replies to the grammar beside the file")
    add(
        "--max-reply-tokens",
        type=int,
        metavar="N",
        help="default: 512, or more if its run had long answers",
    )
    add("--temperature", type=float, metavar="T", help="default: 0")
    add_runtime(parser)
