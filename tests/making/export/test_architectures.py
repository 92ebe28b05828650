import numpy as np
import pytest
import torch

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.errors import ExportError
from cogexp.making.export.splitting import read_logits
from cogexp.making.export.stage import check_exportable
from cogexp.models.families import FAMILIES
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.header import read_header
from tests.making.export.models import LLAMA3_ROPE, MODELS, YARN, config_of, random_model, save


def test_every_architecture_has_a_tiny_model():
    assert {model_type for model_type, _ in MODELS.values()} == set(FAMILIES)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_logits_of_transformers(name, tokenizer, tmp_path, exported):
    model = random_model(name, len(tokenizer))
    path = exported(save(tmp_path / name, model, tokenizer))

    header = read_header(path)
    context = header.metadata[f"{header.architecture}.context_length"]
    assert context == {"mistral": 48, "gpt2": 96, "phi3": 128}.get(name, 256)
    ids = np.random.RandomState(0).randint(len(tokenizer), size=context).tolist()
    with torch.no_grad():
        wanted = model(torch.tensor([ids])).logits[0].numpy()
    got = run_in_child(read_logits, path, ids)
    assert np.abs(got - wanted).max() < 0.03 * wanted.std()


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_real_models_pass_verification(name, hub_model, exported):
    metadata = read_header(exported(hub_model(name))).metadata
    assert metadata["tokenizer.ggml.pre"] == ("gpt-2" if "gpt2" in name else "smollm")
    assert "tokenizer.chat_template" not in metadata


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("smollm3", {"no_rope_layer_interval": 2}, "every fourth layer"),
        ("lfm2", {"conv_bias": True}, "conv_bias=True"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_cannot_be_written_is_refused_before_training(name, changes, cause, tokenizer):
    with pytest.raises(ExportError, match=f"{cause}.*gguf_eval=none"):
        check_exportable(config_of(name, **changes), tokenizer, QuantizingConfig())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("olmo2", {}),
        ("granite4", {"layer_types": ["mamba", "attention"]}),
        ("granite4", {"num_local_experts": 4, "num_experts_per_tok": 2}),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 16}}),
        ("qwen3", {"rope_parameters": LLAMA3_ROPE}),
    ],
)
def test_what_no_family_describes_is_left_to_the_converter(name, changes, tokenizer):
    assert not check_exportable(config_of(name, **changes), tokenizer, QuantizingConfig())


def test_phi_3_keeps_the_trained_rope_under_a_large_context(tokenizer, tmp_path, exported):
    model = random_model("phi3", len(tokenizer))
    path = exported(save(tmp_path / "phi3", model, tokenizer))
    ids = list(range(40, 80))
    with torch.no_grad():
        wanted = model(torch.tensor([ids])).logits[0].numpy()
    # Only the first rows count: the others make the context larger than the short factors' length.
    got = run_in_child(read_logits, path, ids * 8)[: len(ids)]
    assert np.abs(got - wanted).max() < 0.03 * wanted.std()


def test_a_module_of_the_users_own_is_refused(tokenizer):
    with pytest.raises(ExportError, match="gguf_eval=none"):
        check_exportable(None, tokenizer, QuantizingConfig())
