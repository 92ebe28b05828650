"""Attention, matrix products and the tuner's rounding in C++, for AVX512-BF16.

They are compiled on first use, and checked against torch in each process. Each has a twin in
torch, and stays only while `scripts/bench_kernels.py` shows that it gains a tenth over that.
"""

import ctypes
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cogexp.core import console
from cogexp.core.errors import CogexpError
from cogexp.core.files import cache_folder, replacing
from cogexp.core.store import content_hash, fingerprint

TILE = 32  # of attention: heads are a multiple of this wide, and rows are padded to it
DEPTH = 2048  # of a matrix product: a longer sum is added to the output in parts

_SOURCES = Path(__file__).parent
_FLAGS = (
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-fopenmp"),
    *("-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math"),
    *("-mfma", "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mavx512bf16"),
)
_TOLERANCE = 0.005  # relative: rounding to bf16 alone moves a result by about half of this


class KernelError(CogexpError):
    """The kernels cannot be used, though the processor could run them."""


class Row(NamedTuple):
    """Who attends to whom. Both tensors are int32, and padded with zeros to whole tiles."""

    ends: Tensor
    positions: Tensor
    scaling: float
    window: int | None


def suit_processor() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@cache
def available() -> bool:
    if not suit_processor():
        return False
    try:
        check()
    except (KernelError, OSError) as error:
        console.warn(f"cogexp's C++ kernels are not used, so this takes longer: {error}")
        return False
    return True


def multiply(rows: Tensor, weight: Tensor, output: Tensor, add: bool) -> Tensor:
    """output (+)= rows @ weight.T. `rows` is in bf16, and the others in bf16 or fp32."""
    left, right = (
        (x, x.stride(0), True) if x.stride(1) == 1 else (x, x.stride(1), False)
        for x in (rows, weight)
    )
    sizes = len(rows), len(weight), rows.shape[1]
    out = output, output.stride(-2), output.dtype == torch.float32, add
    _call("matmul", *sizes, *left, *right, weight.dtype == torch.float32, *out)
    return output


