"""The importance matrix: how large each input of each weight matrix is on real data.

The quantizer rounds most carefully the weights that meet large inputs.
"""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from cogexp import console
from cogexp.config.quantizing import QuantizingConfig
from cogexp.data.examples import Split
from cogexp.errors import LlamaError
from cogexp.llama.activations import SquaredInputs, sum_squared_inputs
from cogexp.llama.child import run_in_child
from cogexp.llama.files import GgufFile
from cogexp.llama.header import read_header
from cogexp.llama.quantizer import Importance
from cogexp.llama.runtime import llama_version
from cogexp.quantize.calibration import calibration_sample, runtime_of
from cogexp.store import Entry, Store, fingerprint

VERSION = 1
IMATRIX_FILE = "imatrix.gguf"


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
