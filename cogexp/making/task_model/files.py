"""From a trained student to its file."""

from dataclasses import replace
from pathlib import Path

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.data.examples import Data
from cogexp.making.candidate import Candidate
from cogexp.making.export.stage import export
from cogexp.making.prune.strategy import Trial
from cogexp.making.quantize.stage import quantize
from cogexp.making.task_model.stage import Student
from cogexp.making.task_model.strategy import TRAINED_LEVEL
from cogexp.runtime.asking import Replying
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.files import GgufFile, trained_context
from cogexp.runtime.llama.header import read_header
from cogexp.runtime.llama.quantizer import quantize_file


def candidate_of(
    student: Student, trial: Trial, data: Data, cfg: QuantizingConfig, store: Store
) -> Candidate:
    model, level = student.model, trial.level or cfg.reference
    whole = export(model.folder, model.key, cfg, store, witness=model.witness)

    def make(folder: Path) -> None:
        # Its weights lie on the grid already, and llama.cpp would widen the embeddings.
        types = {x.name: level for x in read_header(whole.path).tensors if len(x.shape) == 2}
        run_in_child(
            quantize_file,
            whole.path,
            folder / f"{level}.gguf",
            level,
            types=types,
            doing=f"quantizing to {level}",
        )

    if level == TRAINED_LEVEL:
        entry = store.get("quantize", {"on_its_grid": whole.key}, make, f"the {level} file")
        file = GgufFile(entry.path / f"{level}.gguf", entry.key, level, trial.method)
    else:
        file = quantize(whole, model.folder, level, replace(cfg, method="plain"), None, store)
    # A server is to give it all of its context.
    train = replace(data.train, max_tokens=trained_context(whole.path) - Replying.max_tokens)
    return Candidate(
        model, replace(data, train=train, tokenizer=student.tokenizer), file, whole, trial.shape
    )
