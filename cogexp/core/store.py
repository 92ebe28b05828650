"""Outputs of costly stages, each kept under a fingerprint of its inputs, and their pruning.

<store>/<stage>/<key>/          a finished output, with entry.json
<store>/<stage>/<key>-2/        the same made anew, while a live run still read the one before
<store>/<stage>/<key>.work/     progress that outlives a crash, such as checkpoints
<store>/<stage>/<key>.tmp/      an output being made
<store>/<stage>/<key>.lock      held by the process that makes it
<store>/.runs/<name>.lock       held by a live run, which lists what it reads in <name>.txt
"""

import dataclasses
import hashlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, Self

import xxhash
from filelock import FileLock, Timeout

from cogexp.core import console
from cogexp.core.errors import ConfigError
from cogexp.core.files import (
    flush_folder,
    read_json,
    replacing,
    watching_space,
    write_json,
    write_text,
)

SCHEMA = 2  # version 1 had no checksums, and its entries are made again
ENTRY_FILE = "entry.json"
ENTRY_FOLDER = re.compile(r"[0-9a-f]{20}(-\d+|\.work|\.tmp)?")
_RUNS = ".runs"

FINISHED, UNFINISHED, LEFTOVER = "finished", "unfinished", "leftover"
BUSY, IN_USE = "being made", "in use"
DAY = 24 * 3600


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    raise TypeError(f"{type(value).__name__} has no stable form to fingerprint")


def fingerprint(inputs: Any) -> str:
    """A short digest of JSON-like values and dataclasses. Paths are refused: hash their content."""
    text = json.dumps(inputs, sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def content_hash(path: Path) -> str:
    """A digest of a file's bytes, or of the names and bytes of a folder's visible files."""
    if path.is_dir():
        children = [child for child in path.iterdir() if not child.name.startswith(".")]
        return fingerprint({child.name: content_hash(child) for child in children})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]


@dataclass(frozen=True)
class Entry:
    """A finished output. `key` stands for it among the inputs of later stages."""

    path: Path
    key: str
    reused: bool


class Store:
    def __init__(self, root: Path, fresh: str | None = None, quiet: bool = False) -> None:
        """`fresh` names a command that wants everything made anew.

        Outputs made under that same name count as new, so a fresh sweep still trains once
        for all its levels. A temporary store is `quiet` about what it reuses.
        """
        self.root = root.expanduser().absolute()
        self.fresh, self._quiet = fresh, quiet
        self._announced: set[Path] = set()
        self._lease: FileLock | None = None
        if self.root.exists() and not self.root.is_dir():
            raise ConfigError(f"store={root} is a file. Name a folder, which need not exist yet.")

    def __enter__(self) -> Self:
        """Until the block ends, no other process removes an output that was got here."""
        self._lease = FileLock(self.root / _RUNS / f"{secrets.token_hex(8)}.lock")
        self._lease.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        assert self._lease is not None
        _end_lease(self._lease)
        self._lease = None

    def get(
        self,
        stage: str,
        inputs: Mapping[str, Any],
        make: Callable[[Path], None],
        label: str,
        varying: str | None = None,
    ) -> Entry:
        """The output of `stage` for `inputs`, made by `make(empty_folder)` unless it exists.

        `inputs` holds everything that can change the output, the stage's own version included.
        `label` names the output to the user, as in "Reusing <label>". `varying` names a part
        whose bits depend on threads or hardware too. Its content joins the entry's key, so that
        what later stages made from an earlier version of it is never taken for its own.
        """
        key = fingerprint(inputs)
        home = self.root / stage / key
        with self._locked(home, label):
            found = next(filter(self._is_usable, _copies(home)), None)
            path, reused = found or self._vacate(home), found is not None
            if reused:
                os.utime(path / ENTRY_FILE)  # pruning goes by last use
                if path not in self._announced and not self._quiet:
                    console.say(f"Reusing {label} from the store (fresh=true makes it anew).")
            else:
                self._make(path, make, {"stage": stage, "label": label, "inputs": inputs}, varying)
            if self._lease:
                with _list_of(self._lease).open("a", encoding="utf-8") as listed:
                    listed.write(f"{stage}/{path.name}\n")
            if varying:
                key = fingerprint([key, read_json(path / ENTRY_FILE).get("digest")])
        self._announced.add(path)
        return Entry(path, key, reused)

    def work_folder(self, stage: str, inputs: Mapping[str, Any]) -> Path:
        """Where `make` may keep progress. It outlives a failure, and goes on success."""
        work = self.root / stage / f"{fingerprint(inputs)}.work"
        # A cluster may start one command's job again, and its own progress is fresh enough.
        if self.fresh and not (mark := work / f"fresh-{fingerprint(self.fresh)}").exists():
            remove(work)
            write_text(mark, "")
        work.mkdir(parents=True, exist_ok=True)
        return work

    def _is_usable(self, path: Path) -> bool:
        if not (path / ENTRY_FILE).exists():
            return False
        with suppress(ValueError, KeyError, TypeError):  # it is damaged, which the warning says
            entry = read_json(path / ENTRY_FILE)
            if entry["schema"] != SCHEMA or (self.fresh and entry["fresh"] != self.fresh):
                return False
            if _checksums(path) == entry["files"]:
                return True
        console.warn(f"{path} was changed or damaged, so it is made again.")
        return False

    def _vacate(self, home: Path) -> Path:
        """Take the copies of an output out of use, and give the place for the next one."""
        in_use = read_by_live_runs(self.root)
        for path in _copies(home):
            (path / ENTRY_FILE).unlink(missing_ok=True)  # even after a stop, it is not reused
            if path not in in_use:
                remove(path)
        places = chain([home], (home.with_name(f"{home.name}-{number}") for number in count(2)))
        return next(path for path in places if not path.exists())

    def _make(
        self, path: Path, make: Callable[[Path], None], about: dict[str, Any], varying: str | None
    ) -> None:
        temporary = beside(path, ".tmp")
        remove(temporary)
        temporary.mkdir()
        try:
            with watching_space(temporary):
                make(temporary)
            entry = {
                "schema": SCHEMA,
                **json.loads(json.dumps(about, default=_plain)),
                "made": time.time(),
                "fresh": self.fresh,
                "files": _checksums(temporary),
                "digest": varying and content_hash(temporary / varying),
            }
            write_json(temporary / ENTRY_FILE, entry)
            flush_folder(temporary)
            temporary.rename(path)
        finally:
            remove(temporary)
        remove(beside(path, ".work"))

    @contextmanager
    def _locked(self, path: Path, label: str) -> Iterator[None]:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = lock_for(path)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            console.say(f"Waiting for another process that is making {label}.")
            lock.acquire(poll_interval=0.5)
        try:
            yield
        finally:
            lock.release()


