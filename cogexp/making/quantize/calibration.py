"""The tokens on which a method studies the model, and the importance matrix that they give.

The quantizer rounds most carefully the weights that meet large inputs.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from cogexp.core import console
from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.errors import DataError, LlamaError
from cogexp.core.store import Entry, Store, fingerprint
from cogexp.data.examples import Example, Split
from cogexp.runtime.llama.activations import SquaredInputs, sum_squared_inputs
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.files import GgufFile
from cogexp.runtime.llama.header import Header, read_header
from cogexp.runtime.llama.jobs import Runtime, llama_version
from cogexp.runtime.llama.quantizer import Importance

_LONGEST_CONTEXT = 4096

VERSION = 1
IMATRIX_FILE = "imatrix.gguf"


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


def importance_matrix(
    reference: GgufFile, calibration: Split | None, cfg: QuantizingConfig, store: Store
) -> Entry:
    """A folder with IMATRIX_FILE, which every level of one model shares."""
    sequences = calibration_sample(calibration, cfg.calibration_tokens, read_header(reference.path))
    sample = fingerprint(sequences)

    def make(folder: Path) -> None:
        tokens = sum(map(len, sequences))
        runtime = replace(runtime_of(cfg), context=max(map(len, sequences)))
        with console.progress("Importance matrix", tokens, "token") as bar:
            found = run_in_child(
                sum_squared_inputs,
                reference.path,
                sequences,
                runtime,
                doing="computing the importance matrix",
                on_progress=bar.update,
            )
        write_imatrix(folder / IMATRIX_FILE, found, sample, len(sequences), tokens)
        console.say(f"Computed the importance matrix on {tokens:,} calibration tokens.")

    inputs = {
        "version": VERSION,
        "reference": reference.key,
        "sample": sample,
        "llama.cpp": llama_version(),
    }
    return store.get("imatrix", inputs, make, "the importance matrix")


def write_imatrix(
    path: Path, found: dict[str, SquaredInputs], sample: str, sequences: int, tokens: int
) -> None:
    """In the form that `llama-imatrix` writes."""
    with closing(gguf.GGUFWriter(path, "")) as writer:
        writer.add_type(gguf.GGUFType.IMATRIX)
        writer.add_array("imatrix.datasets", [f"cogexp calibration sample {sample}"])
        writer.add_uint32("imatrix.chunk_count", sequences)
        writer.add_uint32("imatrix.chunk_size", tokens // sequences)
        for name, squares in sorted(found.items()):
            if not np.isfinite(squares.sums).all():
                raise LlamaError(
                    f"The inputs of {name} overflow on the calibration data. "
                    "Pass gguf_eval.reference=BF16."
                )
            writer.add_tensor(f"{name}.in_sum2", squares.sums.astype(np.float32))
            writer.add_tensor(f"{name}.counts", squares.counts.astype(np.float32)[:, None])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def read_imatrix(path: Path) -> Importance:
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    importance = {}
    for name in tensors:
        if name.endswith(".in_sum2"):
            weight = name.removesuffix(".in_sum2")
            counts = tensors[f"{weight}.counts"].reshape(-1, 1)
            sums = tensors[name].reshape(len(counts), -1)
            # An expert that no token reached has all its inputs count alike.
            means = np.where(counts > 0, sums / np.maximum(counts, 1), 1)
            importance[weight] = means.astype(np.float32).ravel()
    return importance
