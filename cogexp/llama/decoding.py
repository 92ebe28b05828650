"""The values that a tensor's bytes stand for."""

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from cogexp.llama.header import TENSOR_TYPES

# The gguf package cannot decode these. A block is a scale in fp16, and then for each weight an
# index into the levels, from the lowest bits up.
_LEVELS = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2)}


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
