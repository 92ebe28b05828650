"""The random state of a step is a function of the seed and the step's number.

So a checkpoint holds all of it in two integers, and nothing that draws numbers between steps,
such as sampling, can change the training.
"""

import random

import numpy as np
import torch


def reseed(seed: int, *place: int) -> None:
    value = int(np.random.SeedSequence([seed, *place]).generate_state(1)[0])
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
