"""Tiny models of each architecture, and tiny tokenizers of each kind."""

import io
import json
import re
from pathlib import Path

import sentencepiece
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from cogexp.making.export.splitting import AWKWARD
from tests.tiny import CHATML, CORPUS

TEXT = CORPUS + "\n".join(AWKWARD)
GEMMA_TURNS = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>{{ message.role }}\n"
    "{{ message.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)
DECODER = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
GEMMA = DECODER | {
    "num_hidden_layers": 6,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 16,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    },
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.05,
    "logits_scaling": 0.5,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + at / 8 for at in range(24)],
    "long_factor": [9.0 + at for at in range(24)],
}
# name -> (model_type, config)
MODELS = {
    "llama": ("llama", DECODER | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", DECODER | {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama-linear": (
        "llama",
        DECODER | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    ),
    "mistral": ("mistral", DECODER | {"head_dim": 32, "sliding_window": 48}),
    "qwen2": ("qwen2", DECODER | {"rope_parameters": YARN}),
    "qwen3": ("qwen3", DECODER | {"head_dim": 128, "tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3-unusual": (
        "gemma3_text",
        GEMMA
        | {
            "num_hidden_layers": 2,
            "layer_types": ["full_attention", "sliding_attention"],
            "query_pre_attn_scalar": 128,
            "final_logit_softcapping": 2.0,
            "tie_word_embeddings": False,
        },
    ),
    "granite": ("granite", DECODER | GRANITE),
    "granite4": (
        "granitemoehybrid",
        DECODER
        | GRANITE
        | {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 256,
            "position_embedding_type": "rope",
            "mamba_n_heads": 8,
            "tie_word_embeddings": True,
        },
    ),
    "lfm2": (
        "lfm2",
        DECODER | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    ),
    "smollm3": ("smollm3", DECODER | {"num_hidden_layers": 4}),
    "phi3": (
        "phi3",
        DECODER | {"original_max_position_embeddings": 128, "rope_parameters": LONGROPE},
    ),
    "gpt2": ("gpt2", {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 96}),
}


def config_of(name, **changes):
    model_type, settings = MODELS.get(name, (name, DECODER))
    ids = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return AutoConfig.for_model(model_type, **json.loads(json.dumps(settings | ids | changes)))


def random_model(name, size, **changes):
    """With weights so large that attention is sharp, and no norm or bias at its neutral value."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config_of(name, vocab_size=size, **changes))
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.add_(0.3 * torch.randn_like(weight))
            else:
                weight.normal_(std=0.08)
    return model.eval()


def save(folder, model, tokenizer, **options):
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    if (pieces := Path(tokenizer.name_or_path) / "tokenizer.model").exists():
        (folder / pieces.name).write_bytes(pieces.read_bytes())
    return folder


def byte_level(*steps, ignore_merges=False):
    """BPE that is trained with no splitting at all, so that any wrong split changes its ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = to_bytes
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=800,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in steps]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", chat_template=CHATML
    )


def train_pieces(folder):
    """Writes tokenizer.model, with Llama 2's settings."""
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=proto,
        model_type="bpe",
        vocab_size=512,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_digits=True,
        control_symbols=["<start_of_turn>", "<end_of_turn>"],
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def from_pieces(folder, opening, template=GEMMA_TURNS):
    """As transformers converts tokenizer.model. `opening` says where the first space goes.

    "each" is Llama 2's tokenizer.json, "none" is Gemma's, and "first" is Mistral's.
    """
    spec = json.loads(AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
    steps = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    if opening in ("first", "always"):
        spec["pre_tokenizer"]["prepend_scheme"] = opening
    else:
        steps[:0] = [{"type": "Prepend", "prepend": "▁"}] if opening == "each" else []
        spec |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template,
        name_or_path=str(folder),
    )


def greedy_reply(model, tokenizer, chat, tokens=8):
    """From transformers. The model is first held to letters, so that any reply is valid text."""
    words = [id for id in range(len(tokenizer)) if re.fullmatch("[a-z]+", tokenizer.decode([id]))]
    with torch.no_grad():
        head = model.get_output_embeddings().weight
        head[[id for id in range(len(head)) if id not in words]] = 0
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    settings = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": tokens}
    return tokenizer.decode(model.generate(**ids, **settings)[0, -tokens:])
