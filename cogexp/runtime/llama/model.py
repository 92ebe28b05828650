"""A loaded model and its context, with the layers that fit on the GPUs. Child only."""

import ctypes
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cogexp.core.errors import LlamaError
from cogexp.runtime.llama.child import DecodeError
from cogexp.runtime.llama.header import Header, read_shards
from cogexp.runtime.llama.jobs import Runtime, default_threads
from cogexp.runtime.llama.library import lib, new_error
from cogexp.runtime.llama.vocabulary import Overrides, Vocabulary

ALL = -1
_GPU_TYPES = (1, 2)  # ggml_backend_dev_type: a GPU, and one that shares the host's memory
_MARGIN = 2**30  # for the graph's buffers, as llama.cpp's own --fit leaves

Logits = NDArray[np.float32]


def free_gpu_bytes() -> list[int]:
    """For each GPU that llama.cpp was built for. Child only."""
    from cogexp.runtime.llama.library import lib

    ggml, found = lib.llama_cpp._lib, []
    ggml.ggml_backend_dev_count.restype = ctypes.c_size_t
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    for index in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        if ggml.ggml_backend_dev_type(device) in _GPU_TYPES:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            ggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            found.append(free.value)
    return found


def layers_that_fit(shards: Sequence[Header], context: int, batch: int, free: Sequence[int]) -> int:
    """llama.cpp's n_gpu_layers, which counts the output layer first, then down from the last."""
    tensors = {tensor.name: tensor for shard in shards for tensor in shard.tensors}
    head = tensors.get("output.weight") or tensors.get("token_embd.weight")
    sizes = Counter[int]()
    for name, tensor in tensors.items():
        if found := re.match(r"blk\.(\d+)\.(attn_[kv]\.weight|attn_qkv\.weight)?", name):
            cache = 2 * context * tensor.shape[-1] if found[2] else 0  # in fp16
            sizes[int(found[1])] += tensor.size + cache
    output = head.size + 4 * batch * head.shape[-1] if head else 0  # with the logits
    room = sum(max(each - _MARGIN, 0) for each in free)
    for count, size in enumerate([output, *(sizes[at] for at in sorted(sizes, reverse=True))]):
        if (room := room - size) < 0:
            return count
    return ALL


class Entry(NamedTuple):
    """One token of a batch."""

    token: int
    position: int
    sequence: int = 0
    wants_logits: bool = False


