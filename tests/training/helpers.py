import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cogexp.core.config.training import OptimizerConfig, TrainerConfig
from cogexp.data.examples import Example
from cogexp.models.compute.device import choose_hardware
from cogexp.training.checkpoints import Checkpoints
from cogexp.training.loop import Callback, Loop, Progress, ShuffledBatches
from cogexp.training.setup import build_learner, prepare_objective
from tests.making.export.models import GRANITE, LONGROPE

VOCABULARY = 97
CPU = torch.device("cpu")
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": _SIZES | {"tie_word_embeddings": True},
    "mistral": _SIZES | {"sliding_window": 9},
    "qwen2": _SIZES | _MIXED | {"use_sliding_window": True},
    "qwen3": _SIZES,
    "gemma3_text": _SIZES | _MIXED | {"query_pre_attn_scalar": 5},
    "granitemoehybrid": _SIZES
    | GRANITE
    | {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 48,
        "position_embedding_type": "rope",
        "mamba_n_heads": 8,
    },
    "lfm2": _SIZES
    | {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_multiple_of": 16,
    },
    "smollm3": _SIZES | {"no_rope_layer_interval": 2},
    "phi3": _SIZES
    | {
        "max_position_embeddings": 1024,
        "original_max_position_embeddings": 512,
        "rope_parameters": LONGROPE | {"short_factor": [1.0, 2.0, 3.0], "long_factor": [9.0] * 3},
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
}


def random_model(family="llama", **overrides):
    """Weights large enough, and norms noisy enough, that a slip in any of them shows."""
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(family, **tokens | FAMILIES.get(family, _SIZES) | overrides)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.15 * torch.randn_like(weight))
    return model.eval()


def random_examples(seed, count=7, shared=False, longest=90):
    """With `shared`, each example starts with a part of an earlier one, or all of it."""
    random = np.random.RandomState(seed)
    examples = []
    for number in range(count):
        ids = random.randint(0, VOCABULARY, random.randint(2, longest))
        if shared and examples and random.rand() < 0.8:
            earlier = examples[random.randint(len(examples))].ids
            whole = random.rand() < 0.2
            ids = earlier if whole else [*earlier[: random.randint(len(earlier) + 1)], *ids]
        trained = random.rand(len(ids)) < random.choice([0.1, 0.5, 1.0])
        trained[random.randint(1, len(ids))], trained[0] = True, False
        examples.append(Example(np.array(ids, np.int32), trained, f"data.jsonl, line {number + 1}"))
    return examples


def reference_loss(model, examples):
    """The mean loss over trained tokens by transformers alone, one example at a time."""
    total = 0
    for example in examples:
        ids = torch.tensor(example.ids, dtype=torch.long)[None]
        labels = ids.masked_fill(~torch.tensor(example.trained), -100)
        total = total + model(input_ids=ids, labels=labels).loss * int(example.trained.sum())
    return total / sum(int(example.trained.sum()) for example in examples)


def make_loop(
    model, examples, folder, steps=6, callbacks=(), precision="fp32", optimizer=None, **trainer
):
    cfg = TrainerConfig(**{"global_batch_size": 3, "save_steps": 0} | trainer)
    hardware = choose_hardware(trainer.get("device", "cpu"), precision)
    longest = max(len(example.ids) for example in examples)
    objective = prepare_objective(model, cfg, hardware, examples, longest)
    optimizer = optimizer or OptimizerConfig(lr=3e-3, schedule="constant", warmup_steps=0)
    learner = build_learner(objective, cfg, hardware, optimizer, steps)
    batches = ShuffledBatches(examples, cfg.global_batch_size, seed=0)
    checkpoints = Checkpoints(folder / "checkpoints", cfg.keep_checkpoints)
    return Loop(learner, batches, steps, checkpoints, list(callbacks), Progress(seed=0))


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, loop, metrics):
        if loop.progress.step == self.step:
            self.action(loop)
