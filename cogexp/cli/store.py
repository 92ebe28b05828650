"""`cogexp store`: show or prune what the store holds."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.errors import ConfigError
from cogexp.core.store import (
    BUSY,
    FINISHED,
    IN_USE,
    UNFINISHED,
    Item,
    prunable,
    prune,
    take_inventory,
)

USUAL_STORE = Path(Config.store)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--store", type=Path, metavar="DIR", help=f"the store's folder (default: {USUAL_STORE})")
    add("--long", action="store_true", help="list each output, not totals by stage")
    add("--json", action="store_true", help="print the outputs, or the pruned ones, as JSON")
    add(
        "--prune",
        action="store_true",
        help="remove finished outputs and what crashes left behind. Run folders stay whole, and "
        "so do the checkpoints of unfinished trainings",
    )
    add("--older-than", type=float, metavar="DAYS", help="prune only what was unused for so long")
    add("--unfinished", action="store_true", help="prune unfinished trainings' checkpoints too")
    add("--dry-run", action="store_true", help="say what --prune would remove")


def run(options: argparse.Namespace) -> int:
    _check(options)
    root = (options.store or USUAL_STORE).expanduser()
    if options.store and not root.is_dir():
        raise ConfigError(f"{root} is not a folder. Name the one that the runs' `store` key names.")
    items = shown = take_inventory(root)
    if options.prune:
        shown = prunable(items, options.older_than or 0, options.unfinished)
        shown = shown if options.dry_run else prune(shown)
    if options.json:
        records = [{**asdict(item), "path": str(item.path), "stage": item.stage} for item in shown]
        print(json.dumps(records, indent=2))
        return 0
    lines = [_each(shown) if options.long else _totals(shown)] if shown else []
    lines += _outcome(items, shown, options.dry_run) if options.prune else [_holds(root, items)]
    print(console.printable("\n".join(lines)))
    return 0


def _check(options: argparse.Namespace) -> None:
    if not options.prune and (
        options.older_than is not None or options.unfinished or options.dry_run
    ):
        raise ConfigError("--older-than, --unfinished and --dry-run go with --prune.")
    if options.older_than is not None and not options.older_than >= 0:
        raise ConfigError(f"--older-than {options.older_than} must be a number of days, 0 or more.")


def _totals(items: Sequence[Item]) -> str:
    groups: dict[tuple[str, str], list[Item]] = {}
    for item in items:
        groups.setdefault((item.stage, item.state), []).append(item)
    rows = [[*name, str(len(group)), *_figures(group)] for name, group in sorted(groups.items())]
    return console.table(["stage", "state", "count", "size", "only here", "last used"], rows, 2)


def _each(items: Sequence[Item]) -> str:
    rows = [[f"{i.stage}/{i.path.name}", i.state, i.label, *_figures([i])] for i in items]
    return console.table(["folder", "state", "holds", "size", "only here", "last used"], rows, 3)


def _figures(items: Sequence[Item]) -> list[str]:
    last = max(item.last_used for item in items)
    when = datetime.fromtimestamp(last).strftime("%Y-%m-%d %H:%M") if last else ""
    return [console.size(sum(item.bytes for item in items)), _own_size(items), when]


def _own_size(items: Sequence[Item]) -> str:
    return console.size(sum(item.own_bytes for item in items))


def _holds(root: Path, items: Sequence[Item]) -> str:
    if not items:
        return f"The store in {root} is empty."
    return (
        f"{root} holds {console.size(sum(item.bytes for item in items))}. --prune would free "
        f"{_own_size(prunable(items))}: files that run folders share are freed with those."
    )


def _outcome(items: Sequence[Item], removed: Sequence[Item], dry_run: bool) -> list[str]:
    did, freed = ("Would remove", "free") if dry_run else ("Removed", "freed")
    lines = [f"{did} {len(removed)} of {len(items)} items, and {freed} {_own_size(removed)}."]
    kept = {item.state for item in items if item not in removed}
    if kept & {BUSY, IN_USE}:
        recent = ", and all that was used in the last day" * (FINISHED in kept)
        lines.append(f"A run is at work. What it makes and reads stays{recent}.")
    if UNFINISHED in kept:
        lines.append("Checkpoints of unfinished trainings stay. --unfinished prunes them too.")
    return lines
