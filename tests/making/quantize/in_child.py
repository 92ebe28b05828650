"""Runs in llama.cpp's process, so it imports no torch."""

import ctypes
import re

import numpy as np

from cogexp.core.errors import LlamaError
from cogexp.runtime.llama.child import log_so_far
from cogexp.runtime.llama.quantizer import quantize_file


def refusals(source, folder):
    """For each level that the library names, its log if it refuses to make it, or else None."""
    from cogexp.runtime.llama.library import lib

    outcome = {}
    for name in dir(lib):
        if match := re.fullmatch(r"LLAMA_FTYPE_(?:ALL|MOSTLY)_(\w+)", name):
            level, start = match[1], len(log_so_far())
            try:
                quantize_file(source, folder / level, level)
                outcome[level] = None
            except LlamaError:
                outcome[level] = log_so_far()[start:]
    return outcome


class _Traits(ctypes.Structure):
    """ggml_type_traits, from ggml.h."""

    _Convert = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", _Convert),
        ("from_float", _Convert),
    )


def through_ggml(stored, weights):
    """For each type's bytes: their values, and `weights` as ggml itself rounds them."""
    from cogexp.runtime.llama.library import lib

    get_traits = lib.llama_cpp._lib.ggml_get_type_traits
    get_traits.restype = ctypes.POINTER(_Traits)
    found = []
    for kind, data in stored.items():
        traits = get_traits(kind).contents
        assert data.size == weights.size // traits.block * traits.size
        decoded, rounded = np.empty_like(weights), np.empty_like(weights)
        traits.to_float(data.ctypes.data, decoded.ctypes.data, weights.size)
        traits.from_float(weights.ctypes.data, data.ctypes.data, weights.size)
        traits.to_float(data.ctypes.data, rounded.ctypes.data, weights.size)
        found.append((decoded, rounded))
    return found
