"""The one description of each model family, for export, the fast path, the tuner and shrinking.

To add one, write an entry in `FAMILIES`, and a tiny model for it in tests/making/export/models.py.
Any other architecture goes through llama.cpp's converter.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import gguf
import torch
from gguf import MODEL_ARCH
from torch import Tensor, nn

from cogexp.models import gguf_forms as forms
from cogexp.models.gguf_forms import rope_tensors

ATTENTION, CONVOLUTION, MLP = "attention", "convolution", "mlp"
EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"

# For each kind of sublayer, by GGUF's names: norm, readers, writer, and Gemma's norm after it.
_ROLES = {
    ATTENTION: (
        "attn_norm",
        ("attn_q", "attn_k", "attn_v", "attn_qkv"),
        "attn_output",
        "post_attention_norm",
    ),
    CONVOLUTION: ("attn_norm", ("shortconv.in_proj",), "shortconv.out_proj", None),
    MLP: ("ffn_norm", ("ffn_gate", "ffn_up"), "ffn_down", "post_ffw_norm"),
}


@dataclass(frozen=True)
class Part:
    """One sublayer, by its modules' paths: hidden += residual * after(body(norm(hidden))).

    The matrices that take the body's input are its readers, and the last one is its writer.
    """

    kind: str
    layer: int
    norm: str
    readers: tuple[str, ...]
    writer: str
    after: str | None

    @property
    def body(self) -> str:
        return self.writer.rpartition(".")[0]


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


@dataclass(frozen=True)
class Family:
    title: str
    gguf_arch: MODEL_ARCH
    # Writes the sizes. Raises Unsupported for those that llama.cpp cannot follow.
    describe: Callable[[gguf.GGUFWriter, Any], None]
    # Config options that llama.cpp has no setting for, with the values that it assumes.
    assumes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # (GGUF name, tensor, config) -> the tensor as llama.cpp wants it
    adapt: Callable[[str, Tensor, Any], Tensor] = lambda name, tensor, config: tensor
    # Tensors that follow from the config, by GGUF name.
    derive: Callable[[Any], dict[str, Tensor]] = lambda config: {}
    # For modules of a layer that the gguf package cannot name. Several names share its rows evenly.
    renamed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    multipliers: Callable[[Any], Multipliers] = lambda config: Multipliers()
    covers: Callable[[Any], bool] = lambda config: True  # where a model type has other kinds too
    llama_like: bool = True  # its norms are weight * x / rms(x), and its MLP is silu(gate) * up
    # (hidden width, MLP width) -> the config's keys that state the latter, or follow from them
    sizes: Callable[[int, int], dict[str, Any]] = lambda hidden, mlp: {"intermediate_size": mlp}
    own_head_width: bool = False  # the heads need not add up to the hidden width
    tried: str = ""  # the real weights that have been through cogexp

    def gguf_names(self, path: str, config: Any) -> tuple[str, ...]:
        """Of a module, without ".weight". Empty where GGUF has no tensor for it."""
        for ending, names in self.renamed.items():
            if path.endswith(f".{ending}"):
                layer = path.removesuffix(f".{ending}").rpartition(".")[2]
                return tuple(f"blk.{layer}.{name}" for name in names)
        name = _name_map(self.gguf_arch, config.num_hidden_layers).get_name(path)
        return (name,) if name else ()

    def in_gguf(self, name: str, tensor: Tensor, config: Any) -> dict[str, Tensor]:
        """A parameter as the file holds it."""
        path, _, suffix = name.rpartition(".")
        names = [f"{own}.{suffix}" for own in self.gguf_names(path, config)]
        pieces = zip(names, tensor.chunk(len(names) or 1), strict=False)
        return {own: self.adapt(own, piece, config) for own, piece in pieces}

    def file_rows(self, name: str, count: int, config: Any) -> dict[str, Tensor]:
        """For each tensor that a matrix becomes, which of its `count` outputs each row holds."""
        pieces = self.in_gguf(name, torch.arange(count)[:, None], config)
        return {own: rows.flatten() for own, rows in pieces.items()}

    def paths(self, model: Any) -> dict[str, str]:
        """Each module's path, by its GGUF name."""
        own = (path for path, _ in model.named_modules())
        return {name: path for path in own for name in self.gguf_names(path, model.config)}

    def parts(self, model: Any) -> list[Part]:
        """In the order in which the model runs them."""
        paths, parts = self.paths(model), []
        for layer in range(model.config.num_hidden_layers):
            for kind, (norm, readers, writer, after) in _ROLES.items():
                own = {
                    role: paths.get(f"blk.{layer}.{role}")
                    for role in (norm, *readers, writer, after)
                }
                if last := own[writer]:
                    read = tuple(dict.fromkeys(path for role in readers if (path := own[role])))
                    parts.append(Part(kind, layer, str(own[norm]), read, last, own[after]))
        return parts

    def final_norm(self, model: Any) -> nn.Module:
        paths = self.paths(model)
        return model.get_submodule(paths.get("output_norm") or paths["token_embd_norm"])


