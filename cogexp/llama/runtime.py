"""How llama.cpp is to be run. Nothing here loads it, so the parent process may import this."""

import os
import re
from dataclasses import dataclass
from functools import cache
from importlib.metadata import files, version

import psutil


@dataclass(frozen=True)
class Runtime:
    threads: int | None = None  # None: default_threads()
    context: int = 2048  # tokens in the cache, over all sequences
    batch: int = 512  # tokens in one call of llama_decode
    sequences: int = 1  # decoded side by side
    gpu_layers: int | str = "auto"  # "auto" offloads as many as fit
    flash_attention: bool | None = None  # None leaves it to llama.cpp


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0


def default_threads() -> int:
    """OMP_NUM_THREADS, or else the physical cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    return min(allowed, psutil.cpu_count(logical=False) or logical)


def llama_version() -> str:
    """Stands for llama.cpp in fingerprints: each release of the bindings holds one version."""
    return f"llama-cpp-python {version('llama-cpp-python')}"


@cache
def llama_backends() -> list[str]:
    """What llama.cpp was built for, such as "cpu" and "cuda". Each has a library of its own."""
    names = (re.match(r"libggml-(\w+)", path.name) for path in files("llama-cpp-python") or [])
    return sorted({name[1] for name in names if name} - {"base"})
