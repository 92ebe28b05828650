"""Writing a copy of a GGUF file with other metadata, and all else byte for byte."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from gguf import GGUFValueType as Kind

from cogexp.core.errors import CogexpError
from cogexp.core.files import replacing
from cogexp.runtime.llama.header import MAGIC, SCALARS, Array, Header

_CHUNK_BYTES = 1 << 24
_USUAL_KINDS = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32}


def write_copy(
    shards: Sequence[Header], changes: Mapping[str, Any], target: Path, weights: bool = True
) -> None:
    """Shards are joined, and None removes a key. Without `weights`, it is a vocabulary alone."""
    first = shards[0]
    with first.path.open("rb") as source:
        entries = {
            key: _read(source, start, end - start)
            for key, (start, end) in first.spans.items()
            if not key.startswith("split.")
        }
    for key, value in changes.items():
        if value is None:
            entries.pop(key, None)
        else:
            entries[key] = _text(key) + _value(value, first.kinds.get(key))
    tensors = [(shard, tensor) for shard in shards for tensor in shard.tensors if weights]
    with replacing(target) as temporary, temporary.open("wb") as out:
        out.write(MAGIC + struct.pack("<IQQ", first.version, len(tensors), len(entries)))
        out.writelines(entries.values())
        offset = 0
        for _, tensor in tensors:
            rank = len(tensor.shape)
            out.write(_text(tensor.name))
            out.write(struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.type, offset))
            offset += tensor.size + -tensor.size % first.alignment
        for shard, tensor in tensors:
            out.write(bytes(-out.tell() % first.alignment))
            _copy(shard.path, tensor.offset, tensor.size, out)
        out.write(bytes(-out.tell() % first.alignment))


def _text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(value: Any, old_kind: int | None) -> bytes:
    if isinstance(value, Array):
        return struct.pack("<IIQ", Kind.ARRAY, value.kind, len(value)) + value.raw()
    if isinstance(value, str):
        return struct.pack("<I", Kind.STRING) + _text(value)
    # llama.cpp insists on each key's type, and nearly all of its numbers have these.
    kind: int = _USUAL_KINDS[type(value)]
    if kind == Kind.UINT32 and not 0 <= value < 1 << 32:
        kind = Kind.INT32 if -(1 << 31) <= value < 0 else Kind.INT64
    elif kind == Kind.UINT32 and old_kind == Kind.INT32 and value < 1 << 31:
        kind = old_kind
    return struct.pack(f"<I{SCALARS[kind]}", kind, value)


def _copy(path: Path, start: int, size: int, out: IO[bytes]) -> None:
    with path.open("rb") as source:
        for done in range(0, size, _CHUNK_BYTES):
            out.write(_read(source, start + done, min(_CHUNK_BYTES, size - done)))


def _read(source: IO[bytes], start: int, size: int) -> bytes:
    source.seek(start)
    data = source.read(size)
    if len(data) < size:
        raise CogexpError(f"{source.name} changed while it was being copied. Try again.")
    return data
