"""How training's memory comes from the system and goes back to it. Only glibc is tuned."""

import ctypes
import gc
import os
import platform

import psutil
import torch

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from malloc.h
_GROWTH_ALLOWED = 1.04


def keep_freed_memory() -> None:
    """Reuse freed tensors. glibc would return them, and every step would fault in new pages."""
    # Each new row length gets kernels of its own, and oneDNN would keep a thousand of them.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    if _LIBC:
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_MXFAST, 0)  # small freed blocks would keep large ones from merging
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class HeapWatch:
    """Rows of changing lengths leave ever more holes in a heap that is never returned."""

    def __init__(self) -> None:
        self._needed: int | None = None  # what one step took, from a heap without holes

    def after_step(self) -> None:
        held = psutil.Process().memory_info().rss
        if self._needed is None:
            self._needed = held
        elif _LIBC and held > _GROWTH_ALLOWED * self._needed:
            _LIBC.malloc_trim(0)
            self._needed = None


def release_memory() -> None:
    """Hand back what training held, before llama.cpp starts beside this process."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if _LIBC:
        _LIBC.malloc_trim(0)