def lock_for(path: Path) -> FileLock:
    """The system drops this lock when its holder dies, so a killed process blocks nobody."""
    return FileLock(beside(path, ".lock"))


def beside(path: Path, suffix: str) -> Path:
    """The lock, the progress or the unfinished output of the key that `path` belongs to."""
    return path.with_name(path.stem.partition("-")[0] + suffix)


def read_by_live_runs(root: Path) -> set[Path]:
    paths = set[Path]()
    for listing in (root / _RUNS).glob("*.txt"):
        lease = FileLock(listing.with_suffix(".lock"))
        try:
            lease.acquire(blocking=False)
        except Timeout:
            with suppress(FileNotFoundError):  # it has just ended
                paths |= {root / name for name in listing.read_text("utf-8").split()}
        else:
            _end_lease(lease)  # its run was killed
    return paths


def _list_of(lease: FileLock) -> Path:
    return Path(lease.lock_file).with_suffix(".txt")


def _end_lease(lease: FileLock) -> None:
    _list_of(lease).unlink(missing_ok=True)
    Path(lease.lock_file).unlink(missing_ok=True)
    lease.release()


def _copies(home: Path) -> list[Path]:
    return [path for path in home.parent.glob(f"{home.name}*") if not path.suffix]


def remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _checksums(folder: Path) -> dict[str, str]:
    """Not SHA-256, which would take seconds for each model that a job reuses."""
    sums = {}
    for path in folder.rglob("*"):
        if path.is_file() and path != folder / ENTRY_FILE:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, xxhash.xxh3_64)  # type: ignore[arg-type]
            sums[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return sums


def in_parts(
    count: int,
    size: int,
    write: Callable[[range, Path], None],
    work: Path,
    folder: Path,
    title: str,
) -> None:
    """Fill `folder` with files part-0, part-1, …, of `size` rows each. A stop loses at most one."""
    parts = {
        f"part-{at}": range(count)[start : start + size]
        for at, start in enumerate(range(0, count, size))
    }
    with console.progress(title, count, " rows") as bar:
        for name, rows in parts.items():
            if not (work / name).exists():
                with replacing(work / name) as temporary:
                    write(rows, temporary)
            bar.update(len(rows))
    for name in parts:
        (work / name).replace(folder / name)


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
