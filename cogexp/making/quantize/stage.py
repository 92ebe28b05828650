"""The quantize stage: the reference file becomes a file of one level."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cogexp.core import console
from cogexp.core.config.shipping import UNQUANTIZED, QuantizingConfig, check_level
from cogexp.core.config.training import TrainerConfig
from cogexp.core.errors import ConfigError
from cogexp.core.store import Store
from cogexp.data.examples import Split
from cogexp.making.quantize import trained
from cogexp.making.quantize.calibration import IMATRIX_FILE, importance_matrix, read_imatrix
from cogexp.making.quantize.trained import GridTraining
from cogexp.making.quantize.tuned.sizing import nearest_level, smallest_types, spare_bytes
from cogexp.making.quantize.tuned.study import Study
from cogexp.making.quantize.tuned.tuner import PROGRESS_FILE
from cogexp.models.compute.device import Hardware, choose_hardware
from cogexp.models.compute.grids import GRIDS
from cogexp.models.families import family_of
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.files import GgufFile
from cogexp.runtime.llama.header import read_header
from cogexp.runtime.llama.jobs import llama_version
from cogexp.runtime.llama.quantizer import quantize_file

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
    trainer: TrainerConfig
    precision: str
    one_task: bool  # the model was shrunk, and has no general ability left to protect

    def round(self, target: Path, **options: Any) -> None:
        source, doing = self.reference.path, f"quantizing to {self.level}"
        run_in_child(quantize_file, source, target, self.level, doing=doing, **options)

    @property
    def hardware(self) -> Hardware:
        return choose_hardware(self.trainer.device, self.precision)

    def study(self) -> Study:
        return Study(
            self.reference,
            self.model,
            self.cfg,
            self.calibration,
            self.store,
            self.hardware,
            self.one_task,
        )


@dataclass(frozen=True)
class Recipe:
    inputs: dict[str, Any]  # what else the file depends on, besides the reference and the level
    write: Callable[[Path, Path], None]  # the file, and a folder for progress that outlives a stop
    companions: tuple[Path, ...] = ()


def _plain(job: Job) -> Recipe:
    return Recipe({}, lambda target, _: job.round(target))


def _imatrix(job: Job) -> Recipe:
    entry = importance_matrix(job.reference, job.calibration, job.cfg, job.store)
    path = entry.path / IMATRIX_FILE

    def write(target: Path, _: Path) -> None:
        job.round(target, importance=read_imatrix(path))

    return Recipe({"imatrix": entry.key}, write, (path,))


def _tuned(job: Job) -> Recipe:
    study = job.study()

    def write(target: Path, work: Path) -> None:
        path = work / target.name
        if not (work / PROGRESS_FILE).exists():
            _lay_out(job, study, path)
        study.tune(path, work)
        (work / PROGRESS_FILE).unlink(missing_ok=True)
        for part in (path, *work.glob("*.grid")):
            part.replace(target.with_name(part.name))

    inputs = {"target_mb": job.level == job.cfg.sized_level and job.cfg.target_mb, **study.inputs}
    return Recipe(inputs | {"imatrix": job.cfg.calibration_tokens}, write)


def grid_type(level: str) -> str:
    """The type of most of a level's tensors."""
    return level.removesuffix("_S")


def _lay_out(job: Job, study: Study, path: Path) -> None:
    """A file with each tensor in its type, and with its values where that type has no grid."""
    tensors = study.header.tensors
    if job.level == job.cfg.sized_level:
        assert job.cfg.target_mb
        types = study.types_for(int(job.cfg.target_mb * 1e6))
        replace(job, level=nearest_level(types, study.header)).round(path, types=types)
        return
    types = {}
    if (grid := GRIDS.get(kind := grid_type(job.level))) and (grid.needs_training or job.one_task):
        # llama.cpp would leave the embeddings far wider, and here they are much of the file.
        types = {
            x.name: kind
            for x in tensors
            if len(x.shape) == 2 and x.shape[0] % grid.stored_block == 0
        }
    # The types depend on whether there is an importance matrix, and not on what it holds.
    even = {
        x.name: np.ones(x.shape[0], np.float32)
        for x in tensors
        if x.name.startswith("blk.") and len(x.shape) == 2
    }
    job.round(path, importance=even, types=types)
    if any(x.type_name not in (*GRIDS, *UNQUANTIZED) for x in read_header(path).tensors):
        _imatrix(job).write(path, path.parent)


def _trained(job: Job) -> Recipe:
    start, study = _quantize(job, "tuned"), job.study()
    assert job.calibration is not None

    def write(target: Path, work: Path) -> None:
        shutil.copyfile(start.path, target)
        GridTraining(study, start.path.parent, target, job.trainer, job.hardware).run(work)

    inputs = {"training": trained.VERSION, "start": start.key, "data": job.calibration.key}
    return Recipe(inputs | {"tokens": job.cfg.training_tokens}, write)


# By `gguf_eval.method`.
METHODS: dict[str, Callable[[Job], Recipe]] = {
    "plain": _plain,
    "imatrix": _imatrix,
    "tuned": _tuned,
    "trained": _trained,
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
    trainer: TrainerConfig | None = None,
    precision: str = "auto",
    one_task: bool = False,
) -> GgufFile:
    """`calibration` is the training part, or a file of its own: never held-out data."""
    check_level(level, cfg)
    job = Job(
        reference,
        model,
        level,
        cfg,
        calibration,
        store,
        trainer or TrainerConfig(),
        precision,
        one_task,
    )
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

    def make(folder: Path) -> None:
        recipe.write(folder / name, job.store.work_folder("quantize", inputs))

    entry = job.store.get("quantize", inputs, make, label, name)
    return GgufFile(entry.path / name, entry.key, level, method, recipe.companions)
