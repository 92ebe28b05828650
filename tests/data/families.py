"""Small tokenizers with real chat templates, which the trl package ships."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

CHATML = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
LLAMA = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
GEMMA = ["<bos>", "<end_of_turn>", "<start_of_turn>", "<eos>"]
# BOS and the end of a turn come first.
SPECIAL = {
    **dict.fromkeys(["smollm2", "qwen2_5", "qwen3", "qwen3_thinking_2507", None], CHATML),
    **dict.fromkeys(["llama3", "llama3_2"], LLAMA),
    **dict.fromkeys(["gemma", "gemma3"], GEMMA),
    "phi3": ["<s>", "<|end|>", "<|user|>", "<|assistant|>", "<|endoftext|>"],
    "deepseek_r1_distill": ["<s>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"],
}
# No rule splits this text before it is merged, so tokens such as "\nThe" span a turn's start.
CORPUS = [
    f"{role}\n{text}"
    for role in ("assistant", "model", "user", "\n", "### Response:")
    for text in ("The answer", "Yes", "\nYes", " the", "The")
] * 3


def template(name):
    spec = find_spec("trl")
    if spec is None:
        pytest.skip("trl, which ships the chat templates, is not installed")
    return (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


@cache
def _core(special):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=list(special),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(CORPUS, trainer)
    if list(special) != CHATML:
        core.post_processor = processors.TemplateProcessing(
            single=f"{special[0]} $A", special_tokens=[(special[0], 0)]
        )
    return core.to_str()


def family_tokenizer(name):
    """With the named template, or with none. All but the ChatML ones add a BOS to every text."""
    special = SPECIAL[name]
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_core(tuple(special))),
        bos_token=special[0],
        eos_token="<eos>" if "<eos>" in special else special[1],
        chat_template=name and template(name),
    )


def sentencepiece_tokenizer(chat_template):
    """Like Llama 2's, it puts a space before every text. ":Y" is one token."""
    letters = [*"▁\n:.?", *map(chr, range(ord("A"), ord("z") + 1))]
    vocabulary = {token: index for index, token in enumerate(["<s>", "</s>", *letters, ":Y"])}
    core = Tokenizer(models.BPE(vocabulary, [(":", "Y")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )
