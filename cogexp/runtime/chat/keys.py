"""What stands for a tokenizer among the inputs of a stage."""

from copy import deepcopy
from typing import Any

from cogexp.core.store import fingerprint


def tokenizer_key(tokenizer: Any) -> str:
    """Changes with its tokens, rules, special tokens and chat template, and with nothing else."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    if core and (core.truncation or core.padding):  # the last call leaves these behind
        core = deepcopy(core)
        core.no_truncation()
        core.no_padding()
    return fingerprint(
        [
            core.to_str() if core else tokenizer.get_vocab(),
            tokenizer.chat_template,
            {name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        ]
    )
