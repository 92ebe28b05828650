"""Ways to learn: SFT, DPO, GRPO and distillation. A loss is a function of a pass's output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from cogexp.data.examples import Example

# Takes log-probabilities [tokens, k] and which of the trained tokens they are for. Gives a sum.
OnLogProbs = Callable[[Tensor, slice], Tensor]

_LEAST_REST = 1e-5  # fp32 cannot tell what less than this is left of 1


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
    adds_to_it: Callable[[Example], bool] = lambda example: True  # others need no pass


def _total(output: Output, examples: Sequence[Example], scale: float) -> Tensor:
    if output.own_loss is not None:
        return output.own_loss * (count_trained(examples) * scale)
    return output.total(output.labels[:, None], lambda log_probs, _: -log_probs.sum(), scale)


SFT = Loss(_total)


def margins(log_probs: Tensor, examples: Sequence[Example]) -> Tensor:
    """For each pair, log p(chosen) - log p(rejected), from those of the trained tokens."""
    lengths = [int(row.trained.sum()) for example in examples for row in example.rows]
    sums = torch.stack([part.sum() for part in log_probs.split(lengths)])
    return sums[0::2] - sums[1::2]


def dpo(beta: float) -> Loss:
    def total(output: Output, examples: Sequence[Example], scale: float) -> Tensor:
        def loss(log_probs: Tensor, _: slice) -> Tensor:
            reference = log_probs.new_tensor([example.reference for example in examples])
            gained = margins(log_probs[:, 0], examples) - reference
            return -torch.nn.functional.logsigmoid(beta * gained).sum()

        return output.total(output.labels[:, None], loss, scale, whole=True)

    return Loss(total, count=len, allows_dropout=False)


def _weighed_by_advantage(output: Output, examples: Sequence[Example], scale: float) -> Tensor:
    each = [np.full(example.trained.sum(), example.advantage, np.float32) for example in examples]
    advantages = torch.from_numpy(np.concatenate(each)).to(output.labels.device)

    def loss(log_probs: Tensor, rows: slice) -> Tensor:
        # These very weights sampled the replies, so PPO's ratio is 1, and its clip never binds.
        ratio = (log_probs - log_probs.detach()).exp()
        return -(ratio[:, 0] * advantages[rows]).sum()

    return output.total(output.labels[:, None], loss, scale)


GRPO = Loss(_weighed_by_advantage, allows_dropout=False, adds_to_it=lambda x: x.advantage != 0)


def divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """KL(teacher ‖ student) for each row of log-probabilities, with all other tokens as one more.

    Unlike a renormalized top k, it is least where the student equals the teacher.
    """
    theirs, ours = ((1 - x.exp().sum(-1)).clamp(min=_LEAST_REST) for x in (teacher, student))
    return (teacher.exp() * (teacher - student)).sum(-1) + theirs * (theirs / ours).log()


def distill(teacher_weight: float) -> Loss:
    """The rest of the weight goes to the cross-entropy of the row's own tokens."""

    def total(output: Output, examples: Sequence[Example], scale: float) -> Tensor:
        tops = [example.teacher for example in examples if example.teacher]
        ids, teacher = (
            torch.from_numpy(np.concatenate(parts)).to(output.labels.device)
            for parts in ([top.ids for top in tops], [top.log_probs for top in tops])
        )

        def loss(student: Tensor, rows: slice) -> Tensor:
            taught = divergence(teacher[rows], student).sum()
            return teacher_weight * taught - (1 - teacher_weight) * student[:, 0].sum()

        return output.total(ids.long(), loss, scale)

    return Loss(total, held_out=SFT, allows_dropout=teacher_weight < 1)
