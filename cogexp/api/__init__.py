"""The Python API: the same loop as the command line's, for a model that you hold."""

from cogexp.api.datasets import create_instruction_dataset, prepare_dataset
from cogexp.api.trainer import CognitiveTrainer, CognitiveTrainingConfig, quick_train
from cogexp.training.callbacks.cognitive import CognitiveStateCallback

__all__ = [
    "CognitiveStateCallback",
    "CognitiveTrainer",
    "CognitiveTrainingConfig",
    "create_instruction_dataset",
    "prepare_dataset",
    "quick_train",
]
