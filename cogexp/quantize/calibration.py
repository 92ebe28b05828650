"""The tokens on which a quantization method studies the model."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from cogexp import console
from cogexp.data.examples import Split
from cogexp.errors import DataError
from cogexp.store import fingerprint


def without_held_out(calibration: Split, held_out: Iterable[Split | None]) -> Split:
    """A calibration file less the rows that files are scored on, which would flatter them."""
    scored = {fingerprint(record) for split in held_out if split for record in split.records}
    leaks = np.array([fingerprint(record) in scored for record in calibration.records], bool)
    if not leaks.any():
        return calibration
    # A block of plain text runs on as far as the record in which the next block starts.
    starts = [int(record) for record in calibration.record_of]
    ends = [*starts[1:], len(leaks) - 1] if "text" in calibration.records[0] else starts
    kept = [i for i, start in enumerate(starts) if not leaks[start : ends[i] + 1].any()]
    if not kept:
        raise DataError(
            "gguf_eval.calibration holds nothing but held-out data, which is never calibrated "
            "on. Name another file, or leave the key out to use the training data."
        )
    console.say(f"Left {leaks.sum():,} held-out rows out of the calibration data.")
    return replace(
        calibration,
        examples=[calibration.examples[index] for index in kept],
        record_of=[starts[index] for index in kept],
        key=fingerprint([calibration.key, kept]),
    )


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
