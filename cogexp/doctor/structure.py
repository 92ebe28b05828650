"""Faults that the headers alone reveal. llama.cpp is not loaded for these."""

import glob
import os
from difflib import get_close_matches
from pathlib import Path

from cogexp.doctor.file_types import identify, other_kind
from cogexp.doctor.findings import Cause, Finding, quote, some
from cogexp.llama.header import (
    MAGIC,
    TENSOR_TYPES,
    Header,
    HeaderError,
    Truncated,
    UnknownVersion,
    read_header,
    shard_paths,
)

GET_AGAIN = "Download or export the file again, and compare its SHA-256 with its source's."
_WITHDRAWN_TYPES = {4, 5, 31, 32, 33, 36, 37, 38}  # Q4_2, Q4_3, and types repacked for ARM


def read_structure(path: Path) -> list[Header] | Finding:
    """The headers of a model's files, or the first fault in them."""
    given = _read(path)
    if isinstance(given, Finding):
        return given
    count = given.metadata.get("split.count")
    shards = _read_shards(given, count) if isinstance(count, int) and count > 1 else [given]
    if isinstance(shards, Finding):
        return shards
    tensors = sum(len(shard.tensors) for shard in shards)
    faults = [
        other_kind(shards[0], tensors),
        *(check(shard) for shard in shards for check in (_types, _layout, _length)),
    ]
    return next((fault for fault in faults if fault), shards)


def _read(path: Path) -> Header | Finding:
    try:
        if not path.is_file():
            return _missing(path)
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                return identify(path)
        return read_header(path)
    except OSError as error:
        evidence = f"{path} cannot be read: {error.strerror}."
        return Finding(Cause.MISSING_FILE, evidence, "Check the path and its permissions.")
    except Truncated as error:
        return Finding(Cause.TRUNCATED, f"{path.name}: {error.reason}.", GET_AGAIN)
    except UnknownVersion as error:
        evidence = f"{path.name}: {error.reason}. llama.cpp reads little-endian versions 2 and 3."
        return Finding(Cause.UNSUPPORTED, evidence, "Convert the original model anew.")
    except HeaderError as error:
        return Finding(Cause.NOT_GGUF, f"{path.name}: {error.reason}.", GET_AGAIN)


def _missing(path: Path) -> Finding:
    if path.is_dir():
        inside = sorted(glob.glob("*.gguf", root_dir=path))  # noqa: PTH207
        remedy = f"Name a file in it: {some(inside)}." if inside else "Name a .gguf file."
        return Finding(Cause.NOT_GGUF, f"{path} is a folder.", remedy)
    if path.exists():
        return Finding(Cause.NOT_GGUF, f"{path} is a pipe or a device.", "Name a .gguf file.")
    if path.is_symlink():
        evidence = f"{path} is a link to {path.readlink()}, which does not exist."
        return Finding(Cause.MISSING_FILE, evidence, "Download the file again.")
    beside = os.listdir(path.parent) if path.parent.is_dir() else []  # noqa: PTH208
    near = get_close_matches(path.name, [name for name in beside if ".gguf" in name], n=1)
    remedy = f"Did you mean {path.with_name(near[0])}?" if near else "Check the path."
    return Finding(Cause.MISSING_FILE, f"There is no file {path}.", remedy)


def _read_shards(given: Header, count: int) -> list[Header] | Finding:
    paths = shard_paths(given.path)
    if len(paths) != count:
        return Finding(
            Cause.MISSING_SHARD,
            f"The file is one of {count} shards, but its name does not say so, "
            "and llama.cpp finds the others by their names.",
            f"Put all {count} in one folder, named as in NAME-00001-of-{count:05d}.gguf.",
        )
    if absent := [path.name for path in paths if not path.exists()]:
        return Finding(
            Cause.MISSING_SHARD,
            f"The model has {count} shards, and these are not there: {some(absent)}.",
            f"Put all of them in {given.path.absolute().parent}.",
        )
    shards = []
    for number, path in enumerate(paths):
        shard = given if path == given.path else _read(path)
        if isinstance(shard, Finding):
            evidence = f"Shard {number + 1} of {count}: {shard.evidence}"
            return Finding(shard.cause, evidence, shard.remedy)
        if shard.metadata.get("split.no") != number:
            evidence = f"{path.name} does not hold shard {number + 1}, as its name claims."
            return Finding(Cause.MISSING_SHARD, evidence, "Download that shard again.")
        shards.append(shard)
    return shards


def _types(header: Header) -> Finding | None:
    unknown = [tensor for tensor in header.tensors if tensor.type not in TENSOR_TYPES]
    if not unknown:
        return None
    first = unknown[0]
    withdrawn = first.type in _WITHDRAWN_TYPES
    return Finding(
        Cause.UNSUPPORTED,
        f"Tensor type {first.type} is {'no longer' if withdrawn else 'not'} in this llama.cpp. "
        f"Tensors of such types: {some([quote(tensor.name) for tensor in unknown], 2)}.",
        "Get the model at a common level, such as Q4_0 or Q4_K_M"
        + ("." if withdrawn else ", or run it in the version or fork of llama.cpp that made it."),
    )


def _layout(header: Header) -> Finding | None:
    """llama.cpp wants whole blocks in each row, and each tensor right after the one before."""
    offset, names = header.data_start, set[str]()
    for tensor in header.tensors:
        if tensor.type not in TENSOR_TYPES:
            return None
        block = TENSOR_TYPES[tensor.type][1]
        if tensor.name in names:
            problem = "is listed twice"
        elif tensor.shape and tensor.shape[0] % block:
            problem = f"has rows of {tensor.shape[0]}, and {tensor.type_name} needs {block}s"
        elif tensor.offset != offset:
            problem = f"starts at byte {tensor.offset:,}, where {offset:,} is due"
            if names:
                before = header.tensors[len(names) - 1]
                problem += f" after {quote(before.name)} of shape {list(before.shape)}"
        else:
            offset += tensor.size + -tensor.size % header.alignment
            names.add(tensor.name)
            continue
        return Finding(Cause.BAD_TENSORS, f"Tensor {quote(tensor.name)} {problem}.", GET_AGAIN)
    return None


def _length(header: Header) -> Finding | None:
    short = header.expected_size - header.size
    if short <= 0:
        return None
    cut = [tensor for tensor in header.tensors if tensor.offset + tensor.size > header.size]
    return Finding(
        Cause.TRUNCATED,
        f"{header.path.name} is {short} bytes short: it has {header.size:,} of "
        f"{header.expected_size:,}. That cuts off {len(cut)} of its {len(header.tensors)} tensors, "
        f"from {quote(cut[0].name)} on.",
        "Resume or repeat the download or the copy, after checking that the disk has room.",
    )
