"""The tokens on which a quantization method studies the model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from cogexp import console
from cogexp.config.quantizing import QuantizingConfig
from cogexp.data.examples import Example, Split
from cogexp.errors import DataError
from cogexp.llama.header import Header
from cogexp.llama.runtime import Runtime
from cogexp.store import fingerprint

_LONGEST_CONTEXT = 4096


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


def shuffled_examples(split: Split | None, header: Header) -> Iterator[Example]:
    """Examples from all over `split`, cut to the context of the model in `header`.

    The order is fixed, so a larger sample holds every smaller one.
    """
    if split is None or len(split.examples) == 0:
        raise DataError(
            "There is no training data to calibrate on. Name a file of text or chats like those "
            "that the model will see in gguf_eval.calibration, or pass gguf_eval.method=plain."
        )
    context = header.metadata.get(f"{header.architecture}.context_length", _LONGEST_CONTEXT)
    context = min(context, _LONGEST_CONTEXT)
    for index in np.random.RandomState(0).permutation(len(split.examples)):
        example = split.examples[int(index)]
        if (top := example.ids.max()) >= len(header.metadata["tokenizer.ggml.tokens"]):
            raise DataError(
                f"The calibration data holds the token id {top}, which the model lacks."
            )
        for start in range(0, len(example.ids), context):
            piece = slice(start, start + context)
            ids, trained = example.ids[piece], example.trained[piece]
            yield Example(ids, trained & (np.arange(len(ids)) > 0))


def calibration_sample(split: Split | None, tokens: int, header: Header) -> list[list[int]]:
    """At most `tokens` tokens."""
    sequences = []
    for example in shuffled_examples(split, header):
        sequences.append(example.ids[:tokens].tolist())
        tokens -= len(sequences[-1])
        if tokens == 0:
            break
    return sequences


def runtime_of(cfg: QuantizingConfig) -> Runtime:
    """The joined `gguf_eval` group also says where llama.cpp runs."""
    return Runtime(getattr(cfg, "threads", None), gpu_layers=getattr(cfg, "gpu_layers", "auto"))
