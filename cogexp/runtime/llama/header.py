"""Reading the header of a GGUF file, quickly and without believing it.

The `gguf` package's reader takes seconds on a real vocabulary, and allocates whatever the header
claims. Here every count and length meets a limit and the file's size first, and arrays are
stepped over until somebody asks for them.
"""

import math
import mmap
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT
from gguf import GGUFValueType as Kind

from cogexp.core.errors import CogexpError

MAGIC = b"GGUF"
VERSIONS = (2, 3)

# Each limit is several times what the largest published models need.
_MAX_KEYS = 1 << 14
_MAX_TENSORS = 1 << 17
_MAX_ITEMS = 1 << 22  # in one array, and in all arrays of strings together
_MAX_NAME_BYTES = 1 << 10
_MAX_TEXT_BYTES = 1 << 26  # in one string, and in all that are held in memory together
_MAX_ELEMENTS = 1 << 40
_MAX_DIMENSIONS = 4

SCALARS: dict[int, str] = {
    Kind.UINT8: "B",
    Kind.INT8: "b",
    Kind.UINT16: "H",
    Kind.INT16: "h",
    Kind.UINT32: "I",
    Kind.INT32: "i",
    Kind.UINT64: "Q",
    Kind.INT64: "q",
    Kind.FLOAT32: "f",
    Kind.FLOAT64: "d",
    Kind.BOOL: "?",
}
# A tensor type's name, weights in a block, and bytes in a block.
TENSOR_TYPES: dict[int, tuple[str, int, int]] = {
    # llama.cpp has these two, and the gguf package does not list them yet.
    42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
    **{int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()},
}
_LENGTH = struct.Struct("<Q")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)

