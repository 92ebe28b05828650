"""The tokens on which a quantization method studies the model."""

import numpy as np

from cogexp.data.examples import Split
from cogexp.errors import DataError


def calibration_sample(split: Split | None, tokens: int, context: int) -> list[list[int]]:
    """At most `tokens` tokens, as sequences that fit `context`, from examples all over `split`.

    The order is fixed, so a larger sample holds every smaller one.
    """
    if split is None or len(split.examples) == 0:
        raise DataError(
            "There is no training data to calibrate on. Name a file of text or chats like those "
            "that the model will see in gguf_eval.calibration, or pass gguf_eval.method=plain."
        )
    sequences = []
    for index in np.random.RandomState(0).permutation(len(split.examples)):
        ids = split.examples[int(index)].ids[:tokens].tolist()
        sequences += [ids[start : start + context] for start in range(0, len(ids), context)]
        tokens -= len(ids)
        if tokens == 0:
            break
    return sequences
