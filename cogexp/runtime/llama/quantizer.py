"""llama.cpp's own quantizer. `quantize_file` runs in a child process."""

import ctypes
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cogexp.core.errors import LlamaError
from cogexp.runtime.llama.header import TENSOR_TYPES
from cogexp.runtime.llama.jobs import default_threads

# By tensor name, the mean square of each of the tensor's inputs.
Importance = Mapping[str, NDArray[np.float32]]


def quantize_file(
    source: Path,
    target: Path,
    level: str,
    importance: Importance | None = None,
    types: Mapping[str, str] | None = None,
) -> None:
    """`types` gives tensors, by name, another type than the level would."""
    from cogexp.runtime.llama.library import lib, new_error

    params = lib.llama_model_quantize_default_params()
    kind = "ALL" if level == "F32" else "MOSTLY"
    params.ftype = getattr(lib, f"LLAMA_FTYPE_{kind}_{level}")
    params.nthread = default_threads()
    if importance:
        params.imatrix = _imatrix_array(lib, importance)
    if types:
        params.tt_overrides = _type_array(lib, types)
    if lib.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        reason = new_error() or "it gave no reason"
        raise LlamaError(f"llama.cpp cannot quantize {source} to {level}: {reason}")


def _type_array(lib: Any, types: Mapping[str, str]) -> Any:
    array = (lib.llama_model_tensor_override * (len(types) + 1))()  # a null pattern ends it
    for item, (name, kind) in zip(array, types.items(), strict=False):
        item.pattern = f"^{re.escape(name)}$".encode()
        item.type = next(id for id, (own, *_) in TENSOR_TYPES.items() if own == kind)
    return array


def _imatrix_array(lib: Any, importance: Importance) -> Any:
    array = (lib.llama_model_imatrix_data * (len(importance) + 1))()  # a null name ends it
    for item, (name, values) in zip(array, importance.items(), strict=False):
        item.name = name.encode()
        item.data = values.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        item.size = values.size
    return array
