"""Loading the tokenizer that a model was really trained with."""

from pathlib import Path
from typing import Any

from cogexp.errors import ModelError, first_line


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
