"""Supervised fine-tuning, and pre-training: the cross-entropy of the trained tokens."""

from collections.abc import Sequence

from torch import Tensor

from cogexp.data.examples import Example
from cogexp.training.losses import Loss, Output, count_trained


def _total(output: Output, examples: Sequence[Example], scale: float) -> Tensor:
    if output.own_loss is not None:
        return output.own_loss * (count_trained(examples) * scale)
    return output.total(output.labels[:, None], lambda log_probs, _: -log_probs.sum(), scale)


SFT = Loss(_total)
