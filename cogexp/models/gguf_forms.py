"""How a family's settings, rope and tensors are stated in GGUF. `families.py` names them."""

import math
from collections.abc import Mapping
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from cogexp.core.errors import NeedsConverter, Unsupported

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


def head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _describe_decoder(writer: gguf.GGUFWriter, config: Any, **own: Any) -> None:
    """`own` holds the sizes that this family's config does not have under the usual names."""

    def size(name: str) -> Any:
        return own[name] if name in own else getattr(config, name)

    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(size("intermediate_size"))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(size("num_key_value_heads"))
    writer.add_key_length(head_width(config))
    writer.add_value_length(head_width(config))
    writer.add_rope_dimension_count(own.get("rotated", head_width(config)))
    writer.add_layer_norm_rms_eps(size("rms_norm_eps"))


def _unwindowed_context(config: Any) -> int:
    """llama.cpp runs Mistral and Qwen with no sliding window: the same model only inside it."""
    window = getattr(config, "sliding_window", None)
    layers = getattr(config, "layer_types", None)
    if window is None or (layers and "sliding_attention" not in layers):
        return config.max_position_embeddings
    return min(window, config.max_position_embeddings)


def describe_llama(writer: gguf.GGUFWriter, config: Any) -> None:
    _describe_decoder(writer, config)
    writer.add_context_length(_unwindowed_context(config))
    describe_rope(writer, config.rope_parameters, ("linear", "yarn", "llama3"))


def adapt_llama(name: str, tensor: Tensor, config: Any) -> Tensor:
    """transformers rotates row i of a head with row i + width/2; llama.cpp rotates neighbours."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return tensor
    halves = tensor.unflatten(0, (-1, 2, head_width(config) // 2))  # [head, half, row, ...]
    return halves.transpose(1, 2).flatten(0, 2)


def describe_qwen3(writer: gguf.GGUFWriter, config: Any) -> None:
    _describe_decoder(writer, config)
    writer.add_context_length(_unwindowed_context(config))
    describe_rope(writer, config.rope_parameters, ("linear", "yarn"))


def describe_qwen2(writer: gguf.GGUFWriter, config: Any) -> None:
    if head_width(config) * config.num_attention_heads != config.hidden_size:
        raise Unsupported("llama.cpp's Qwen2 needs head_dim × num_attention_heads = hidden_size")
    describe_qwen3(writer, config)


def describe_gemma3(writer: gguf.GGUFWriter, config: Any) -> None:
    _describe_decoder(writer, config)
    writer.add_context_length(config.max_position_embeddings)
    describe_rope(writer, config.rope_parameters["full_attention"], ("linear",))
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)
    sliding = [kind == "sliding_attention" for kind in config.layer_types]
    if not any(sliding):
        return
    local_rope = config.rope_parameters["sliding_attention"]
    if local_rope["rope_type"] != "default":
        raise Unsupported("llama.cpp has no rope scaling for Gemma 3's sliding-window layers")
    writer.add_rope_freq_base_swa(local_rope["rope_theta"])
    writer.add_sliding_window(config.sliding_window)
    # Older builds take no list, and assume that every sixth layer sees everything.
    if sliding != [layer % 6 != 5 for layer in range(len(sliding))]:
        writer.add_sliding_window_pattern(sliding)


def adapt_gemma3(name: str, tensor: Tensor, config: Any) -> Tensor:
    if not name.endswith("norm.weight"):
        return tensor
    scale = tensor.float() + 1  # Gemma stores each norm's distance from one
    if ".attn_q_norm." in name:
        # GGUF has no key for query_pre_attn_scalar. llama.cpp takes the head's width, except
        # at the 27B model's depth, so the queries' norm carries any difference.
        deep = config.num_hidden_layers == 62
        assumed = config.hidden_size // config.num_attention_heads if deep else config.head_dim
        scale *= math.sqrt(assumed / config.query_pre_attn_scalar)
    return scale


def describe_gpt2(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)


def adapt_gpt2(name: str, tensor: Tensor, config: Any) -> Tensor:
    """GPT-2's layers keep their matrices as [inputs, outputs]."""
    return torch.t(tensor) if name.startswith("blk.") else tensor


def describe_granite(writer: gguf.GGUFWriter, config: Any) -> None:
    units = getattr(config, "shared_intermediate_size", config.intermediate_size)
    _describe_decoder(writer, config, intermediate_size=units)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)
    if getattr(config, "position_embedding_type", "rope") == "rope":
        describe_rope(writer, config.rope_parameters, ("linear", "yarn"))
    else:
        writer.add_rope_scaling_finetuned(False)  # llama.cpp's switch for Granite's rope


def describe_smollm3(writer: gguf.GGUFWriter, config: Any) -> None:
    layers = range(config.num_hidden_layers)
    if any(bool(config.no_rope_layers[at]) != (at % 4 != 3) for at in layers):
        raise Unsupported(
            "llama.cpp's SmolLM3 goes without rope in every fourth layer and no other"
        )
    describe_qwen3(writer, config)


def describe_lfm2(writer: gguf.GGUFWriter, config: Any) -> None:
    from transformers.models.lfm2.modeling_lfm2 import Lfm2MLP

    with torch.device("meta"):  # its width follows from four settings
        units = Lfm2MLP(config).w1.out_features
    # A layer without key heads is a convolution.
    heads = [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types]
    _describe_decoder(
        writer,
        config,
        intermediate_size=units,
        num_key_value_heads=heads,
        rms_norm_eps=config.norm_eps,
    )
    writer.add_context_length(config.max_position_embeddings)
    writer.add_shortconv_l_cache(config.conv_L_cache)
    describe_rope(writer, config.rope_parameters, ("linear", "yarn"))


def adapt_lfm2(name: str, tensor: Tensor, config: Any) -> Tensor:
    return tensor.squeeze(1) if ".shortconv.conv." in name else tensor


def describe_phi3(writer: gguf.GGUFWriter, config: Any) -> None:
    _describe_decoder(writer, config, rotated=rotated_width(config, head_width(config)))
    context, rope = _unwindowed_context(config), config.rope_parameters
    if rope["rope_type"] == "longrope":
        context = min(context, describe_longrope(writer, config))
    else:
        describe_rope(writer, rope | {"partial_rotary_factor": 1}, ())
    writer.add_context_length(context)
    writer.add_sliding_window(0)  # older builds insist on the key