def attend(row: Row, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [tokens, heads, width], contiguous and in bf16. `q` may have more heads."""
    output = torch.empty_like(q)
    _call("attend", *_described(row, q, k), q, k, v, output)
    return output


def attend_back(row: Row, q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> list[Tensor]:
    """The gradients of `q`, `k` and `v`."""
    (tokens, heads, width), threads = k.shape, torch.get_num_threads()
    parts = threads // math.gcd(threads, heads)  # so that every thread has equal work
    grad_q = torch.empty_like(q)
    totals = torch.zeros(2, parts, heads, math.ceil(tokens / TILE), width, TILE)
    _call("attend_back", *_described(row, q, k), q, k, v, grad, parts, grad_q, *totals)
    return [grad_q, *totals.sum(1).to(q.dtype).permute(0, 2, 4, 1, 3).flatten(1, 2)[:, :tokens]]


def _described(row: Row, q: Tensor, k: Tensor) -> tuple[Any, ...]:
    tokens, heads, width = k.shape
    sizes = tokens, heads, q.shape[1] // heads, width, row.window or tokens
    return *sizes, float(row.scaling), row.ends, row.positions


def best_trial(
    aim: Tensor, scale: Tensor, offset: Tensor, grid: Sequence[int], passing: Tensor, cost: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's levels, and the trial that gave them. `rounding.cpp` has the shapes."""
    given = [x.contiguous() for x in (aim, scale, offset, passing, cost, aim.new_tensor(grid))]
    levels, best = torch.empty(aim.shape), torch.empty(*aim.shape[:2], 1, dtype=torch.long)
    _call("best_trial", *aim.shape, scale.shape[-1], *given, len(grid), levels, best)
    return levels, best


def _call(name: str, *arguments: Tensor | int | float) -> None:
    """Every kernel takes the number of threads first."""

    def for_c(value: Tensor | int | float) -> Any:
        if isinstance(value, Tensor):
            return ctypes.c_void_p(value.data_ptr())
        return ctypes.c_float(value) if isinstance(value, float) else ctypes.c_long(value)

    getattr(_library(), name)(*map(for_c, (torch.get_num_threads(), *arguments)))


@cache
def _library() -> ctypes.CDLL:
    """A cached file is named by its bytes too, since loading a damaged one can end the process."""
    sources = sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h")])
    stem = f"kernels-{fingerprint([_FLAGS, list(map(content_hash, sources))])}-"
    for path in cache_folder().glob(f"{stem}*.so"):
        if path.stem == stem + content_hash(path):
            return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / "kernels.so"
        _compile(built)
        path = cache_folder() / f"{stem}{content_hash(built)}.so"
        with replacing(path) as temporary:
            shutil.copy(built, temporary)
    return ctypes.CDLL(str(path))


def _compile(target: Path) -> None:
    command = [os.environ.get("CXX", "c++"), *_FLAGS, *sorted(_SOURCES.glob("*.cpp")), "-o", target]
    try:
        subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        lines = (getattr(error, "stderr", None) or str(error)).splitlines()
        reason = next((line for line in lines if "error" in line), lines[0])
        raise KernelError(f"they do not compile, which needs g++ 11 or later: {reason}") from error


def check() -> None:
    """Holds each result to torch's in fp64.

    Through a whole model, bf16's rounding adds up to several percent, and would hide a fault.
    """
    results = _product_results() | _attention_results()
    results["rounding to even levels"] = _rounding_result(range(-4, 4))
    results["rounding to uneven levels"] = _rounding_result((-6, -3, -1, 0, 2, 5))
    for name, (ours, exact) in results.items():
        error = float((ours - exact).norm() / exact.norm())
        if not error <= _TOLERANCE:
            raise KernelError(f"their {name} differs from torch's by {error:.1%}")


# The first use may come anywhere in a training step. So these draw on no shared random numbers,
# and leave autograd alone, whose saved tensors gradient checkpointing counts.
def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def _product_results() -> dict[str, tuple[Tensor, Tensor]]:
    rows, weight, grad = _random(37, 70), _random(53, 70).flip(0).float(), _random(37, 53)
    products = {
        "matrix product": (rows, weight, torch.bfloat16),
        "input gradient": (grad[:, :52].contiguous(), weight[:52].mT, torch.bfloat16),
        "weight gradient": (grad.mT, rows.mT, torch.float32),
    }
    return {
        name: (
            multiply(a, b, torch.empty(len(a), len(b), dtype=dtype), add=False),
            a.double() @ b.double().mT,
        )
        for name, (a, b, dtype) in products.items()
    }


def _rounding_result(grid: Sequence[int]) -> tuple[Tensor, Tensor]:
    aim, passing = _random(1, 24, 16).float().split([8, 16], 1)
    passing, cost = passing.triu(1) / 4, torch.linspace(1, 2, 16)[None]
    scale = torch.linspace(0.31, 0.67, 12).expand(1, 8, -1)
    offset, allowed = scale / 7, torch.tensor(grid).double()
    steps = (aim[0, :, None].double() - offset[0, ..., None]) / scale[0, ..., None]
    moved, levels = steps.clone(), torch.empty_like(steps)  # [rows, trials, block]
    for at in range(16):
        levels[..., at] = allowed[(moved[..., at, None] - allowed).abs().argmin(-1)]
        moved += (steps - levels)[..., at, None] * passing[0, at]
    best = (((moved - levels).square() * cost).sum(-1) * scale[0].square()).argmin(-1)
    ours = torch.cat(best_trial(aim, scale, offset, grid, passing, cost), -1)[0]
    return ours, torch.cat([levels[range(8), best], best[:, None]], -1)


def _attention_results() -> dict[str, tuple[Tensor, Tensor]]:
    """Two examples of 40 and 24 tokens, with two query heads to the one key head."""
    at, scaling = torch.arange(2 * TILE, dtype=torch.int32), 0.2
    row = Row(torch.where(at < 40, 40, len(at)).int(), at % 40, scaling, None)
    given = [x.contiguous() for x in _random(len(at), 6, TILE).split([2, 1, 1, 2], 1)]
    q, k, v, grad = (x.double().transpose(0, 1) for x in given)
    sees = (at <= at[:, None]) & (at[:, None] < row.ends)
    weights = (q @ k.mT * scaling).masked_fill(~sees, -torch.inf).softmax(-1)
    slopes = grad @ v.mT
    scores = weights * (slopes - (weights * slopes).sum(-1, keepdim=True)) * scaling
    exact = {
        "attention": weights @ v,
        "gradient of queries": scores @ k,
        "gradient of keys": (scores.mT @ q).sum(0),
        "gradient of values": (weights.mT @ grad).sum(0),
    }
    ours = attend(row, *given[:3]), *attend_back(row, *given)
    return {name: (x.transpose(0, 1), exact[name]) for name, x in zip(exact, ours, strict=True)}
