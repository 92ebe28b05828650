"""Take a tiny random model of each architecture through training, export, quantizing and scoring.

python scripts/check_architectures.py [NAME…] [--keep FOLDER]

No converter is named. Each file must also get through the doctor, and reply to
many rows at once as it does to each alone.
"""

import argparse
import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import cogexp
from cogexp.models.tokenizer import train_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
WORDS = "red green blue one two three cat dog bird north south east".split()  # noqa: SIM905
ROWS = [
    {"prompt": f"Say the first: {a} {b} {c}", "completion": f"{a} {a}"}
    for a in WORDS
    for b in WORDS[:4]
    for c in WORDS[4:8]
]
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    **{f"linear_num_{kind}_heads": 2 * (1 + (kind == "value")) for kind in ("key", "value")},
    **{f"linear_{kind}_head_dim": 64 for kind in ("key", "value")},
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16}
GEMMA4 = SLIDING | {"head_dim": 64, "global_head_dim": 128, "hidden_size_per_layer_input": 32}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "depth": 1}
MODELS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "smollm3": {"num_hidden_layers": 4},
    "phi3": {},
    "granite": {"logits_scaling": 2.0, "residual_multiplier": 0.5},
    "granitemoehybrid": MAMBA
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 256,
        "position_embedding_type": "nope",
    },
    "qwen3_5_text": LINEAR,
    "qwen3_5": {"text_config": LINEAR, "vision_config": VISION | {"out_hidden_size": 256}},
    "qwen3_moe": EXPERTS | {"head_dim": 64, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4},
    "gemma2": {"head_dim": 64, "query_pre_attn_scalar": 64},
    "gemma3": {
        "text_config": {"head_dim": 64, "query_pre_attn_scalar": 64},
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
        },
    },
    "gemma4_text": GEMMA4,
    "gemma4": {"text_config": GEMMA4},
    "olmo2": {},
    "olmo3": {"num_hidden_layers": 4, "sliding_window": 16},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 512, "head_dim": 64},
    "mamba2": {
        "intermediate_size": 512,
        "num_heads": 8,
        "state_size": 16,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "gpt_neox": {},
    "starcoder2": {},
}


def save_model(name: str, folder: Path) -> None:
    tokenizer = train_tokenizer((" ".join(row.values()) for row in ROWS), 320)
    tokenizer.chat_template = TEMPLATE
    size = len(tokenizer) + -len(tokenizer) % 16
    text = SIZES | {
        "vocab_size": size,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": size - 1,
    }
    if name.startswith("gemma4"):
        text["vocab_size_per_layer_input"] = size
    own = MODELS[name]
    settings = (
        own | {"text_config": text | own["text_config"]} if "text_config" in own else text | own
    )
    config = AutoConfig.for_model(name, **settings)
    torch.manual_seed(0)
    if "text_config" in own:  # as such a model is published: with its other towers
        from transformers import AutoModelForImageTextToText

        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def check(name: str, extra: list[str]) -> str:
    save_model(name, Path(name))
    result = cogexp.run(
        *(f"model.name={name}", f"hydra.run.dir=run-{name}", "logger=none", "precision=fp32"),
        *("trainer.max_steps=40", "optimizer.lr=2e-3", "gguf_eval.quant=Q4_K_M"),
        *("gguf_eval.method=tuned", "gguf_eval.tuning_tokens=1024", *extra),
        data=[row for at, row in enumerate(ROWS) if at % 5],
        eval_data=ROWS[::5],
    )
    reference, small = result.quants
    path = result.folder / reference.path
    assert result.train and result.train.eval_loss and reference.eval_loss
    if abs(reference.eval_loss - result.train.eval_loss) > 0.01 + 0.02 * reference.eval_loss:
        raise ValueError(
            f"loss {reference.eval_loss} in llama.cpp, {result.train.eval_loss} in torch"
        )
    lines = map(json.loads, (result.folder / "examples.jsonl").read_text().splitlines())
    scored = {
        x["prompt"]: x["reply"] for x in lines if x["level"] == reference.level and x["ended"]
    }
    prompts = list(scored)
    if cogexp.predict(path, [{"prompt": x} for x in prompts]) != list(scored.values()):
        raise ValueError("predict and scoring give different replies")
    if [cogexp.ask(path, x) for x in prompts[-3:]] != list(scored.values())[-3:]:
        raise ValueError("a reply alone differs from that in a batch")
    causes = [x["cause"] for x in cogexp.diagnose(result.folder / small.path, path)["findings"]]
    return (
        f"loss {reference.eval_loss:.3f}, {small.method} KL {small.kld:.5f}, "
        f"{len(prompts)} replies agree; doctor: {', '.join(causes) or 'healthy'}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--keep", type=Path, help="work in this folder, and leave it")
    parser.add_argument("--lora", action="store_true", help="train an adapter")
    options = parser.parse_args()
    outcomes, failed = {}, False
    with tempfile.TemporaryDirectory() as temporary, chdir(options.keep or temporary):
        for name in options.names or MODELS:
            try:
                outcomes[name] = check(name, ["model.lora_rank=8"] * options.lora)
            except (cogexp.CogexpError, ValueError) as error:
                outcomes[name], failed = f"FAILED: {error}", True
    for name, outcome in outcomes.items():
        print(f"{name:18}{outcome}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
