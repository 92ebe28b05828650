from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cogexp.core.config.shipping import QuantizingConfig, ShrinkConfig
from cogexp.core.errors import ConfigError
from cogexp.core.store import Store
from cogexp.data.examples import Example
from cogexp.making.export.stage import export
from cogexp.making.prune.pruning import layers_to_keep, pruned, second_moments
from cogexp.making.prune.shapes import Shape, asked_for, ladder, shape_of, steps_to
from cogexp.models.compute.device import Hardware
from cogexp.models.families import MLP, family_of
from tests.making.export.models import config_of, random_model, save
from tests.tiny import tiny_tokenizer

CPU = Hardware(torch.device("cpu"), "fp32")
SIZE = len(tiny_tokenizer())
IDS = np.random.default_rng(0).integers(SIZE, size=(25, 40), dtype=np.int32)
ROWS = [Example(ids, np.arange(40) > 0) for ids in IDS[1:]]
UNSEEN = torch.from_numpy(IDS[:1]).long()
SMOL = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def cut(model, shape, layers=None):
    family = family_of(model.config)
    layers = layers or layers_to_keep(model, family, shape.layers, ROWS[:4], CPU)
    return pruned(model, family, shape, layers, second_moments(model, family, layers, ROWS, CPU))


@torch.no_grad()
def assert_same(first, second, atol=1e-3):
    torch.testing.assert_close(first(UNSEEN).logits, second(UNSEEN).logits, atol=atol, rtol=0)


@pytest.mark.parametrize(
    "name",
    ["llama", "qwen2", "qwen3", "gemma3", "gpt2", "granite4", "lfm2", "smollm3", "phi3"],
)
def test_every_family_is_cut_to_a_model_that_llama_cpp_verifies(name, tmp_path):
    model = random_model(name, SIZE)
    shape = Shape((shape_of(model.config).layers + 1) // 2, 128, 96)
    folder = save(tmp_path / "model", cut(model, shape), tiny_tokenizer())
    assert shape_of(AutoConfig.from_pretrained(folder)) == shape
    assert export(folder, name, QuantizingConfig(), Store(tmp_path / "store")).path.exists()


@pytest.mark.parametrize("name", ["llama", "gpt2", "granite4", "phi3"])
@torch.no_grad()
def test_units_that_add_nothing_go_and_change_nothing(name):
    model = random_model(name, SIZE)
    full = shape_of(model.config)
    for part in family_of(model.config).parts(model):
        if part.kind == MLP:
            weight = model.get_submodule(part.writer).weight
            (weight.T if name == "gpt2" else weight)[:, ::2] = 0
    assert_same(model, cut(model, replace(full, mlp=full.mlp // 2)))


@torch.no_grad()
def test_layers_that_add_nothing_go_wherever_they_are():
    model = random_model("qwen3", SIZE, num_hidden_layers=5)
    for layer in (model.model.layers[at] for at in (0, 2, 3)):
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    rows = [model.generate(torch.tensor([[n]]), max_new_tokens=12)[0].numpy() for n in range(3, 9)]
    rows = [Example(ids.astype(np.int32), np.arange(len(ids)) > 0) for ids in rows]
    assert layers_to_keep(model, family_of(model.config), 2, rows, CPU) == [1, 4]
    assert_same(model, cut(model, Shape(2, 256, 512), [1, 4]))


@pytest.mark.parametrize("tied", [True, False])
@torch.no_grad()
def test_a_model_that_lives_in_half_of_its_width_is_narrowed_without_loss(tied):
    model = random_model("mistral", SIZE, tie_word_embeddings=tied, rms_norm_eps=1e-12)
    basis = torch.linalg.qr(torch.randn(256, 128, generator=torch.Generator().manual_seed(0))).Q
    onto = basis @ basis.T
    for table in {model.lm_head.weight, model.model.embed_tokens.weight}:
        table.copy_(table @ onto)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.view(256, 4, -1)[:, [0, 1]] = 0  # two heads must go too
        for writer in (layer.self_attn.o_proj, layer.mlp.down_proj):
            writer.weight.copy_(onto @ writer.weight)
    assert_same(model, cut(model, Shape(2, 128, 512)), atol=5e-3)


def test_the_ladder_halves_the_weights_and_reaches_the_k_quant_widths():
    config = AutoConfig.for_model("llama", **SMOL)
    assert [str(shape) for shape in ladder(config)][:5] == [
        *("14x576x768", "6x576x768", "6x384x512", "6x256x512", "4x256x256")
    ]
    steps = list(map(str, steps_to(Shape(4, 576, 1024), config)))
    assert steps == ["14x576x1024", "4x576x1024"]


@pytest.mark.parametrize("hidden", [512, 288, 256])
def test_grouped_heads_fit_any_width(hidden):
    config = AutoConfig.for_model("llama", **SMOL | {"num_hidden_layers": 1, "vocab_size": SIZE})
    small = cut(AutoModelForCausalLM.from_config(config), Shape(1, hidden, 256))
    assert small(UNSEEN).logits.isfinite().all()
    assert small.config.num_attention_heads == hidden // 64


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("llama", {"layers": 3}, "more than the model's 2"),
        ("qwen2", {"hidden": 96}, "a multiple of 64"),
        ("llama", {"mlp": 100}, "a multiple of 32"),
        ("olmo2", {"layers": 1}, "olmo2 model cannot be shrunk"),
    ],
)
def test_a_shape_that_cannot_be_had_is_refused(name, keys, words):
    with pytest.raises(ConfigError, match=words):
        asked_for(ShrinkConfig(**keys), config_of(name))
