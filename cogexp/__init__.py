"""Train a small language model, ship it as a GGUF file, and measure the file that ships."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cogexp.errors import CogexpError

if TYPE_CHECKING:
    from cogexp.api import (
        CognitiveStateCallback,
        CognitiveTrainer,
        CognitiveTrainingConfig,
        create_instruction_dataset,
        prepare_dataset,
        quick_train,
    )

__all__ = [
    "CogexpError",
    "CognitiveStateCallback",
    "CognitiveTrainer",
    "CognitiveTrainingConfig",
    "create_instruction_dataset",
    "prepare_dataset",
    "quick_train",
]


def __getattr__(name: str) -> Any:
    # The API loads torch, which the command-line tools must not wait for.
    if name in __all__:
        return getattr(import_module("cogexp.api"), name)
    raise AttributeError(f"module 'cogexp' has no attribute {name!r}")
