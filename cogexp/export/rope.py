"""Rotary position embeddings, and the ways in which models stretch them."""

from collections.abc import Mapping
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from cogexp.export.failures import Unsupported

# "dynamic" starts to scale only past the context length, which the file states as its limit.
_UNSCALED = ("default", "dynamic")
_ASSUMED = {
    "partial_rotary_factor": 1,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
}


def describe_rope(
    writer: gguf.GGUFWriter, rope: Mapping[str, Any], scalings: tuple[str, ...]
) -> None:
    """`scalings` are the kinds that llama.cpp has for this architecture."""
    kind = rope["rope_type"]
    if kind not in _UNSCALED + scalings:
        raise Unsupported(f"its rope scaling is {kind}, and cogexp writes {', '.join(scalings)}")
    for option, assumed in _ASSUMED.items():
        if rope.get(option) not in (None, assumed):
            raise Unsupported(f"its rope has {option}={rope[option]}, which cogexp cannot write")
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def rope_tensors(config: Any, head_width: int) -> dict[str, Tensor]:
    """Llama 3's scaling has no keys in GGUF: a tensor holds a divisor for each frequency."""
    if config.rope_parameters["rope_type"] != "llama3":
        return {}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    exponents = torch.arange(0, head_width, 2, dtype=torch.float32) / head_width
    unscaled = 1 / config.rope_parameters["rope_theta"] ** exponents
    return {"rope_freqs.weight": unscaled / scaled}
