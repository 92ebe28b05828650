"""Writing a model folder: the one place where training and the GGUF side meet."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_model as save_weights

from cogexp.runtime.chat.probe import end_of_turn


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """A transformers model opens with `from_pretrained`; any other with safetensors."""
    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer is not None and getattr(model, "generation_config", None):
        settings = model.generation_config
        settings.eos_token_id = _with_ends(settings.eos_token_id, tokenizer)
    if hasattr(model, "peft_config"):
        # Left to decide this, peft asks the Hub. Trained embeddings are in the adapter anyway.
        model.save_pretrained(folder, save_embedding_layers=False)
    elif hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:
        save_weights(model, str(folder / "model.safetensors"))
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _with_ends(named: int | list[int] | None, tokenizer: Any) -> int | list[int] | None:
    """A base model names only the end of a text, and transformers would generate past a turn's."""
    listed = named if isinstance(named, list) else [named]
    ends = dict.fromkeys([*listed, tokenizer.eos_token_id, end_of_turn(tokenizer)])
    known = [token for token in ends if token is not None]
    return named if known in (listed, []) else known
