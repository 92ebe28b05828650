"""How torch's memory comes from the system and goes back to it. Only glibc is tuned."""

import ctypes
import gc
import mmap
import os
import platform
from pathlib import Path

import psutil
import torch

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from malloc.h
_MADV_HUGEPAGE = 14
_GROWTH_ALLOWED = 1.04


def keep_freed_memory() -> None:
    """Reuse freed tensors. glibc would return them, and every step would fault in new pages."""
    # Each new row length gets kernels of its own, and oneDNN would keep a thousand of them.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    if _LIBC:
        _LIBC.mallopt(_M_MMAP_MAX, 0)
        _LIBC.mallopt(_M_MXFAST, 0)  # small freed blocks would keep large ones from merging
        _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)
        _reserve_huge_pages(_LIBC)


def _reserve_huge_pages(libc: ctypes.CDLL) -> None:
    """Mark the addresses that the heap will grow into. They take no memory until they are used.

    Many systems give huge pages only on request. Faults and address lookups are then far fewer.
    """
    import resource

    policy = Path("/proc/sys/vm/overcommit_memory")
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    if limits != {resource.RLIM_INFINITY} or not policy.exists() or "2" in policy.read_text():
        return  # unused addresses would count against a limit
    size = psutil.virtual_memory().available // 2
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), _MADV_HUGEPAGE)  # a kernel without them refuses
        libc.free(ctypes.c_void_p(start))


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
            _reserve_huge_pages(_LIBC)
            self._needed = None


def release_memory() -> None:
    """Hand back what torch held, before llama.cpp starts beside this process."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if _LIBC:
        _LIBC.malloc_trim(0)
