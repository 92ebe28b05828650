"""The quantize stage: the reference file becomes a file of one level."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cogexp.config.quantizing import UNQUANTIZED, QuantizingConfig, check_level
from cogexp.data.examples import Split
from cogexp.llama.child import run_in_child
from cogexp.llama.files import GgufFile
from cogexp.llama.quantizer import Importance, quantize_file
from cogexp.llama.runtime import llama_version
from cogexp.quantize.imatrix import IMATRIX_FILE, importance_matrix, read_imatrix
from cogexp.store import Store

VERSION = 1


@dataclass(frozen=True)
class Job:
    """All that a method may draw on."""

    reference: GgufFile
    model: Path  # the folder that the reference was exported from
    level: str
    cfg: QuantizingConfig
    calibration: Split | None
    store: Store

    def round(self, target: Path, importance: Importance | None = None) -> None:
        source, doing = self.reference.path, f"quantizing to {self.level}"
        run_in_child(quantize_file, source, target, self.level, importance, doing=doing)


@dataclass(frozen=True)
class Recipe:
    inputs: dict[str, Any]  # what else the file depends on, besides the reference and the level
    write: Callable[[Path], None]
    companions: tuple[Path, ...] = ()


def _plain(job: Job) -> Recipe:
    return Recipe({}, job.round)


def _imatrix(job: Job) -> Recipe:
    entry = importance_matrix(job.reference, job.calibration, job.cfg, job.store)
    path = entry.path / IMATRIX_FILE
    return Recipe(
        {"imatrix": entry.key}, lambda target: job.round(target, read_imatrix(path)), (path,)
    )


# By `gguf_eval.method`.
METHODS: dict[str, Callable[[Job], Recipe]] = {"plain": _plain, "imatrix": _imatrix}


def quantize(
    reference: GgufFile,
    model: Path,
    level: str,
    cfg: QuantizingConfig,
    calibration: Split | None,
    store: Store,
) -> GgufFile:
    """`calibration` is the training part, or a file of its own: never held-out data."""
    check_level(level, cfg)
    method = "plain" if level in UNQUANTIZED else cfg.method
    recipe = METHODS[method](Job(reference, model, level, cfg, calibration, store))
    inputs = {
        "version": VERSION,
        "reference": reference.key,
        "level": level,
        "method": method,
        "llama.cpp": llama_version(),
        **recipe.inputs,
    }
    name = f"{level}.gguf"
    entry = store.get(
        "quantize", inputs, lambda folder: recipe.write(folder / name), f"the {level} file"
    )
    return GgufFile(entry.path / name, entry.key, level, method, recipe.companions)
