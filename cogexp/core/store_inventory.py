"""What the store holds, and removing what is no longer wanted."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import Timeout

from cogexp.core.files import read_json
from cogexp.core.store import ENTRY_FILE, ENTRY_FOLDER, beside, lock_for, read_by_live_runs, remove

FINISHED, UNFINISHED, LEFTOVER = "finished", "unfinished", "leftover"
BUSY, IN_USE = "being made", "in use"
DAY = 24 * 3600


@dataclass(frozen=True)
class Item:
    path: Path
    state: str
    label: str
    bytes: int
    own_bytes: int  # not shared with a run folder through hard links: what removal frees
    last_used: float

    @property
    def stage(self) -> str:
        return self.path.parent.name


def take_inventory(root: Path) -> list[Item]:
    items, in_use = [], read_by_live_runs(root)
    for path in sorted(root.glob("*/*")):
        # Nothing else is ever listed or removed, so naming the wrong folder does no harm.
        if ENTRY_FOLDER.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
            with _unless_busy(path) as free:
                item = _describe(path, busy=not free)
            items.append(replace(item, state=IN_USE) if free and path in in_use else item)
    return items


def prunable(
    items: Sequence[Item], older_than_days: float = 0, unfinished: bool = False
) -> list[Item]:
    """Leftovers, finished outputs, and on request the checkpoints of unfinished trainings."""
    # While a run is at work, spare what the later jobs of its sweep may still need.
    at_work = any(item.state in (BUSY, IN_USE) for item in items)
    before = time.time() - DAY * max(older_than_days, 1 if at_work else 0)
    states = (FINISHED, UNFINISHED) if unfinished else (FINISHED,)
    return [
        item
        for item in items
        if item.state == LEFTOVER or (item.state in states and item.last_used <= before)
    ]


def prune(items: Sequence[Item]) -> list[Item]:
    """Remove those of `items` that no process has touched since the inventory, and list them."""
    removed = []
    for item in items:
        with _unless_busy(item.path) as free:
            if (
                free
                and item.path.exists()
                and _describe(item.path, busy=False).last_used == item.last_used
            ):
                # Under this name, a removal that is cut short leaves no half of an output.
                doomed = beside(item.path, ".tmp")
                if item.path != doomed:
                    remove(doomed)
                    item.path.rename(doomed)
                remove(doomed)
                removed.append(item)
    return removed


@contextmanager
def _unless_busy(path: Path) -> Iterator[bool]:
    """Holds the lock and gives True, or gives False if a live process has it."""
    lock = lock_for(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def _describe(path: Path, busy: bool) -> Item:
    total = own = 0
    newest = 0.0
    for folder, _, names in os.walk(path):
        for name in names:
            try:
                file = Path(folder, name).lstat()
            except FileNotFoundError:  # its maker is at work
                continue
            total += file.st_size
            own += file.st_size if file.st_nlink == 1 else 0
            newest = max(newest, file.st_mtime)  # the store touches entry.json at each use
    state, label = _state_and_label(path, empty=not total)
    return Item(path, BUSY if busy else state, label, total, own, newest)


def _state_and_label(path: Path, empty: bool) -> tuple[str, str]:
    if path.suffix == ".work" and not empty:
        return UNFINISHED, "checkpoints"
    if path.suffix:
        return LEFTOVER, "an incomplete output"
    try:
        return FINISHED, str(read_json(path / ENTRY_FILE)["label"])
    except (OSError, ValueError, KeyError, TypeError):
        return LEFTOVER, "a damaged or replaced output"