_name_map = cache(gguf.get_tensor_name_map)


def _rope_tensors(config: Any) -> dict[str, Tensor]:
    return rope_tensors(config, forms.head_width(config))


def _is_dense_granite(config: Any) -> bool:
    kinds = set(config.layers_block_type)
    return not config.num_local_experts and kinds <= {"attention", "full_attention"}


_SILU = {"hidden_act": ("silu", "swish")}
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_LLAMA = Family(
    "Llama 2 and 3, TinyLlama, SmolLM 1 and 2",
    MODEL_ARCH.LLAMA,
    forms.describe_llama,
    _SILU,
    forms.adapt_llama,
    _rope_tensors,
    own_head_width=True,
    tried="SmolLM2-135M and 360M",
)
_GRANITE = Family(
    "Granite 3 and 4.1",
    MODEL_ARCH.GRANITE,
    forms.describe_granite,
    _SILU,
    forms.adapt_llama,
    multipliers=lambda x: Multipliers(
        x.embedding_multiplier, x.residual_multiplier, 1 / x.logits_scaling
    ),
)

# By `model_type` in config.json.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, title="Mistral", tried=""),
    "qwen2": Family("Qwen 2 and 2.5", MODEL_ARCH.QWEN2, forms.describe_qwen2, _SILU),
    "qwen3": Family(
        "Qwen 3",
        MODEL_ARCH.QWEN3,
        forms.describe_qwen3,
        _SILU | {"attention_bias": (False,)},
        own_head_width=True,
    ),
    "gemma3_text": Family(
        "Gemma 3 270M and 1B",
        MODEL_ARCH.GEMMA3,
        forms.describe_gemma3,
        {
            "hidden_activation": _TANH_GELU,
            "attention_bias": (False,),
            "attn_logit_softcapping": (None,),
            "use_bidirectional_attention": (False, None),
        },
        forms.adapt_gemma3,
        multipliers=lambda config: Multipliers(embedding=config.hidden_size**0.5),
        own_head_width=True,
        llama_like=False,
    ),
    "gpt2": Family(
        "GPT-2",
        MODEL_ARCH.GPT2,
        forms.describe_gpt2,
        {
            "activation_function": _TANH_GELU,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
        forms.adapt_gpt2,
        sizes=lambda hidden, mlp: {"n_inner": mlp},
        llama_like=False,
        tried="GPT-2",
    ),
    "granite": _GRANITE,
    "granitemoehybrid": replace(
        _GRANITE,
        title="Granite 4.0, without Mamba layers or experts",
        renamed={
            "shared_mlp.input_linear": ("ffn_gate", "ffn_up"),
            "shared_mlp.output_linear": ("ffn_down",),
        },
        covers=_is_dense_granite,
        # transformers checks the sizes of the Mamba layers even where there are none.
        sizes=lambda hidden, mlp: {
            "shared_intermediate_size": mlp,
            "mamba_expand": 1,
            "mamba_n_heads": 1,
            "mamba_d_head": hidden,
        },
        tried="granite-4.0-350m",
    ),
    "lfm2": Family(
        "LFM2 and 2.5",
        MODEL_ARCH.LFM2,
        forms.describe_lfm2,
        {"conv_bias": (False,)},
        forms.adapt_lfm2,
        sizes=lambda hidden, mlp: {"intermediate_size": mlp, "block_auto_adjust_ff_dim": False},
    ),
    "smollm3": Family(
        "SmolLM3",
        MODEL_ARCH.SMOLLM3,
        forms.describe_smollm3,
        _SILU | {"attention_bias": (False,), "mlp_bias": (False,)},
        forms.adapt_llama,
    ),
    "phi3": Family(
        "Phi-3, Phi-3.5 and Phi-4",
        MODEL_ARCH.PHI3,
        forms.describe_phi3,
        _SILU,
        derive=_rope_tensors,
    ),
}


def family_of(config: Any) -> Family | None:
    family = FAMILIES.get(getattr(config, "model_type", ""))
    return family if family and family.covers(config) else None
