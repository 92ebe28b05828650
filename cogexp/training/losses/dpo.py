"""Direct preference optimization (DPO)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cogexp.data.examples import Example
from cogexp.training.losses import Loss, Output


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
