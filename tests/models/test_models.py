import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from cogexp.core.config.training import ModelConfig
from cogexp.core.errors import ConfigError, ModelError
from cogexp.core.store import Store
from cogexp.models.build import plan_model
from cogexp.models.lora import add_adapter, merge_adapter
from cogexp.models.memory import MemoryLanguageModel
from cogexp.models.parts import trainable
from cogexp.models.save import save_model
from cogexp.models.tokenizer import load_tokenizer
from tests.training.helpers import random_model


def build(**keys):
    return plan_model(ModelConfig(**keys), 0, None, None).build()


def test_the_tokenizer_is_the_file_also_after_saving(hub_model, tmp_path):
    folder, text = hub_model(weights=False), "Steps:\n\n1. Go"
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    load_tokenizer(folder).save_pretrained(tmp_path)
    assert load_tokenizer(folder)(text).input_ids == expected
    assert load_tokenizer(tmp_path)(text).input_ids == expected


def test_gpt2_has_its_end_token(hub_model):
    assert load_tokenizer(hub_model("openai-community/gpt2", weights=False)).eos_token_id == 50256


def _without_a_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "fewer")
    (folder / "fewer").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_without_a_tensor, "model.norm.weight"),
        (lambda folder: (folder / "model.safetensors").write_text("version"), "does not load"),
        (lambda folder: (folder / "model.safetensors").unlink(), "does not load"),
        (lambda folder: (folder / "config.json").write_text("{"), "config"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "cannot load the tokenizer"),
    ],
)
def test_a_broken_model_folder_is_refused(tiny_llama, tmp_path, damage, message):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    damage(folder)
    with pytest.raises(ModelError, match=message):
        build(name=str(folder))


def test_a_misspelt_config_value_is_not_ignored(tiny_llama):
    with pytest.raises(ConfigError, match=r"Did you mean model\.config\.hidden_size"):
        build(tokenizer=str(tiny_llama), config={"model_type": "llama", "hiden_size": 8})
    with pytest.raises(ConfigError, match="attention_dropout"):
        build(name=str(tiny_llama), config={"attention_dropot": 0.1})


@pytest.mark.parametrize("tokens", [[], [1, 2]])  # all rows are trained, or these
@pytest.mark.parametrize("tied", [True, False])
def test_trained_embeddings_and_head_survive_the_merge(tmp_path, tied, tokens):
    cfg = ModelConfig(name="any", lora_rank=2, lora_embeddings=not tokens)
    adapted = add_adapter(random_model(tie_word_embeddings=tied), cfg, tokens).eval()
    with torch.no_grad():
        for weight in trainable(adapted).values():
            weight.add_(0.1 * torch.randn_like(weight))
    save_model(adapted, None, tmp_path / "adapter")
    merged = merge_adapter(random_model(tie_word_embeddings=tied), tmp_path / "adapter", tmp_path)
    save_model(merged, None, tmp_path / "model")
    assert ("lm_head.weight" in load_file(tmp_path / "model" / "model.safetensors")) != tied
    ids = torch.arange(9)[None]
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(reloaded(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)


def test_lora_keeps_frozen_weights_in_16_bits_and_the_adapter_in_32():
    adapted = add_adapter(random_model().bfloat16(), ModelConfig(name="any", lora_rank=2))
    kinds = {(weight.requires_grad, weight.dtype) for weight in adapted.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}


def test_the_memory_model_remembers_the_past_and_cannot_see_the_future():
    def logits(*rows):
        torch.manual_seed(0)
        model = MemoryLanguageModel(20, width=16, write_rate=1.0)
        return [model(torch.tensor([row]))[0] for row in rows][-1]

    assert torch.equal(logits([1, 2, 3])[:2], logits([1, 2, 9])[:2])
    assert not torch.allclose(logits([4, 4, 4], [1, 2, 3]), logits([7, 8, 9], [1, 2, 3]))


def test_4_bit_weights_pass_on_the_gradient_of_their_values_also_after_evaluating(
    tiny_llama, tmp_path
):
    cfg = ModelConfig(name=str(tiny_llama), lora_rank=2, load_in_4bit=True)
    blueprint, ids = plan_model(cfg, 0, None, Store(tmp_path)), torch.arange(9)[None]
    gradients = []
    for model in (blueprint.build(), blueprint.build(quantized_on="cpu")):
        with torch.no_grad():
            model.eval()(ids)
        model.train()(ids, labels=ids).loss.backward()
        gradients.append(model.model.layers[0].input_layernorm.weight.grad)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
