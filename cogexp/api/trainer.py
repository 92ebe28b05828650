"""`CognitiveTrainer` and its config."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from cogexp.api.datasets import prepare_dataset, trained_format, warn_of_another_format
from cogexp.api.inputs import LoaderBatches, check_examples, read_examples
from cogexp.core import console
from cogexp.core.config.publishing import HubConfig
from cogexp.core.config.training import OptimizerConfig, TrainerConfig
from cogexp.core.errors import ConfigError, TrainingError
from cogexp.core.loggers import Logger
from cogexp.models.compute.device import Hardware, choose_hardware
from cogexp.models.parts import count_parameters
from cogexp.models.save import save_model
from cogexp.report.hub import check_hub, push_model
from cogexp.training import processes
from cogexp.training.callbacks.recording import EpochLoss, HeldOutLoss, Recorder
from cogexp.training.callbacks.transformers_hooks import TransformersCallback
from cogexp.training.checkpoints import Checkpoints, read_state
from cogexp.training.loop import Batches, Callback, ShuffledBatches
from cogexp.training.setup import Plan, run, summarize


@dataclass
class CognitiveTrainingConfig:
    output_dir: str = "./cognitive-output"
    num_epochs: float = 1
    batch_size: int = 1
    gradient_accumulation_steps: int = 8
    learning_rate: float = 1e-5
    warmup_steps: int = 100
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    max_seq_len: int = 2048
    use_fp16: bool = True  # on CUDA only
    use_bf16: bool = False  # goes before use_fp16
    logging_steps: int = 10
    save_steps: int = 200
    save_total_limit: int | None = 2
    push_to_hub: bool = False
    hub_model_id: str | None = None
    hub_private: bool = True
    device: str | torch.device | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in (
            *("num_epochs", "batch_size", "gradient_accumulation_steps"),
            *("learning_rate", "logging_steps"),
        ):
            if not getattr(self, name) > 0:
                raise ConfigError(f"{name}={getattr(self, name)} must be above 0.")
        if self.max_seq_len < 2:
            raise ConfigError(f"max_seq_len={self.max_seq_len} must be at least 2.")


@dataclass(frozen=True)
class TrainOutput:
    global_step: int
    training_loss: float  # the mean over all steps
    metrics: dict[str, float]


class CognitiveTrainer:
    def __init__(
        self,
        model: torch.nn.Module,
        tokenizer: Any,
        train_dataset: Any,
        config: CognitiveTrainingConfig,
        eval_dataset: Any = None,
        callbacks: Sequence[Any] | None = None,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: Any = None,
    ) -> None:
        if scheduler is not None and optimizer is None:
            optimizer = scheduler.optimizer
        self.model = model
        self.tokenizer = tokenizer
        self.train_dataset = train_dataset
        self.config = config
        self.eval_dataset = eval_dataset
        self.callbacks = list(callbacks or [])
        self.optimizer = optimizer
        self.scheduler = scheduler
        if tokenizer is not None and (template := trained_format(train_dataset)):
            tokenizer.chat_template = template  # it may be another copy than the data set's

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Give a checkpoint's folder to go on from it, or True for the newest in `output_dir`."""
        if self.config.push_to_hub:
            check_hub(self._hub(None))
        processes.join()
        plan, state = self._plan(), None
        if resume_from_checkpoint is True:
            if (state := plan.checkpoints.newest_state()) is None:
                raise TrainingError(f"There is no checkpoint in {plan.checkpoints.folder}.")
        elif resume_from_checkpoint:
            state = read_state(Path(resume_from_checkpoint))
        elif processes.rank() == 0:
            _set_aside(plan.checkpoints)
        loop = run(plan, state)
        if self.config.push_to_hub and processes.rank() == 0:
            self.push_to_hub()
        summary = summarize(loop.progress, loop.learner.hardware, count_parameters(self.model))
        loss = fmean(loop.progress.series("train/loss") or [math.nan])
        metrics = {
            "train_loss": loss,
            "train_runtime": summary.seconds,
            "epoch": summary.steps / loop.batches.steps_per_epoch,
            **{name: value for name, value in asdict(summary).items() if name != "reused"},
        }
        measured = {name: value for name, value in metrics.items() if value is not None}
        return TrainOutput(summary.steps, loss, measured)

    def save(self, output_dir: str | Path | None = None) -> Path:
        """Save the model and the tokenizer, and give their folder."""
        folder = Path(output_dir or self.config.output_dir)
        if processes.rank() == 0:
            save_model(self.model, self.tokenizer, folder)
        return folder

    def push_to_hub(self, repo_id: str | None = None) -> str:
        """Upload the model as it is now, without checkpoints, and give its address."""
        hub = self._hub(repo_id)
        check_hub(hub)
        with TemporaryDirectory(prefix="cogexp-") as folder:
            return push_model(self.save(folder), hub)

    def _hub(self, repo_id: str | None) -> HubConfig:
        repo_id = repo_id or self.config.hub_model_id
        if not repo_id:
            raise ConfigError('Pushing needs a name: set hub_model_id="OWNER/NAME".')
        return HubConfig(push=True, repo_id=repo_id, private=self.config.hub_private)

    def _hardware(self) -> Hardware:
        config = self.config
        hardware = choose_hardware(str(config.device or "auto"), "fp32")
        on_cuda = hardware.device.type == "cuda"
        precision = "bf16" if config.use_bf16 else "fp16" if config.use_fp16 and on_cuda else "fp32"
        return choose_hardware(str(hardware.device), precision)

    def _batches(self) -> Batches:
        config, accumulation = self.config, self.config.gradient_accumulation_steps
        if isinstance(self.train_dataset, DataLoader):
            return LoaderBatches(
                self.train_dataset, accumulation, config.max_seq_len, config.seed, self.model
            )
        examples = read_examples(self.train_dataset, "train_dataset", config.max_seq_len)
        check_examples(self.model, examples)
        size = config.batch_size * accumulation * processes.count()
        return ShuffledBatches(examples, size, config.seed)

    def _plan(self) -> Plan:
        config, hardware, batches = self.config, self._hardware(), self._batches()
        steps = math.ceil(config.num_epochs * batches.steps_per_epoch)
        if self.scheduler is None and config.warmup_steps >= steps:
            console.warn(
                f"warmup_steps={config.warmup_steps} outlasts the {steps} steps of this training, "
                "so it never reaches learning_rate."
            )
        cfg = TrainerConfig(
            max_grad_norm=config.max_grad_norm or 0,
            save_steps=config.save_steps,
        )
        optimizer_cfg = OptimizerConfig(
            lr=config.learning_rate,
            weight_decay=config.weight_decay,
            schedule="linear",
            warmup_steps=config.warmup_steps,
        )
        first, longest = _preview(batches, config.max_seq_len, self.model)
        if getattr(self.tokenizer, "chat_template", None):
            warn_of_another_format(self.tokenizer, first[0])
        checkpoints = Checkpoints(Path(config.output_dir) / "checkpoints", config.save_total_limit)
        own = config.batch_size, self.optimizer, self.scheduler
        return Plan(
            self.model,
            batches,
            steps,
            cfg,
            optimizer_cfg,
            hardware,
            checkpoints,
            self._callbacks(),
            config.seed,
            longest,
            *own,
        )

    def _callbacks(self) -> list[Callback]:
        config = self.config
        chosen: list[Callback] = []
        if self.eval_dataset is not None:
            held_out = read_examples(self.eval_dataset, "eval_dataset", config.max_seq_len)
            check_examples(self.model, held_out)
            chosen.append(HeldOutLoss(held_out, config.save_steps))
        settings = {name: value for name, value in vars(config).items() if name != "device"}
        settings["per_device_train_batch_size"] = config.batch_size
        for given in self.callbacks:
            callback = given() if isinstance(given, type) else given
            if not isinstance(callback, Callback):
                callback = TransformersCallback(callback, settings, self.tokenizer)
            chosen.append(callback)
        chosen.append(EpochLoss())
        if processes.rank() == 0:
            chosen.append(Recorder(Path(config.output_dir), Logger()))
        return chosen


