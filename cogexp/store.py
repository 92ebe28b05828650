"""Outputs of costly stages, each kept under a fingerprint of its inputs.

<store>/<stage>/<key>/          a finished output, with entry.json
<store>/<stage>/<key>.work/     progress that outlives a crash, such as checkpoints
<store>/<stage>/<key>.tmp/      an output being made
<store>/<stage>/<key>.lock      held by the process that makes it
"""

import dataclasses
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cogexp import console
from cogexp.files import flush_folder, read_json, watching_space, write_json, write_text

SCHEMA = 1
ENTRY_FILE = "entry.json"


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
    def __init__(self, root: Path, fresh: str | None = None) -> None:
        """`fresh` names a command that wants everything made anew.

        Outputs made under that same name count as new, so a fresh sweep still trains once
        for all its levels.
        """
        self.root = root.expanduser().absolute()
        self.fresh = fresh
        self._announced: set[Path] = set()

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
        path = self.root / stage / key
        with self._locked(path, label):
            reused = self._is_usable(path)
            if reused:
                os.utime(path / ENTRY_FILE)  # pruning goes by last use
                if path not in self._announced:
                    console.say(f"Reusing {label} from the store (fresh=true makes it anew).")
            else:
                self._make(path, make, {"stage": stage, "label": label, "inputs": inputs}, varying)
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
        if not path.exists():
            return False
        try:
            entry = read_json(path / ENTRY_FILE)
            whole = _sizes(path) == entry["files"]
        except (FileNotFoundError, ValueError, KeyError):
            whole = False
        if not whole:
            console.warn(f"{path} was changed or damaged, so it is made again.")
            return False
        return self.fresh is None or entry["fresh"] == self.fresh

    def _make(
        self, path: Path, make: Callable[[Path], None], about: dict[str, Any], varying: str | None
    ) -> None:
        temporary = path.with_suffix(".tmp")
        remove(temporary)
        remove(path)  # after a stop, an output that was to be replaced must not be reused
        temporary.mkdir()
        try:
            with watching_space(temporary):
                make(temporary)
            entry = {
                "schema": SCHEMA,
                **json.loads(json.dumps(about, default=_plain)),
                "made": time.time(),
                "fresh": self.fresh,
                "files": _sizes(temporary),
                "digest": varying and content_hash(temporary / varying),
            }
            write_json(temporary / ENTRY_FILE, entry)
            flush_folder(temporary)
            temporary.rename(path)
        finally:
            remove(temporary)
        remove(path.with_suffix(".work"))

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
    return FileLock(path.with_suffix(".lock"))


def remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)


def _sizes(folder: Path) -> dict[str, int]:
    return {
        path.relative_to(folder).as_posix(): path.stat().st_size
        for path in folder.rglob("*")
        if path.is_file() and path != folder / ENTRY_FILE
    }
