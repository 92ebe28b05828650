"""Runs in llama.cpp's process, so it imports no torch."""

import re

from cogexp.errors import LlamaError
from cogexp.llama.child import log_so_far
from cogexp.llama.quantizer import quantize_file


def refusals(source, folder):
    """For each level that the library names, its log if it refuses to make it, or else None."""
    from cogexp.llama.library import lib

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
