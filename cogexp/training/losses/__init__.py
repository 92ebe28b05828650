"""Ways to learn. A loss is a function of the forward pass's output, whichever pass gave it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from cogexp.data.examples import Example

# Takes log-probabilities [tokens, k] and which of the trained tokens they are for. Gives a sum.
OnLogProbs = Callable[[Tensor, slice], Tensor]


class Output(Protocol):
    """A model's predictions at the trained tokens of some rows, row after row."""

    labels: Tensor  # [trained]
    own_loss: Tensor | None  # the model's own mean, with whatever terms it adds

    def total(self, tokens: Tensor, loss: OnLogProbs, scale: float, whole: bool = False) -> Tensor:
        """`scale` times `loss` of the log-probabilities of `tokens` [trained, k], k different ones.

        It may be given a few trained tokens at a time, unless it needs them `whole`.
        """
        ...

    def log_probs(self) -> Iterator[Tensor]:
        """Over the whole vocabulary, a few trained tokens at a time, with no gradient."""
        ...


def count_trained(examples: Sequence[Example]) -> int:
    return sum(int(example.trained.sum()) for example in examples)


@dataclass(frozen=True)
class Loss:
    # (output, examples, scale) -> `scale` times the sum over the examples
    total: Callable[[Output, Sequence[Example], float], Tensor]
    count: Callable[[Sequence[Example]], int] = count_trained  # what a step's sum is divided by
    held_out: "Loss | None" = None  # another to watch on held-out examples
    allows_dropout: bool = True  # not where the model is held to its own earlier predictions
