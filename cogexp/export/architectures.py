"""How each of transformers' architectures is stated in GGUF.

To add one, write an entry in `ARCHITECTURES` and a tiny model for it in tests/export/models.py.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gguf
import torch
from torch import Tensor

from cogexp.export.failures import Unsupported
from cogexp.export.rope import describe_rope, rope_tensors


@dataclass(frozen=True)
class Architecture:
    gguf_arch: gguf.MODEL_ARCH
    # Writes the sizes. Raises Unsupported for those that llama.cpp cannot follow.
    describe: Callable[[gguf.GGUFWriter, Any], None]
    # Config options that llama.cpp has no setting for, with the values that it assumes.
    assumes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # (GGUF name, tensor, config) -> the tensor as llama.cpp wants it
    adapt: Callable[[str, Tensor, Any], Tensor] = lambda name, tensor, config: tensor
    # Tensors that follow from the config, by GGUF name.
    derive: Callable[[Any], dict[str, Tensor]] = lambda config: {}


def head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _describe_decoder(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_width(config))
    writer.add_value_length(head_width(config))
    writer.add_rope_dimension_count(head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _unwindowed_context(config: Any) -> int:
    """llama.cpp runs Mistral and Qwen with no sliding window: the same model only inside it."""
    window = getattr(config, "sliding_window", None)
    layers = getattr(config, "layer_types", None)
    if window is None or (layers and "sliding_attention" not in layers):
        return config.max_position_embeddings
    return min(window, config.max_position_embeddings)


def _describe_llama(writer: gguf.GGUFWriter, config: Any) -> None:
    _describe_decoder(writer, config)
    writer.add_context_length(_unwindowed_context(config))
    describe_rope(writer, config.rope_parameters, ("linear", "yarn", "llama3"))


def _adapt_llama(name: str, tensor: Tensor, config: Any) -> Tensor:
    """transformers rotates row i of a head with row i + width/2; llama.cpp rotates neighbours."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return tensor
    halves = tensor.unflatten(0, (-1, 2, head_width(config) // 2))  # [head, half, row, ...]
    return halves.transpose(1, 2).flatten(0, 2)


def _describe_qwen3(writer: gguf.GGUFWriter, config: Any) -> None:
    _describe_decoder(writer, config)
    writer.add_context_length(_unwindowed_context(config))
    describe_rope(writer, config.rope_parameters, ("linear", "yarn"))


def _describe_qwen2(writer: gguf.GGUFWriter, config: Any) -> None:
    if head_width(config) * config.num_attention_heads != config.hidden_size:
        raise Unsupported("llama.cpp's Qwen2 needs head_dim × num_attention_heads = hidden_size")
    _describe_qwen3(writer, config)


def _describe_gemma3(writer: gguf.GGUFWriter, config: Any) -> None:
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


def _adapt_gemma3(name: str, tensor: Tensor, config: Any) -> Tensor:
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


def _describe_gpt2(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)


def _adapt_gpt2(name: str, tensor: Tensor, config: Any) -> Tensor:
    """GPT-2's layers keep their matrices as [inputs, outputs]."""
    return torch.t(tensor) if name.startswith("blk.") else tensor


_SILU = {"hidden_act": ("silu", "swish")}
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_LLAMA = Architecture(
    gguf.MODEL_ARCH.LLAMA,
    _describe_llama,
    _SILU,
    _adapt_llama,
    lambda config: rope_tensors(config, head_width(config)),
)

# By `model_type` in config.json.
ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture(gguf.MODEL_ARCH.QWEN2, _describe_qwen2, _SILU),
    "qwen3": Architecture(
        gguf.MODEL_ARCH.QWEN3, _describe_qwen3, _SILU | {"attention_bias": (False,)}
    ),
    "gemma3_text": Architecture(
        gguf.MODEL_ARCH.GEMMA3,
        _describe_gemma3,
        {
            "hidden_activation": _TANH_GELU,
            "attention_bias": (False,),
            "attn_logit_softcapping": (None,),
            "use_bidirectional_attention": (False, None),
        },
        _adapt_gemma3,
    ),
    "gpt2": Architecture(
        gguf.MODEL_ARCH.GPT2,
        _describe_gpt2,
        {
            "activation_function": _TANH_GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
        _adapt_gpt2,
    ),
}


def start_file(config: Any) -> tuple[Architecture, gguf.GGUFWriter]:
    """The model's entry, and a writer that holds its sizes. Nothing is on disk yet."""
    if config.model_type not in ARCHITECTURES:
        raise Unsupported(
            f"its architecture is {config.model_type}, and cogexp writes {', '.join(ARCHITECTURES)}"
        )
    architecture = ARCHITECTURES[config.model_type]
    for option, assumed in architecture.assumes.items():
        if (value := getattr(config, option)) not in assumed:
            raise Unsupported(f"it has {option}={value}, where llama.cpp assumes {assumed[0]}")
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture.gguf_arch])
    architecture.describe(writer, config)
    return architecture, writer
