"""Reads offline wandb runs back from their `.wandb` files, which are what `wandb sync` sends."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

# The file is a LevelDB log: blocks of chunks, each with a checksum, a length and a kind.
BLOCK = 32768
FILE_HEADER = CHUNK_HEADER = 7
WHOLE, LAST = 1, 4


@dataclass
class OfflineRun:
    folder: Path
    name: str = ""
    notes: str = ""
    group: str = ""
    job_type: str = ""
    project: str = ""
    tags: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)  # as the server shows it: with last values logged
    artifacts: dict = field(default_factory=dict)  # name: (type, [file names])
    exit_code: int | None = None  # None: never finished

    def curve(self, key):
        return [(row["step"], row[key]) for row in self.history if key in row]

    def media(self, key):
        """The file of a table, page or image."""
        return self.folder / "files" / self.summary[key]["path"]

    def table(self, key):
        table = json.loads(self.media(key).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def read_runs(folder):
    """Every offline run under `folder`, at any depth."""
    return [_read(path) for path in sorted(Path(folder).rglob("offline-run-*/run-*.wandb"))]


def _read(path):
    run = OfflineRun(path.parent)
    for record in _records(path):
        kind = record.WhichOneof("record_type")
        if kind == "run":
            run.name, run.group = record.run.display_name, record.run.run_group
            run.job_type, run.project = record.run.job_type, record.run.project
            run.notes = record.run.notes
            run.tags = list(record.run.tags)
            run.config.update(_values(record.run.config.update))
        elif kind == "config":
            run.config.update(_values(record.config.update))
        elif kind == "history":
            run.history.append(_values(record.history.item))
            run.summary.update(run.history[-1])
        elif kind == "summary":
            run.summary.update(_values(record.summary.update))
        elif kind == "artifact":
            files = [entry.path for entry in record.artifact.manifest.contents]
            run.artifacts[record.artifact.name] = (record.artifact.type, sorted(files))
        elif kind == "exit":
            run.exit_code = record.exit.exit_code
    run.config.pop("_wandb", None)
    return run


def _values(items):
    values = {}
    for item in items:
        *parents, last = list(item.nested_key) or [item.key]
        inner = values
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[last] = json.loads(item.value_json)
    return values


def _records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), FILE_HEADER, b""
    assert data.startswith(b":W&B")
    while at + CHUNK_HEADER <= len(data):
        left = BLOCK - at % BLOCK
        if left < CHUNK_HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        at += CHUNK_HEADER + length
        pending += data[at - length : at]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""
