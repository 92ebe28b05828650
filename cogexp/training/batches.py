"""Which examples each step takes. The step's number alone decides, so a resume loses nothing."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from cogexp.data.examples import Example


class Batches(Protocol):
    steps_per_epoch: int

    def from_step(self, done: int) -> Iterator[list[Example]]:
        """Every step's examples after the first `done` steps, epoch after epoch."""
        ...


class ShuffledBatches:
    def __init__(self, examples: Sequence[Example], size: int, seed: int | None) -> None:
        """Without a `seed`, the examples keep their order. An epoch's last step may be short."""
        self.examples = examples
        self.size = size
        self.seed = seed
        self.steps_per_epoch = math.ceil(len(examples) / size)

    def from_step(self, done: int) -> Iterator[list[Example]]:
        epoch, step = divmod(done, self.steps_per_epoch)
        while True:
            order = np.arange(len(self.examples))
            if self.seed is not None:
                np.random.RandomState([self.seed, epoch]).shuffle(order)
            for start in range(step * self.size, len(order), self.size):
                yield [self.examples[int(index)] for index in order[start : start + self.size]]
            epoch, step = epoch + 1, 0
