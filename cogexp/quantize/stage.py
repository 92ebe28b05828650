"""The quantize stage: the reference file becomes a file of one level."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from cogexp import console
from cogexp.compute.device import choose_hardware
from cogexp.config.quantizing import QuantizingConfig, check_level
from cogexp.data.examples import Split
from cogexp.errors import ConfigError
from cogexp.llama.child import run_in_child
from cogexp.llama.files import GgufFile
from cogexp.llama.header import read_header
from cogexp.llama.quantizer import quantize_file
from cogexp.llama.runtime import llama_version
from cogexp.models.families import family_of
from cogexp.quantize.imatrix import IMATRIX_FILE, importance_matrix, read_imatrix
from cogexp.quantize.tuned.sizing import nearest_level, smallest_types, spare_bytes
from cogexp.quantize.tuned.study import Study
from cogexp.store import Store

VERSION = 1
Quantizing = TypeVar("Quantizing", bound=QuantizingConfig)


@dataclass(frozen=True)
class Job:
    """All that a method may draw on."""

    reference: GgufFile
    model: Path  # the folder that the reference was exported from
    level: str
    cfg: QuantizingConfig
    calibration: Split | None
    store: Store
    device: str

    def round(self, target: Path, **options: Any) -> None:
        source, doing = self.reference.path, f"quantizing to {self.level}"
        run_in_child(quantize_file, source, target, self.level, doing=doing, **options)

    def study(self) -> Study:
        device = choose_hardware(self.device, "fp32").device
        return Study(self.reference, self.model, self.cfg, self.calibration, self.store, device)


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

    def write(target: Path) -> None:
        job.round(target, importance=read_imatrix(path))

    return Recipe({"imatrix": entry.key}, write, (path,))


def _tuned(job: Job) -> Recipe:
    if job.level == job.cfg.sized_level:
        return _sized(job)
    # It gives each tensor its type, and its values where that type has no grid here.
    start, study = _quantize(job, "imatrix"), job.study()

    def write(target: Path) -> None:
        shutil.copyfile(start.path, target)
        study.tune(target)

    return Recipe({"start": start.key, **study.inputs}, write, start.companions)


def _sized(job: Job) -> Recipe:
    study = job.study()

    def write(target: Path) -> None:
        assert job.cfg.target_mb
        types = study.types_for(int(job.cfg.target_mb * 1e6))
        replace(job, level=nearest_level(types, study.header)).round(target, types=types)
        study.tune(target)

    return Recipe({"target_mb": job.cfg.target_mb, **study.inputs}, write)


# By `gguf_eval.method`.
METHODS: dict[str, Callable[[Job], Recipe]] = {
    "plain": _plain,
    "imatrix": _imatrix,
    "tuned": _tuned,
}


def within_reach(cfg: Quantizing, model_config: Any) -> Quantizing:
    """The converter exports models that the tuner cannot take apart. They get `imatrix`."""
    if family_of(model_config) or cfg.methods <= {"plain", "imatrix"}:
        return cfg
    why = f"This {model_config.model_type} model is of no family that can be tuned"
    if cfg.target_mb:
        raise ConfigError(f"{why}, which gguf_eval.target_mb needs. Leave that key out.")
    console.warn(f"{why}, so it is quantized with gguf_eval.method=imatrix.")
    return replace(cfg, method="imatrix")


def check_size(reference: GgufFile, target_mb: float) -> None:
    """Training changes no shape, so the untrained model shows whether a size can be met."""
    header = read_header(reference.path)
    spare_bytes(smallest_types(header), header, int(target_mb * 1e6))


def quantize(
    reference: GgufFile,
    model: Path,
    level: str,
    cfg: QuantizingConfig,
    calibration: Split | None,
    store: Store,
    device: str = "auto",
) -> GgufFile:
    """`calibration` is the training part, or a file of its own: never held-out data."""
    check_level(level, cfg)
    job = Job(reference, model, level, cfg, calibration, store, device)
    return _quantize(job, cfg.method_for(level))


def _quantize(job: Job, method: str) -> GgufFile:
    recipe, level = METHODS[method](job), job.level
    inputs = {
        "version": VERSION,
        "reference": job.reference.key,
        "level": level,
        "method": method,
        "llama.cpp": llama_version(),
        **recipe.inputs,
    }
    name = f"{level}.gguf"
    label = f"the {level} file" if method == "plain" else f"the {method} {level} file"
    entry = job.store.get("quantize", inputs, lambda to: recipe.write(to / name), label, name)
    return GgufFile(entry.path / name, entry.key, level, method, recipe.companions)
