"""Each check is shown to fail, on an export that is broken on purpose."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cogexp.making.export import stage
from cogexp.making.export.verify import Mismatch, logit_error, reference_logits
from cogexp.models.families import FAMILIES
from tests.making.export.models import random_model, save


def with_vocabulary(monkeypatch, change):
    real = stage._vocabulary
    monkeypatch.setattr(stage, "_vocabulary", lambda *args: change(real(*args)))


def with_architecture(monkeypatch, **changes):
    entry = replace(FAMILIES["llama"], **changes)
    monkeypatch.setitem(FAMILIES, "llama", entry)


def changed(**changes):
    return lambda patch: with_vocabulary(patch, lambda found: replace(found, **changes))


def lost_merges(patch):
    with_vocabulary(patch, lambda found: replace(found, merges=found.merges[:-1]))


def no_end_of_turn(patch):
    with_vocabulary(patch, lambda found: replace(found, roles={"bos": 0, "eos": 2}))


def huge_norms(name, tensor, config):
    return tensor * 1e38 if name == "output_norm.weight" else tensor


FAULTS = {
    "another pre-tokenizer": (
        changed(splitting={"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen2"}),
        "token ids",
    ),
    "one merge lost": (lost_merges, "token ids"),
    "a BOS too many": (changed(adds_bos=True), "BOS token"),
    "no end of turn": (no_end_of_turn, "end-of-turn token"),
    "no template": (changed(chat_template=None), "chat template"),
    "another template": (changed(chat_template="{{ messages[0].content }}"), "chat template"),
    "rows not permuted": (
        lambda patch: with_architecture(patch, adapt=lambda name, tensor, config: tensor),
        "logits",
    ),
    "norms that overflow": (lambda patch: with_architecture(patch, adapt=huge_norms), "logits"),
    "rope scaling dropped": (
        lambda patch: with_architecture(patch, derive=lambda config: {}),
        "logits",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_export_fails_and_says_where(fault, tokenizer, tmp_path, exported, monkeypatch):
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|over|>"]})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<|over|>")
    folder = save(tmp_path / "model", random_model("llama3", len(tokenizer)), tokenizer)
    spoil, check = FAULTS[fault]
    spoil(monkeypatch)

    with pytest.raises(Mismatch, match=f"in its {check}:"):
        exported(folder)
    assert not list(tmp_path.rglob("*.gguf"))


def test_a_model_that_magnifies_rounding_is_no_false_alarm(tokenizer, tmp_path, exported, capsys):
    model = random_model("llama", len(tokenizer))
    for layer in model.model.layers:
        layer.input_layernorm.weight.data *= 12
    assert exported(save(tmp_path / "model", model, tokenizer)).exists()
    assert "unusually sensitive" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama3", "gemma3"])
def test_the_reference_is_fp32_whatever_the_weights(name, tokenizer, tmp_path):
    settings = {"hidden_size": 160}  # bf16 cannot hold its root, by which Gemma scales
    model = random_model(name, len(tokenizer), **settings).bfloat16()
    folder = save(tmp_path, model, tokenizer)
    plain = type(model).from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        wanted = plain(torch.arange(40)[None]).logits[0].numpy()
    np.testing.assert_allclose(reference_logits(folder, list(range(40))), wanted, atol=1e-4)


def test_the_reference_trusts_the_weights_type_over_the_configs(tokenizer, tmp_path):
    model = random_model("llama", len(tokenizer))
    before = reference_logits(save(tmp_path, model, tokenizer), [5, 6, 7])
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    np.testing.assert_array_equal(reference_logits(tmp_path, [5, 6, 7]), before)


def test_logit_error_by_hand():
    wanted = np.array([[-10.0, 10.0]], np.float32)
    assert logit_error(wanted, wanted + 7) == 0
    assert logit_error(wanted, np.array([[-11.0, 11.0]], np.float32)) == pytest.approx(0.1)
