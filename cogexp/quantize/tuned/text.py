"""The tokens that a model is tuned on: the user's, and general text that it writes itself."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cogexp import console
from cogexp.compute import packing
from cogexp.data.examples import Example, Split
from cogexp.files import read_json, write_json
from cogexp.llama.child import run_in_child
from cogexp.llama.files import GgufFile
from cogexp.llama.header import Header
from cogexp.llama.musing import muse
from cogexp.llama.quantizer import quantize_file
from cogexp.llama.runtime import Runtime, llama_version
from cogexp.quantize.calibration import shuffled_examples
from cogexp.store import Store

VERSION = 1
_PACK_TOKENS = 1024
_ROWS_FILE = "rows.json"


def own_packs(split: Split | None, tokens: int, header: Header) -> list[packing.Pack]:
    """About `tokens` tokens from all over `split`. A prefix that a pack shares counts once."""
    examples: list[Example] = []
    recent: deque[np.ndarray] = deque(maxlen=8)
    left = tokens
    for example in shuffled_examples(split, header):
        if not example.trained.any():
            continue
        ids = packing.inputs(example)
        left -= len(ids) - max((packing.shared_length(ids, old) for old in recent), default=0)
        examples.append(example)
        recent.append(ids)
        if left <= 0:
            break
    kept, left = [], tokens
    for pack in shuffled(packs_of(examples, tokens)):
        if left > 0:
            kept.append(pack)
            left -= len(pack.ids)
    return kept


def packs_of(examples: Sequence[Example], tokens: int) -> list[packing.Pack]:
    # A small sample still needs several packs, to be halved.
    return [
        packing.pack(group) for group in packing.split(examples, min(_PACK_TOKENS, tokens // 8))
    ]


def shuffled(packs: list[packing.Pack]) -> list[packing.Pack]:
    return [packs[index] for index in np.random.RandomState(0).permutation(len(packs))]


def general_text(reference: GgufFile, tokens: int, runtime: Runtime, store: Store) -> list[Example]:
    """What the model writes when it is given a random token to go on from."""

    def make(folder: Path) -> None:
        quick = folder / "quick.gguf"  # as good a writer, and twice as fast on a processor
        run_in_child(quantize_file, reference.path, quick, "Q8_0", doing="quantizing to Q8_0")
        with console.progress("Writing general text", tokens, "token") as bar:
            rows = run_in_child(
                muse, quick, tokens, runtime, doing="writing general text", on_progress=bar.update
            )
        quick.unlink()
        write_json(folder / _ROWS_FILE, rows)

    inputs = {
        "version": VERSION,
        "reference": reference.key,
        "tokens": tokens,
        "llama.cpp": llama_version(),
    }
    entry = store.get("general_text", inputs, make, "the general text to tune on")
    rows = read_json(entry.path / _ROWS_FILE)
    return [Example(np.array(row, np.int32), np.arange(len(row)) > 0) for row in rows]