TOKEN_KEYS = tuple(f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom", "bos"))
FALLBACK_KEY = "cogexp.fallback_reply"  # what the file replies where it is unsure
_NOT_SET = 2**32 - 1  # how some converters write -1


class HeaderError(CogexpError):
    """The file does not start with a readable GGUF header."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}. `cogexp doctor` says more about it.")
        self.path, self.reason = path, reason

    def __reduce__(self) -> tuple[Any, ...]:  # it may be raised in a child process
        return type(self), (self.path, self.reason)


class Truncated(HeaderError):
    """The file ends inside its header."""


class UnknownVersion(HeaderError):
    """The file is in a version of GGUF, or a byte order, that llama.cpp does not read."""


@dataclass(frozen=True)
class Array:
    """An array in the metadata, left on disk until `read` is called."""

    path: Path
    kind: int
    count: int
    start: int
    end: int

    def __len__(self) -> int:
        return self.count

    def raw(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.end - self.start)

    def read(self) -> list[Any]:
        data = self.raw()
        if self.kind != Kind.STRING:
            return list(struct.unpack(f"<{self.count}{SCALARS[self.kind]}", data))
        items, end = [], 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            items.append(data[start:end].decode(errors="replace"))
        return items


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in GGUF's order: the length of a row comes first
    type: int
    offset: int  # from the start of the file

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def type_name(self) -> str:
        return TENSOR_TYPES[self.type][0] if self.type in TENSOR_TYPES else f"type {self.type}"

    @property
    def size(self) -> int:
        """Bytes on disk, or 0 for a type that is not known."""
        _, weights, size = TENSOR_TYPES.get(self.type, ("", 1, 0))
        return self.elements // weights * size


@dataclass(frozen=True)
class Header:
    path: Path
    size: int  # of the whole file
    version: int
    metadata: dict[str, Any]  # numbers, strings and Arrays
    kinds: dict[str, int]  # each key's GGUFValueType
    spans: dict[str, tuple[int, int]]  # where each key lies in the file, with its value
    tensors: list[TensorInfo]
    table: tuple[int, int]  # where the list of tensors lies
    alignment: int
    data_start: int

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def expected_size(self) -> int:
        """Where the last tensor ends."""
        return max((tensor.offset + tensor.size for tensor in self.tensors), default=self.table[1])

    @property
    def parameters(self) -> int:
        return sum(tensor.elements for tensor in self.tensors)

    @property
    def bits_per_weight(self) -> float:
        return bits_per_weight([self])


def read_header(path: Path) -> Header:
    """The header of one file. Whether the tensors' data is all there is left to the caller."""
    if not path.is_file():  # opening a pipe would wait for ever
        raise HeaderError(path, "it is not a file" if path.exists() else "there is no such file")
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise HeaderError(path, "it is not a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data).header()


def shard_paths(path: Path) -> list[Path]:
    """All the files of a split model, by llama.cpp's naming rule, or else `path` alone."""
    match = _SHARD.fullmatch(path.name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [path]
    numbers = range(1, int(match[3]) + 1)
    return [path.with_name(f"{match[1]}-{n:05d}-of-{match[3]}.gguf") for n in numbers]


def read_shards(path: Path) -> list[Header]:
    """The headers of all of a model's files. The first one holds the metadata."""
    return [read_header(shard) for shard in shard_paths(path)]


def bits_per_weight(shards: Sequence[Header]) -> float:
    weights = sum(shard.parameters for shard in shards)
    return 8 * sum(tensor.size for shard in shards for tensor in shard.tensors) / max(weights, 1)


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data = path, data
        self.at = len(MAGIC)
        self.strings_left, self.text_left = _MAX_ITEMS, _MAX_TEXT_BYTES

    def header(self) -> Header:
        version = self.number("I", "the version")
        if version not in VERSIONS:
            swapped = int.from_bytes(version.to_bytes(4, "little"), "big") in VERSIONS
            which = "big-endian GGUF" if swapped else f"GGUF version {version}"
            raise UnknownVersion(self.path, f"it is {which}")
        tensor_count = self.count("the number of tensors", _MAX_TENSORS)
        metadata, kinds, spans = {}, {}, {}
        for index in range(self.count("the number of metadata keys", _MAX_KEYS)):
            start = self.at
            key = self.text(f"the name of key {index + 1}", _MAX_NAME_BYTES)
            if not key or key in metadata:
                raise self.damaged(f"the key {key!r} is {'repeated' if key else 'empty'}")
            kinds[key] = self.number("I", repr(key))
            metadata[key] = self.value(kinds[key], repr(key))
            spans[key] = (start, self.at)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or not 0 < alignment < 1 << 30 or alignment.bit_count() > 1:
            raise self.damaged("general.alignment is not a usable power of 2")
        table_start = self.at
        entries = [self.tensor(index) for index in range(tensor_count)]
        data_start = self.at + -self.at % alignment
        return Header(
            path=self.path,
            size=len(self.data),
            version=version,
            metadata=metadata,
            kinds=kinds,
            spans=spans,
            tensors=[replace(entry, offset=data_start + entry.offset) for entry in entries],
            table=(table_start, self.at),
            alignment=alignment,
            data_start=data_start,
        )

    def tensor(self, index: int) -> TensorInfo:
        """With its offset from the start of the data, which is not known yet."""
        name = self.text(f"the name of tensor {index + 1}", _MAX_NAME_BYTES)
        what = f"tensor {name!r}"
        dimensions = self.count(f"the rank of {what}", _MAX_DIMENSIONS, "I")
        shape = tuple(self.number("Q", what) for _ in range(dimensions))
        if math.prod(max(side, 1) for side in shape) > _MAX_ELEMENTS:
            raise self.damaged(f"it gives the shape of {what} as {list(shape)}")
        return TensorInfo(name, shape, self.number("I", what), self.number("Q", what))

    def value(self, kind: int, what: str) -> Any:
        if kind in SCALARS:
            return self.number(SCALARS[kind], what)
        if kind == Kind.STRING:
            return self.text(what, _MAX_TEXT_BYTES)
        if kind == Kind.ARRAY:
            return self.array(what)
        raise self.damaged(f"{what} has a value of the unknown type {kind}")

    def array(self, what: str) -> Array:
        kind = self.number("I", what)
        if kind not in SCALARS and kind != Kind.STRING:
            raise self.damaged(f"{what} is an array of the unusable type {kind}")
        limit = self.strings_left if kind == Kind.STRING else _MAX_ITEMS
        count = self.count(f"the length of {what}", limit)
        start = self.at
        if kind == Kind.STRING:
            self.strings_left -= count
            self.skip_strings(count, what)
        else:
            self.skip(count * struct.calcsize(SCALARS[kind]), what)
        return Array(self.path, kind, count, start, self.at)

    def skip_strings(self, count: int, what: str) -> None:
        """The one hot loop: a vocabulary and its merges are up to a million strings."""
        data, at, unpack = self.data, self.at, _LENGTH.unpack_from
        last, limit = len(data) - _LENGTH.size, at + _LENGTH.size * count + _MAX_TEXT_BYTES
        while count and at <= last and at <= limit:
            at += _LENGTH.size + unpack(data, at)[0]
            count -= 1
        if at > limit:
            raise self.damaged(f"it gives the strings in {what} {at - self.at:,} bytes")
        self.skip(at - self.at + _LENGTH.size * count, what)

    def text(self, what: str, limit: int) -> str:
        length = self.count(f"the length of {what}", min(limit, self.text_left))
        self.text_left -= length
        return self.data[self.skip(length, what) : self.at].decode(errors="replace")

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count = int(self.number(code, what))
        if count > limit:
            raise self.damaged(f"it gives {what} as {count:,}")
        return count

    def number(self, code: str, what: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self.skip(struct.calcsize(code), what))[0]

    def skip(self, length: int, what: str) -> int:
        """Step over `length` bytes, and give the place where they start."""
        start, size = self.at, len(self.data)
        self.at += length
        if self.at > size:
            raise Truncated(
                self.path,
                f"it ends inside its header, in {what}: it has {size:,} bytes, "
                f"and the header alone needs at least {self.at - size:,} more",
            )
        return start

    def damaged(self, reason: str) -> HeaderError:
        return HeaderError(self.path, f"its GGUF header is damaged: {reason}")


def impossible_values(header: Header) -> dict[str, str]:
    """By key, what is wrong with its value."""
    found = {}
    size = len(header.metadata.get("tokenizer.ggml.tokens") or ())
    for key in TOKEN_KEYS:
        token = header.metadata.get(key)
        if isinstance(token, int) and size and size <= token != _NOT_SET:
            found[key] = f"{key} is {token}, but the vocabulary has only {size:,} tokens"
    key = f"{header.architecture}.context_length"
    if isinstance(length := header.metadata.get(key), int) and length <= 0:
        found[key] = f"{key} is {length}, so it has room for no token"
    return found


def check_metadata(path: Path) -> None:
    if wrong := impossible_values(read_shards(path)[0]):
        raise HeaderError(path, "; ".join(wrong.values()))
