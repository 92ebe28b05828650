"""C++ kernels for processors with AVX512-BF16, compiled on first use. Each has a twin in torch.

Without them, the many small passes between matrix products take nearly half of a step.
"""

import ctypes
import os
import subprocess
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from cogexp.core import console
from cogexp.core.files import cache_folder, replacing
from cogexp.core.store import content_hash, fingerprint

_HERE = Path(__file__).parent
_FLAGS = (
    *(
        "-std=c++17",
        "-O3",
        "-shared",
        "-fPIC",
        "-fopenmp",
        "-fno-strict-aliasing",
        "-fno-math-errno",
    ),
    *(
        "-fno-trapping-math",
        "-mfma",
        "-mavx512f",
        "-mavx512bw",
        "-mavx512vl",
        "-mavx512dq",
        "-mavx512bf16",
    ),
)


def _has_amx() -> bool:
    """Linux lets a process use it only once it has asked, and before 5.16 not at all."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16") and torch.cpu._init_amx())


@cache
def _library() -> ctypes.CDLL | None:
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        return None
    sources = sorted(_HERE.glob("*.cpp"))
    flags = (*_FLAGS, "-mamx-tile", "-mamx-bf16") if _has_amx() else _FLAGS
    key = fingerprint([flags, [content_hash(x) for x in (*sources, *sorted(_HERE.glob("*.h")))]])
    path = cache_folder() / f"kernels-{key}.so"
    try:
        if not path.exists():
            with replacing(path) as temporary:
                command = [
                    os.environ.get("CXX", "c++"),
                    *flags,
                    *map(str, sources),
                    "-o",
                    str(temporary),
                ]
                subprocess.run(command, check=True, capture_output=True, text=True)
        return ctypes.CDLL(str(path))
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[0]
        console.warn(
            f"cogexp's kernels cannot be compiled, so this takes longer (needs g++ 11): {reason}"
        )
        return None


def available() -> bool:
    return _library() is not None


def suit(*tensors: Tensor) -> bool:
    return all(x.is_cpu and x.dtype == torch.bfloat16 for x in tensors) and available()


def call(name: str, *arguments: Tensor | int | float | None) -> None:
    """Every kernel takes the number of threads first. The caller sees to the tensors' layout."""
    values = [
        ctypes.c_float(x)
        if isinstance(x, float)
        else ctypes.c_long(x)
        if isinstance(x, int)
        else ctypes.c_void_p(None if x is None else x.data_ptr())
        for x in (torch.get_num_threads(), *arguments)
    ]
    getattr(_library(), name)(*values)
