"""A GGUF file on its way through the stages, and the weights that it really holds."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType, quants
from numpy.typing import NDArray

from cogexp.runtime.llama.header import (
    FALLBACK_KEY,
    TENSOR_TYPES,
    Array,
    TensorInfo,
    bits_per_weight,
    read_shards,
)

_USUAL_CONTEXT = 512
_NARROW_LEVELS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL")  # in blocks of 32, not 256
_OTHER_BLOCKS = {"F32": 1, "F16": 1, "BF16": 1, "MXFP4_MOE": 32, "Q2_0": 64, "Q1_0": 128}
# Levels that llama.cpp has and the gguf package does not list yet.
_NEWER_LEVELS = {41: "Q2_0"}

# The gguf package cannot decode these. A block is a scale in fp16, and then for each weight an
# index into the levels, from the lowest bits up.
_LEVELS = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2)}


@dataclass(frozen=True)
class GgufFile:
    path: Path
    key: str  # stands for the file's content among the inputs of later stages
    level: str  # "F16", "Q4_K_M", ...
    method: str | None = None  # how it was quantized; None for a reference
    companions: tuple[Path, ...] = ()  # files that belong beside it, such as an importance matrix


@dataclass(frozen=True)
class Weights:
    level: str  # as the file names it, or "unknown"
    bytes: int  # of all its parts
    bits_per_weight: float
    tensors: int
    fallback_tensors: int  # those whose rows do not fit the level's blocks


def weigh(path: Path) -> Weights:
    shards = read_shards(path)
    tensors = [tensor for shard in shards for tensor in shard.tensors]
    level = _level(shards[0].metadata.get("general.file_type"))
    block = 32 if level in _NARROW_LEVELS else _OTHER_BLOCKS.get(level, 256)
    names = {tensor.name for tensor in tensors}
    head = "output.weight" if "output.weight" in names else "token_embd.weight"
    fallbacks = [
        tensor
        for tensor in tensors
        if _fell_back(tensor, _head_block(tensor, level, block) if tensor.name == head else block)
    ]
    return Weights(
        level=level,
        bytes=sum(shard.size for shard in shards),
        bits_per_weight=bits_per_weight(shards),
        tensors=len(tensors),
        fallback_tensors=0 if level == "unknown" else len(fallbacks),
    )


def _level(file_type: object) -> str:
    names = _NEWER_LEVELS | {int(kind): kind.name for kind in LlamaFileType}
    name = names.get(file_type, "unknown") if isinstance(file_type, int) else "unknown"
    return name.removeprefix("MOSTLY_").removeprefix("ALL_")


def _fell_back(tensor: TensorInfo, block: int) -> bool:
    # Norms, biases and position tables are never quantized, and stay in F32.
    return len(tensor.shape) > 1 and tensor.type_name != "F32" and tensor.shape[0] % block != 0


def _head_block(head: TensorInfo, level: str, block: int) -> int:
    """llama.cpp gives the head a K type if its rows fit the level's blocks, and otherwise Q8_0."""
    if block == 1 or head.type_name == level:  # as in a shrunk model
        return block
    return 32 if level in ("Q8_0", "MXFP4_MOE") or head.shape[0] % block else 256


def decoded(rows: NDArray[np.uint8], kind: int) -> NDArray[np.float32] | None:
    """None for a type that cannot be decoded."""
    name, _, size = TENSOR_TYPES[kind]
    if levels := _LEVELS.get(name):
        blocks, bits = rows.reshape(len(rows), -1, size), (len(levels) - 1).bit_length()
        places = (blocks[..., 2:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (
            len(levels) - 1
        )
        scales = blocks[..., :2].copy().view(np.float16)[..., None]
        return (np.array(levels, np.float32)[places] * scales).reshape(len(rows), -1)
    try:
        return quants.dequantize(np.array(rows), GGMLQuantizationType(kind))
    except (NotImplementedError, ValueError):
        return None


def trained_context(path: Path) -> int:
    header = read_shards(path)[0]
    length = header.metadata.get(f"{header.architecture}.context_length")
    return length if isinstance(length, int) and length > 0 else _USUAL_CONTEXT


def fallback_reply(path: Path) -> str | None:
    reply = read_shards(path)[0].metadata.get(FALLBACK_KEY)
    return reply if isinstance(reply, str) else None


def prompting_key(path: Path) -> str:
    """Files that share it have one template and one vocabulary, so they get the same prompts."""
    digest = hashlib.sha256()
    for key, value in sorted(read_shards(path)[0].metadata.items()):
        if key.startswith("tokenizer."):
            digest.update(
                key.encode() + (value.raw() if isinstance(value, Array) else ascii(value).encode())
            )
    return digest.hexdigest()
