"""Train a small language model, ship it as a GGUF file, and measure the file that ships."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cogexp.core.errors import CogexpError

if TYPE_CHECKING:
    from cogexp.api.datasets import create_instruction_dataset, prepare_dataset
    from cogexp.api.jobs import run
    from cogexp.api.loaded import ask, load
    from cogexp.api.tools import compare, diagnose, predict, preview, score
    from cogexp.api.trainer import CognitiveTrainer, CognitiveTrainingConfig, quick_train
    from cogexp.training.callbacks.cognitive import CognitiveStateCallback

__all__ = [
    "CogexpError",
    "CognitiveStateCallback",
    "CognitiveTrainer",
    "CognitiveTrainingConfig",
    "ask",
    "compare",
    "create_instruction_dataset",
    "diagnose",
    "load",
    "predict",
    "prepare_dataset",
    "preview",
    "quick_train",
    "run",
    "score",
]
_MODULES = (
    "api.loaded",
    "api.jobs",
    "api.tools",
    "api.datasets",
    "api.trainer",
    "training.callbacks.cognitive",
)


def __getattr__(name: str) -> Any:
    # The later modules load torch, which the command-line tools must not wait for.
    for module in _MODULES if name in __all__ else ():
        if found := getattr(import_module(f"cogexp.{module}"), name, None):
            return found
    raise AttributeError(f"module 'cogexp' has no attribute {name!r}")
