"""Checkpoints on disk: whole or absent, checked when read, and free of pickled code.

step-N/tensors.safetensors   every tensor of the state
step-N/state.json            the rest of it, with each tensor's name in its place
step-N/checkpoint.json       the format's version, the step, and a digest of each file
"""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from cogexp.core import console
from cogexp.core.errors import TrainingError, first_line
from cogexp.core.files import flush_folder, read_json, write_json
from cogexp.core.store import content_hash, remove
from cogexp.training import processes

SCHEMA = 1
_INDEX, _STATE, _TENSORS = "checkpoint.json", "state.json", "tensors.safetensors"


class DamagedCheckpoint(TrainingError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    loss: float | None
    eval_loss: float | None


class Checkpoints:
    """The checkpoints in one folder: the newest `keep`, and the best."""

    def __init__(self, folder: Path, keep: int | None) -> None:
        self.folder = folder
        self.keep = keep

    def save(self, state: Any, step: int, loss: float | None, eval_loss: float | None) -> Path:
        """Every process calls this, since gathering shards takes all of them. The first writes."""
        path = self.folder / f"step-{step}"
        tensors: dict[str, Tensor] = {}
        skeleton = _take_tensors(state, tensors)
        if processes.rank() == 0:
            temporary = self.folder / ".saving"
            remove(temporary)
            temporary.mkdir(parents=True)
            try:
                save_file(tensors, temporary / _TENSORS)
                write_json(temporary / _STATE, skeleton)
                digests = {name: content_hash(temporary / name) for name in (_TENSORS, _STATE)}
                about = {"step": step, "loss": loss, "eval_loss": eval_loss}
                write_json(temporary / _INDEX, {"schema": SCHEMA, **about, "digests": digests})
                flush_folder(temporary)
                self._discard(path)
                temporary.rename(path)
            finally:
                remove(temporary)
            self._prune(step)
        return path

    def listed(self) -> list[Checkpoint]:
        """Oldest first. One whose index is unreadable is left out; `newest_state` reports it."""
        found = []
        for path in self._paths():
            try:
                index = read_json(path / _INDEX)
                found.append(Checkpoint(path, index["step"], index["loss"], index["eval_loss"]))
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                continue
        return found

    def best(self) -> Checkpoint | None:
        measured = [item for item in self.listed() if item.eval_loss is not None]
        return min(measured, key=lambda item: item.eval_loss or 0.0, default=None)

    def newest_state(self) -> dict[str, Any] | None:
        for path in reversed(self._paths()):
            try:
                return read_state(path)
            except DamagedCheckpoint as error:
                console.warn(f"{error} Going on from before it.")
        return None

    def _paths(self) -> list[Path]:
        paths = [path for path in self.folder.glob("step-*") if path.name[5:].isdigit()]
        return sorted(paths, key=lambda path: int(path.name[5:]))

    def _prune(self, step: int) -> None:
        best = self.best()
        # Those past `step` are damaged, or another run's: they must not push out the new one.
        reached = [item for item in self.listed() if item.step <= step]
        for item in reached[: -self.keep] if self.keep else []:
            if item != best:
                self._discard(item.path)

    def _discard(self, path: Path) -> None:
        """Rename first, so that a crash leaves no half-deleted checkpoint under its own name."""
        if path.exists():
            doomed = self.folder / ".deleting"
            remove(doomed)
            shutil.rmtree(path.rename(doomed))


def read_state(path: Path) -> dict[str, Any]:
    if not path.is_dir():
        raise TrainingError(f"{path} does not exist. Name a folder such as checkpoints/step-100.")
    try:
        index = read_json(path / _INDEX)
        if index["schema"] > SCHEMA:
            raise TrainingError(f"Checkpoint {path} is from a newer cogexp. Upgrade cogexp.")
        for name in (_TENSORS, _STATE):
            if content_hash(path / name) != index["digests"][name]:
                raise ValueError(f"{name} is not as it was written")
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"Checkpoint {path} is damaged: {first_line(error)}.") from error
    return _put_tensors(read_json(path / _STATE), load_file(path / _TENSORS))


_CONTAINERS = {"dict": dict, "counter": lambda pairs: Counter(dict(pairs)), "tuple": tuple}


def _take_tensors(value: Any, tensors: dict[str, Tensor], name: str = "") -> Any:
    """A JSON form of `value` that keeps tuples, integer keys and infinities."""
    if isinstance(value, Tensor):
        tensors[name] = processes.whole(value.detach()).cpu().contiguous()
        return {"tensor": name}
    if isinstance(value, dict):
        pairs = [
            [key, _take_tensors(item, tensors, f"{name}/{key}".lstrip("/"))]
            for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [_take_tensors(item, tensors, f"{name}/{at}") for at, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, float):
        return float(value) if abs(value) < float("inf") else {"float": str(value)}
    if value is None or isinstance(value, int | str):
        return value
    raise TrainingError(
        f"A checkpoint cannot hold {name}, a {type(value).__name__}, without pickling. "
        "Have state_dict() give only tensors, numbers, text, lists and dicts."
    )


def _put_tensors(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_put_tensors(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content].clone()  # off the file's mapping, which pruning will delete
    if kind == "float":
        return float(content)
    return _CONTAINERS[kind](_put_tensors(content, tensors))  # type: ignore[operator]
