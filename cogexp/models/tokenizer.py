"""The tokenizer that a model was really trained with, or a new one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cogexp.core.errors import ModelError, first_line

_END = "<|endoftext|>"


def load_tokenizer(folder: Path) -> Any:
    """The folder's tokenizer.json as it is, with its special tokens and chat template.

    `AutoTokenizer` rebuilds some tokenizers from a recipe in transformers, which can split text
    differently from the file, and so from llama.cpp.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        if not (folder / "tokenizer.json").exists():
            if not any((folder / name).exists() for name in ("tokenizer.model", "vocab.json")):
                raise FileNotFoundError("it has no tokenizer.json")
            return AutoTokenizer.from_pretrained(folder)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        if tokenizer.eos_token is None:
            # Older models, GPT-2 among them, leave their special tokens to the tokenizer's class.
            named = AutoTokenizer.from_pretrained(folder).special_tokens_map
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **named)
    except Exception as error:  # the tokenizers library raises bare Exception for a damaged file
        raise ModelError(
            f"{folder}: cannot load the tokenizer: {first_line(error)}. "
            "Save it there with tokenizer.save_pretrained()."
        ) from error
    return tokenizer


def train_tokenizer(texts: Iterable[str], size: int) -> Any:
    """A byte-level BPE that splits text as GPT-2's does, which llama.cpp knows."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=_END, eos_token=_END)