class Model(Vocabulary):
    def __init__(
        self,
        path: Path,
        runtime: Runtime | None = None,
        overrides: Overrides | None = None,
        adjust: Callable[[Any], None] | None = None,
    ) -> None:
        """`adjust` may change the llama_context_params, as for an evaluation callback."""
        self.runtime = runtime = runtime or Runtime()
        self._gpu_layers = 0 if runtime.gpu_layers == "auto" else int(runtime.gpu_layers)
        if runtime.gpu_layers == "auto" and (free := free_gpu_bytes()):
            shards = read_shards(path)
            self._gpu_layers = layers_that_fit(shards, runtime.context, runtime.batch, free)
        super().__init__(path, overrides)
        params = self._context_params()
        if adjust:
            adjust(params)
        self.context = lib.llama_init_from_model(self.handle, params)
        if not self.context:
            super().close()
            raise self._load_error(f"make a context of {self.runtime.context} tokens for")
        self.context_size: int = lib.llama_n_ctx(self.context)
        self.batch_size: int = lib.llama_n_batch(self.context)
        self.trained_context: int = lib.llama_model_n_ctx_train(self.handle)
        # A recurrent state cannot go back to an earlier token.
        self.can_rewind = not (
            lib.llama_model_is_recurrent(self.handle) or lib.llama_model_is_hybrid(self.handle)
        )
        self.held: list[int] = []  # the tokens that a lone reply has left in sequence 0
        self._memory = lib.llama_get_memory(self.context)
        self._batch = lib.llama_batch_init(self.batch_size, 0, 1)
        np.ctypeslib.as_array(self._batch.n_seq_id, (self.batch_size,))[:] = 1

    def _load_params(self) -> Any:
        params = lib.llama_model_default_params()
        params.n_gpu_layers = self._gpu_layers
        return params

    def _context_params(self) -> Any:
        runtime, params = self.runtime, lib.llama_context_default_params()
        params.n_ctx = runtime.context
        params.n_batch = runtime.batch
        params.n_ubatch = min(runtime.batch, 512)
        # One more sequence holds the prefix that the others share, in one cache for them all.
        params.n_seq_max = runtime.sequences + 1
        params.kv_unified = True
        if runtime.gpu_layers == 0:  # or large products would still be sent to a GPU
            params.op_offload = params.offload_kqv = False
        params.n_threads = params.n_threads_batch = runtime.threads or default_threads()
        if runtime.flash_attention is not None:
            params.flash_attn_type = int(runtime.flash_attention)
        return params

    def add_adapter(self, path: Path) -> None:
        """A LoRA adapter, at full strength. It is freed with the model."""
        if not (adapter := lib.llama_adapter_lora_init(self.handle, os.fsencode(path))):
            raise LlamaError(f"llama.cpp cannot load the adapter {path}: {new_error()}")
        adapters = (lib.llama_adapter_lora_p_ctypes * 1)(adapter)
        lib.llama_set_adapters_lora(self.context, adapters, 1, (ctypes.c_float * 1)(1))

    def close(self) -> None:
        if self.context:
            lib.llama_batch_free(self._batch)
            lib.llama_free(self.context)
            self.context = None
        super().close()

    def decode(self, entries: Sequence[Entry]) -> Logits:
        """One call of llama_decode: [entries that want logits, vocabulary], until the next call."""
        if len(entries) > self.batch_size:
            raise LlamaError(f"{len(entries)} tokens do not fit a batch of {self.batch_size}.")
        batch = self._batch
        batch.n_tokens = len(entries)
        tokens, positions = batch.token, batch.pos
        sequences, wanted = batch.seq_id, batch.logits
        for index, entry in enumerate(entries):
            tokens[index], positions[index], sequences[index][0], wanted[index] = entry
        if code := lib.llama_decode(self.context, batch):
            raise self._decode_error(code)
        rows = sum(entry.wants_logits for entry in entries)
        if not rows:
            return np.empty((0, self.size), np.float32)
        logits = lib.llama_get_logits(self.context)
        if not logits:
            raise LlamaError(f"{self.path} gives no logits: it is not a model that writes text.")
        return np.ctypeslib.as_array(logits, (rows, self.size))

    def _decode_error(self, code: int) -> DecodeError:
        reason = f"its context of {self.context_size} tokens is full"
        if code != 1:
            reason = new_error() or "it gave no reason"
        error = DecodeError(f"llama_decode returned {code} for {self.path}: {reason}")
        error.code, error.reason = code, reason
        return error

    def feed(self, ids: Sequence[int], start: int = 0, sequence: int = 0) -> None:
        """Add ids[start:] to a sequence that holds ids[:start]."""
        for first in range(start, len(ids), self.batch_size):
            positions = range(first, min(first + self.batch_size, len(ids)))
            self.decode([Entry(int(ids[at]), at, sequence) for at in positions])

    def logits(self, ids: Sequence[int]) -> Logits:
        """[len(ids), vocabulary], from an empty context. Row i predicts token i + 1."""
        self.clear()
        result = np.empty((len(ids), self.size), np.float32)
        for first in range(0, len(ids), self.batch_size):
            end = min(first + self.batch_size, len(ids))
            result[first:end] = self.decode(
                [Entry(int(ids[at]), at, 0, True) for at in range(first, end)]
            )
        return result

    def clear(self) -> None:
        self.held = []
        lib.llama_memory_clear(self._memory, False)

    def rewind(self, sequence: int, length: int) -> None:
        """Keep a sequence's first `length` tokens."""
        if not lib.llama_memory_seq_rm(self._memory, sequence, length or -1, -1):
            raise LlamaError(f"llama.cpp cannot take tokens back from a context of {self.path}.")

    def share(self, source: int, target: int) -> None:
        """Start an empty sequence with all the tokens of another. They take no more room."""
        lib.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def synchronize(self) -> None:
        """Wait for a GPU to finish, before reading a clock."""
        lib.llama_synchronize(self.context)
