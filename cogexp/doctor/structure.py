"""Faults that the headers alone reveal, or that it is no model in GGUF. llama.cpp is not loaded."""

import glob
import os
import re
from difflib import get_close_matches
from pathlib import Path

from cogexp.core import console
from cogexp.doctor.findings import Cause, Finding, quote, some
from cogexp.runtime.llama.header import (
    MAGIC,
    TENSOR_TYPES,
    Header,
    HeaderError,
    Truncated,
    UnknownVersion,
    read_header,
    shard_paths,
)

_CONVERT = "Convert its folder: python -m cogexp.train +experiment=quantize model.name=FOLDER"
_DOWNLOAD = "Download the file itself, as with `hf download REPO FILE`."

# How a file starts, what that makes it, and what to do. The first match counts.
_SIGNATURES = (
    (
        rb"version https://git-lfs",
        "a Git LFS pointer, which only names the real file",
        "Run `git lfs pull` in its repository, or `hf download REPO FILE`.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        "an HTML page, as a server sends for an error, a login or a file's preview",
        f"{_DOWNLOAD} A Hub link needs /resolve/ in place of /blob/.",
    ),
    (rb'(?s).{4}\0{4}\{\s*"', "a safetensors file", _CONVERT),
    (
        rb"lmgg|fmgg|tjgg|algg|ggml|ggmf|ggjt",
        "in the old GGML format, which GGUF replaced in 2023",
        "Get a GGUF of this model, or convert it with llama.cpp's convert_llama_ggml_to_gguf.py.",
    ),
    (rb"(?s)PK\x03\x04.*data\.pkl|\x80[\x02-\x05]", "a PyTorch checkpoint", _CONVERT),
    (
        rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh",
        "a compressed archive",
        "Unpack it, and examine what is inside.",
    ),
    (rb"MZqFpD", "a llamafile: a program with a GGUF inside", "Take the GGUF out with `unzip`."),
    (rb"\Z", "empty", _DOWNLOAD),
    (rb"\0+\Z", "zeros at its start, like a download that never began", _DOWNLOAD),
    (rb"\s*[{\[]", "JSON, such as a config or a server's error", _DOWNLOAD),
    (rb"[\t\n\r -~]+\Z", "plain text, such as a server's error", _DOWNLOAD),
    (rb"", "in no format that cogexp knows", _DOWNLOAD),
)
_ENCODERS = re.compile(r".*bert.*|t5encoder|.*-embed(ding)?")
_POOLED = range(1, 5)  # mean, first token, last token, rank

GET_AGAIN = "Download or export the file again, and compare its SHA-256 with its source's."
_WITHDRAWN_TYPES = {4, 5, 31, 32, 33, 36, 37, 38}  # Q4_2, Q4_3, and types repacked for ARM


def identify(path: Path) -> Finding:
    """For a file that does not start with GGUF's magic bytes."""
    with path.open("rb") as file:
        start = file.read(512)
    what, remedy = next(entry[1:] for entry in _SIGNATURES if re.match(entry[0], start))
    evidence = f"The file is {what}."
    if start:
        size = console.size(path.stat().st_size)
        evidence += f" It has {size}, and starts with {quote(start.decode('latin-1'), 44)}."
    return Finding(Cause.NOT_GGUF, evidence, remedy)


def other_kind(header: Header, tensors: int) -> Finding | None:
    """For a GGUF file that holds something else than a model that writes text."""
    architecture, metadata = header.architecture, header.metadata
    kind = metadata.get("general.type")
    pooling = f"{architecture}.pooling_type"
    embed = "Use it for embeddings (llama-server --embeddings). It cannot write text."
    if kind == "adapter" or "adapter.type" in metadata:
        sign = "general.type" if kind == "adapter" else "adapter.type"
        what, remedy = "a LoRA adapter", "Load the model that it was trained on, with --lora FILE."
    elif kind in ("mmproj", "projector") or architecture == "clip":
        sign = "general.architecture" if architecture == "clip" else "general.type"
        what = "a projector for images or sound"
        remedy = "Load the language model that it belongs to, with --mmproj FILE."
    elif kind == "imatrix":
        sign, what = "general.type", "an importance matrix"
        remedy = "Pass it to llama-quantize with --imatrix."
    elif architecture == "controlvector":
        sign, what = "general.architecture", "a control vector"
        remedy = "Load the model that it was made for, with --control-vector FILE."
    elif _ENCODERS.fullmatch(architecture):
        sign, what, remedy = "general.architecture", "an embedding model", embed
    elif metadata.get(pooling) in _POOLED:
        sign, what, remedy = pooling, "an embedding model", embed
    elif not tensors:
        return Finding(
            Cause.NOT_A_LANGUAGE_MODEL,
            "It holds no tensors: it is a vocabulary, or metadata alone.",
            "Get the file with the weights, or convert the model without --vocab-only.",
        )
    else:
        return None
    evidence = f"It is {what}: {sign} is {quote(str(metadata[sign]))}."
    return Finding(Cause.NOT_A_LANGUAGE_MODEL, evidence, remedy)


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
