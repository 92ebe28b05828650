"""What ships is the model that was trained, by every way in."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.errors import ExportError
from cogexp.core.results import read_examples
from cogexp.core.store import Store
from cogexp.making.export.stage import export
from cogexp.models.logits import Witness
from tests.tiny import tiny_tokenizer

ONLY_F16 = "gguf_eval.quant=[]"


@pytest.mark.parametrize("end", ["lm_head", "embed_tokens"])
def test_an_adapter_on_one_end_of_tied_weights_leaves_the_other_alone(launch, end):
    lora = "model.lora_rank=8", f"model.lora_targets=[q_proj,{end}]", "optimizer.lr=1e-2"
    result = launch(ONLY_F16, *lora, "trainer.max_steps=8").result
    assert result["quants"][0]["eval_loss"] == pytest.approx(result["train"]["eval_loss"], rel=2e-3)


def test_a_saved_model_that_differs_from_the_trained_one_is_not_shipped(tiny_llama, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight.mul_(3)
    Witness.of(model, range(3, 40), "bf16").save(witness := tmp_path / "witness.npz")
    with pytest.raises(ExportError, match="that training ended with"):
        export(tiny_llama, "key", QuantizingConfig(), Store(tmp_path), witness=witness)


@pytest.mark.parametrize("beside_weights", [False, True])
def test_an_adapter_as_the_model_is_merged_into_its_base(launch, beside_weights):
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(launch.model), config)
    if beside_weights:
        shutil.copytree(launch.model, launch.root / "adapter")
    adapted.save_pretrained(launch.root / "adapter")
    run = launch(ONLY_F16, "model.name=adapter", "trainer.max_steps=0")
    shipped, ids = (
        AutoModelForCausalLM.from_pretrained(run.folder / "model"),
        torch.arange(20)[None],
    )
    torch.testing.assert_close(shipped(ids).logits, adapted(ids).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_whose_base_is_gone_is_named_with_the_remedy(launch):
    (launch.root / "adapter").mkdir()
    (launch.root / "adapter/adapter_config.json").write_text(
        '{"base_model_name_or_path": "/no/a/b"}'
    )
    assert "Set base_model_name_or_path" in launch("model.name=adapter", code=1).output


def test_lora_teaches_turn_tokens_that_the_base_never_learnt(launch):
    base = shutil.copytree(launch.model, launch.root / "base")
    weights = load_file(launch.model / "model.safetensors")
    weights["model.embed_tokens.weight"][1:3] = 0
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    (base / "generation_config.json").write_text('{"eos_token_id": 0}')
    lora = "model.lora_rank=16", "trainer.max_steps=60", "optimizer.lr=3e-3"
    run = launch(ONLY_F16, "model.name=base", *lora)
    assert "never learnt <|im_start|>, <|im_end|>" in run.output
    replies = [line.reply for line in read_examples(run.folder) if line.level == "F16"]
    assert replies and all(reply.startswith("It is") and len(reply) < 12 for reply in replies)
    ends = json.loads((run.folder / "model/generation_config.json").read_text())["eos_token_id"]
    assert tiny_tokenizer().convert_tokens_to_ids("<|im_end|>") in ends