def _preview(batches: Batches, max_length: int, model: Any) -> tuple[list[Any], int]:
    """The first step's examples, and the most tokens that any example can have."""
    first = next(batches.from_step(0))
    if isinstance(batches, ShuffledBatches):
        return first, max(len(example.ids) for example in batches.examples)
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    return first, min(max_length, limit or max_length)


def _set_aside(checkpoints: Checkpoints) -> None:
    """An earlier training's checkpoints must be neither resumed by mistake nor deleted."""
    if checkpoints.listed():
        names = (checkpoints.folder.with_name(f"checkpoints-{number}") for number in count(1))
        moved = checkpoints.folder.rename(next(name for name in names if not name.exists()))
        console.say(f"Moved the checkpoints of an earlier training to {moved}.")


def quick_train(
    model: torch.nn.Module,
    tokenizer: Any,
    texts: Iterable[str],
    output_dir: str = "./quick-train-output",
    num_epochs: float = 1,
    max_seq_len: int = 2048,
    learning_rate: float = 1e-5,
    push_to_hub: bool = False,
    hub_model_id: str | None = None,
) -> TrainOutput:
    """Train on plain texts and save to `output_dir`."""
    rows = Dataset.from_dict({"text": [texts] if isinstance(texts, str) else list(texts)})
    dataset = prepare_dataset(rows, tokenizer, max_length=max_seq_len)
    config = CognitiveTrainingConfig(
        output_dir=output_dir,
        num_epochs=num_epochs,
        max_seq_len=max_seq_len,
        learning_rate=learning_rate,
        hub_model_id=hub_model_id,
    )
    # A few texts make a few steps, which the usual warm-up would swallow.
    steps = num_epochs * len(dataset) / config.gradient_accumulation_steps
    config.warmup_steps = min(config.warmup_steps, int(steps / 10))
    trainer = CognitiveTrainer(model, tokenizer, dataset, config)
    if push_to_hub:
        check_hub(trainer._hub(None))
    output = trainer.train()
    trainer.save()  # before the upload, which can fail
    if push_to_hub:
        trainer.push_to_hub()
    return output
