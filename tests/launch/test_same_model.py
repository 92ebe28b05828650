"""What ships is the model that was trained, by every way in."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.config.training import ModelConfig
from cogexp.core.errors import ExportError
from cogexp.core.results import read_examples
from cogexp.core.store import Store
from cogexp.making.export.splitting import read_logits
from cogexp.making.export.stage import export
from cogexp.models.build import plan_model
from cogexp.models.parts import Witness, logit_error
from cogexp.runtime.llama.child import run_in_child
from tests.making.export.models import random_model, save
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


def in_nf4(folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)


def logits_of(model):
    """In training mode, since bitsandbytes otherwise takes kernels in bf16 on some processors."""
    return model.train()(torch.arange(20)[None]).logits[0].detach().numpy()


def test_qlora_ships_the_adapter_on_the_4_bit_weights_that_it_was_trained_on(launch):
    qlora = "model.lora_rank=8", "model.load_in_4bit=true", "optimizer.lr=1e-2", "precision=fp32"
    run = launch(ONLY_F16, *qlora, "data.system=Be brief.")
    wanted = logits_of(PeftModel.from_pretrained(in_nf4(launch.model), run.folder / "adapter"))
    original = AutoModelForCausalLM.from_pretrained(launch.model)
    on_original = logits_of(PeftModel.from_pretrained(original, run.folder / "adapter"))
    again = launch("gguf_eval=none", f"model.name={run.folder / 'adapter'}", "trainer.max_steps=0")

    assert "Be brief." in (again.folder / "model" / "chat_template.jinja").read_text()

    files, ids = run.folder / "gguf", list(range(20))
    for got in (
        *(
            logits_of(AutoModelForCausalLM.from_pretrained(x.folder / "model"))
            for x in (run, again)
        ),
        run_in_child(read_logits, files / "F16.gguf", ids),
        run_in_child(read_logits, files / "adapter-base.gguf", ids, files / "adapter.gguf"),
    ):
        assert logit_error(wanted, got) < min(0.003, logit_error(wanted, on_original) / 5)


@pytest.mark.parametrize("name", ["gpt2", "llama3"])
def test_an_adapter_on_a_base_published_in_4_bits_is_merged_into_those_values(name, tmp_path):
    tokenizer = tiny_tokenizer()
    still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    whole = save(tmp_path / "whole", random_model(name, len(tokenizer), **still), tokenizer)
    base = save(tmp_path / "base", in_nf4(whole), tokenizer)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(in_nf4(base), config)
    adapted.save_pretrained(tmp_path / "adapter")
    cfg = ModelConfig(name=str(tmp_path / "adapter"))
    merged = plan_model(cfg, 0, None, Store(tmp_path / "store")).build()
    assert logit_error(logits_of(adapted), logits_of(merged)) < 1e-3
