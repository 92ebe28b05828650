"""Watching the inputs of a model's matrices while llama.cpp runs it.

`sum_squared_inputs` runs in a child process. It reads ggml's graph, not a list of layers, so it
works for any architecture that llama.cpp runs.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cogexp.runtime.llama.child import report
from cogexp.runtime.llama.jobs import Runtime


@dataclass
class SquaredInputs:
    """For one tensor. A tensor of experts has a row for each; any other has one row."""

    sums: NDArray[np.float64]  # [experts, inputs]
    counts: NDArray[np.float64]  # [experts]


class _Tensor(ctypes.Structure):
    """The start of `struct ggml_tensor`, which llama-cpp-python does not declare."""


_Tensor._fields_ = [
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("ne", ctypes.c_int64 * 4),  # sizes, the innermost first
    ("nb", ctypes.c_size_t * 4),  # strides in bytes
    ("op", ctypes.c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("src", ctypes.POINTER(_Tensor) * 10),
]
_F32 = 0


def sum_squared_inputs(
    path: Path, sequences: Sequence[Sequence[int]], runtime: Runtime
) -> dict[str, SquaredInputs]:
    """Over all tokens, for each matrix of the model's layers. Reports each sequence's length."""
    from cogexp.runtime.llama.library import lib
    from cogexp.runtime.llama.model import Entry, Model

    watcher = _Watcher(_ggml())
    callback = lib.ggml_backend_sched_eval_callback(watcher)
    with Model(path, runtime, adjust=lambda params: setattr(params, "cb_eval", callback)) as model:
        for ids in sequences:
            model.clear()
            # The last layer runs only for the tokens whose logits are wanted.
            entries = [Entry(int(token), at, 0, True) for at, token in enumerate(ids)]
            for first in range(0, len(entries), model.batch_size):
                model.decode(entries[first : first + model.batch_size])
                if watcher.error:
                    raise watcher.error
            report(len(ids))
    return watcher.found


def _ggml() -> Any:
    from llama_cpp._ggml import libggml

    tensor, size = ctypes.POINTER(_Tensor), ctypes.c_size_t
    for name, result, arguments in (
        ("ggml_op_name", ctypes.c_char_p, [ctypes.c_int]),
        ("ggml_get_name", ctypes.c_char_p, [tensor]),
        ("ggml_nbytes", size, [tensor]),
        ("ggml_backend_tensor_get", None, [tensor, ctypes.c_void_p, size, size]),
    ):
        function = getattr(libggml, name)
        function.restype, function.argtypes = result, arguments
    return libggml


class _Watcher:
    """ggml asks whether each node is wanted, and shows those that are once it has run them."""

    def __init__(self, ggml: Any) -> None:
        self._ggml = ggml
        self.found: dict[str, SquaredInputs] = {}
        self.error: Exception | None = None

    def __call__(self, address: int, asking: bool, _: Any) -> bool:
        try:
            node = _Tensor.from_address(address)
            name = self._weight_of(node)
            if name and not asking:
                self._add(name, node)
            return bool(name)
        except Exception as error:  # ctypes would print it and go on
            self.error = error
            return False

    def _weight_of(self, node: _Tensor) -> str | None:
        if self._ggml.ggml_op_name(node.op) not in (b"MUL_MAT", b"MUL_MAT_ID"):
            return None
        name = self._ggml.ggml_get_name(node.src[0]).decode()
        if "#" in name:  # a copy on another device: "CUDA0#blk.0.attn_q.weight#0"
            name = name.split("#")[1]
        return name if name.startswith("blk.") and node.src[1].contents.type == _F32 else None

    def _add(self, name: str, node: _Tensor) -> None:
        width, _, experts, _ = node.src[0].contents.ne
        total = self.found.setdefault(
            name, SquaredInputs(np.zeros((experts, width)), np.zeros(experts))
        )
        inputs = self._read(node.src[1], np.float32)
        if node.src[2]:  # for each token, the experts that it was sent to
            chosen = self._read(node.src[2], np.int32)[0, 0]  # [tokens, used]
            inputs = np.broadcast_to(inputs[0], (*chosen.shape, width))
            groups = [inputs[chosen == expert] for expert in range(experts)]
        else:  # a stack of matrices takes a slice of the input each
            stack = inputs.reshape(len(inputs), experts, -1, width)
            groups = [stack[:, index].reshape(-1, width) for index in range(experts)]
        for index, rows in enumerate(groups):
            total.sums[index] += np.einsum("ti,ti->i", rows, rows)
            total.counts[index] += len(rows)

    def _read(self, tensor: Any, dtype: type) -> NDArray[Any]:
        """A copy, from whichever device holds it."""
        data = np.empty(self._ggml.ggml_nbytes(tensor), np.uint8)
        self._ggml.ggml_backend_tensor_get(tensor, data.ctypes.data, 0, data.size)
        shape, strides = tensor.contents.ne[::-1], tensor.contents.nb[::-1]
        return np.ndarray(shape, dtype, data, strides=strides)
