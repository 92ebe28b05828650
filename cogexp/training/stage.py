"""The stages that give a model folder: the untrained model, and the trained one."""

import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cogexp.core.config import targets
from cogexp.core.config.experiment import Config
from cogexp.core.config.training import STEERING
from cogexp.core.errors import ConfigError, TrainingError
from cogexp.core.files import read_json, share, write_json
from cogexp.core.loggers import Logger
from cogexp.core.results import METRICS_FILE, TrainResult, finite, from_json, read_metrics
from cogexp.core.store import Store, content_hash
from cogexp.data.examples import Data
from cogexp.models.build import Blueprint
from cogexp.models.compute.device import Hardware, choose_hardware
from cogexp.models.compute.heap import release_memory
from cogexp.models.save import save_model
from cogexp.runtime.chat.keys import tokenizer_key
from cogexp.training import guards, processes
from cogexp.training.callbacks.recording import log_checkpoints, record
from cogexp.training.callbacks.samples import log_samples
from cogexp.training.checkpoints import Checkpoints
from cogexp.training.inputs import Inputs
from cogexp.training.job import WITNESS_FILE, TrainingJob

VERSION = 4
_SUMMARY = "train.json"


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    key: str
    witness: Path | None = None  # what it predicted when its training ended


def untrained(blueprint: Blueprint, store: Store) -> SavedModel:
    """The model before training. Its folder may hold another tokenizer than the blueprint's."""
    if blueprint.source and blueprint.is_as_published:
        return SavedModel(blueprint.source.folder, blueprint.source.key)
    entry = store.get(
        "untrained",
        _model_inputs(blueprint),
        lambda folder: save_model(blueprint.build(), blueprint.tokenizer, folder / "model"),
        "the untrained model",
    )
    return SavedModel(entry.path / "model", entry.key)


def train(
    given: Inputs,
    run: Path,
    logger: Logger,
    before: Callable[[], None],
) -> tuple[SavedModel, TrainResult]:
    """Train, or reuse a training, and put its outputs in `run`. `before` precedes a new one."""
    cfg, blueprint, store = given.cfg, given.blueprint, given.store
    hardware = _hardware(cfg)
    inputs = _inputs(cfg, blueprint, given.data, hardware) | given.objective_key()

    def make(folder: Path) -> None:
        before()
        work = store.work_folder("train", inputs)
        processes.from_first(work)
        if cfg.trainer.max_steps == 0:
            result = _copy_untrained(blueprint, store, folder / "model")
        else:
            result = _train(TrainingJob(given, hardware, work, run, logger), folder)
            share(run / METRICS_FILE, folder / METRICS_FILE)
        for kept in (*work.glob("checkpoints/step-*"), *work.glob("samples")):
            share(kept, folder / kept.relative_to(work))
        write_json(folder / _SUMMARY, finite(asdict(result)))

    entry = store.get("train", inputs, make, "the trained model", varying="model")
    if entry.reused:
        processes.from_first(None)  # the other processes have nothing to do
    for part in entry.path.iterdir():
        if part.is_dir():
            share(part, run / part.name)
    checkpoints = Checkpoints(run / "checkpoints", keep=None)
    if entry.reused:
        record(read_metrics(entry.path), run, logger)
        log_samples(run / "samples", logger)
        if cfg.callbacks.checkpoint_table:
            log_checkpoints(checkpoints, logger)
    for checkpoint in checkpoints.listed():
        logger.upload("checkpoint", checkpoint.path.name, checkpoint.path)
    result = from_json(TrainResult, read_json(entry.path / _SUMMARY))
    result.reused, result.key = entry.reused, entry.key
    witness = next(entry.path.glob(WITNESS_FILE), None)
    return SavedModel(entry.path / "model", entry.key, witness), result


def assist(read: Callable[[], Inputs], cfg: Config, run: Path) -> None:
    """What the other processes do under torchrun: train, if the first one has to."""
    hardware = _hardware(cfg)
    work: Path | None = processes.from_first(None)
    if work is not None and cfg.trainer.max_steps != 0:
        _train(TrainingJob(read(), hardware, work, run, Logger()), None)


def _hardware(cfg: Config) -> Hardware:
    hardware = choose_hardware(cfg.trainer.device, cfg.precision.name)
    if processes.count() > 1 and cfg.trainer.strategy == "fsdp":
        for key, used in {
            "callbacks.samples.prompts": cfg.callbacks.samples.prompts,
            "objective=grpo": cfg.objective.name == "grpo",
            "model.load_in_4bit": cfg.model.load_in_4bit,
            "fp16 precision": hardware.precision == "fp16",
        }.items():
            if used:
                raise ConfigError(f"{key} does not work with FSDP. Use trainer.strategy=ddp.")
    return hardware


def _train(job: TrainingJob, output: Path | None) -> TrainResult:
    try:
        return job.train(output)
    except (MemoryError, RuntimeError) as error:
        if guards.is_out_of_memory(error):
            raise TrainingError(f"Training ran out of memory. {guards.LESS_MEMORY}") from error
        raise
    finally:
        release_memory()


def _copy_untrained(blueprint: Blueprint, store: Store, target: Path) -> TrainResult:
    """A copy of the files, since a model that is only quantized may not fit in memory."""
    source = untrained(blueprint, store).folder
    target.mkdir()
    for pattern in (
        "*config.json",
        "*.safetensors",
        "pytorch_model*.bin",
        "*.index.json",
        "*.model",
    ):
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)
    blueprint.tokenizer.save_pretrained(target)
    return TrainResult()


def _model_inputs(blueprint: Blueprint) -> dict[str, Any]:
    tokenizer = tokenizer_key(blueprint.tokenizer)
    return {"version": VERSION, "model": blueprint.inputs(), "tokenizer": tokenizer}


def _inputs(cfg: Config, blueprint: Blueprint, data: Data, hardware: Hardware) -> dict[str, Any]:
    if cfg.trainer.max_steps == 0:
        return _model_inputs(blueprint)
    trainer = {key: value for key, value in asdict(cfg.trainer).items() if key not in STEERING}
    if cfg.trainer.resume_from:
        checkpoint = Path(cfg.trainer.resume_from).expanduser()
        if not (checkpoint / "checkpoint.json").is_file():
            raise ConfigError(
                f"trainer.resume_from={checkpoint} is not a checkpoint. "
                "Name a folder such as RUN/checkpoints/step-100."
            )
        trainer["resume_from"] = content_hash(checkpoint / "checkpoint.json")
    lora = {key: value for key, value in asdict(cfg.model).items() if key.startswith("lora_")}
    return {
        **_model_inputs(blueprint),
        "lora": lora if cfg.model.lora_rank else None,
        "data": [data.train.key, data.eval.key, cfg.data.shuffle],
        "optimizer": cfg.optimizer,
        "trainer": trainer,
        "precision": hardware.precision,
        # Their metrics and samples are part of the output, and early stopping picks the weights.
        "callbacks": cfg.callbacks,
        "code": targets.source_key({"": asdict(cfg.optimizer), **cfg.callbacks.arguments}),
        "seed": cfg.seed,
    }
