"""Knowledge distillation from a teacher's top-k log-probabilities."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cogexp.data.examples import Example
from cogexp.training.losses import Loss, Output
from cogexp.training.losses.sft import SFT

_LEAST_REST = 1e-5  # fp32 cannot tell what less than this is left of 1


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
