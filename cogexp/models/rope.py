"""Rotary position embeddings, and the ways in which models stretch them."""

from collections.abc import Mapping
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from cogexp.errors import NeedsConverter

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
        raise NeedsConverter(f"its rope scaling is {kind}, and cogexp writes {', '.join(scalings)}")
    for option, assumed in _ASSUMED.items():
        if rope.get(option) not in (None, assumed):
            raise NeedsConverter(f"its rope has {option}={rope[option]}, which cogexp cannot write")
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def rotated_width(config: Any, head_width: int) -> int:
    return int(head_width * config.rope_parameters.get("partial_rotary_factor", 1))


def describe_longrope(writer: gguf.GGUFWriter, config: Any) -> int:
    """Gives the length up to which the file is the model.

    transformers takes the long factors for a long row. llama.cpp takes them for every prompt once
    the server's context is large, so the file has only the short ones, which training used.
    """
    length = config.rope_parameters["original_max_position_embeddings"]
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_scaling_orig_ctx_len(length)
    writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config)[1])
    return length


def rope_tensors(config: Any, head_width: int) -> dict[str, Tensor]:
    """Some scalings have no keys in GGUF: a tensor holds a divisor for each frequency."""
    if config.rope_parameters["rope_type"] == "longrope":
        short = torch.tensor(config.rope_parameters["short_factor"], dtype=torch.float32)
        return {f"rope_factors_{length}.weight": short for length in ("long", "short")}
    if config.rope_parameters["rope_type"] != "llama3":
        return {}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    exponents = torch.arange(0, head_width, 2, dtype=torch.float32) / head_width
    unscaled = 1 / config.rope_parameters["rope_theta"] ** exponents
    return {"rope_freqs.weight": unscaled / scaled}
