"""Writing a model folder: the one place where training and the GGUF side meet."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_model as save_weights


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """A transformers model opens with `from_pretrained`; any other with safetensors."""
    folder.mkdir(parents=True, exist_ok=True)
    if hasattr(model, "peft_config"):
        # Left to decide this, peft asks the Hub. Trained embeddings are in the adapter anyway.
        model.save_pretrained(folder, save_embedding_layers=False)
    elif hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
    else:
        save_weights(model, str(folder / "model.safetensors"))
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
