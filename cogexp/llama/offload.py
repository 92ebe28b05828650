"""How many of a file's layers fit on the GPUs."""

import ctypes
import re
from collections import Counter
from collections.abc import Sequence

from cogexp.llama.header import Header

ALL = -1
_GPU_TYPES = (1, 2)  # ggml_backend_dev_type: a GPU, and one that shares the host's memory
_MARGIN = 2**30  # for the graph's buffers, as llama.cpp's own --fit leaves


def free_gpu_bytes() -> list[int]:
    """For each GPU that llama.cpp was built for. Child only."""
    from cogexp.llama.library import lib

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
