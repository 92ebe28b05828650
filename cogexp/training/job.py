"""One training as the config describes it, from the untrained model to the saved one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from cogexp.core import console
from cogexp.core.config import targets
from cogexp.core.console import counted
from cogexp.core.errors import ConfigError
from cogexp.core.files import write_json
from cogexp.core.loggers import Logger
from cogexp.core.results import TrainResult
from cogexp.data.examples import Example, sample_indices
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.heap import release_memory
from cogexp.models.loading import QUANTIZED_BASE
from cogexp.models.lora import add_adapter, merge_adapter, untrained_tokens
from cogexp.models.parts import Witness, count_parameters, is_stateful, trainable
from cogexp.models.save import save_model
from cogexp.training import guards, processes
from cogexp.training.callbacks import recording
from cogexp.training.callbacks.cognitive import CognitiveStateCallback
from cogexp.training.callbacks.recording import EarlyStopping, HeldOutLoss
from cogexp.training.callbacks.samples import Samples
from cogexp.training.callbacks.transformers_hooks import TransformersCallback
from cogexp.training.checkpoints import Checkpoints, read_state
from cogexp.training.inputs import Inputs, TrainingSet
from cogexp.training.loop import Callback, ShuffledBatches
from cogexp.training.setup import Plan, run, summarize

WITNESS_FILE = "witness.npz"
_FEW_STEPS = 10
_EXAMPLES_SEARCHED = 1000


@dataclass
class TrainingJob:
    inputs: Inputs
    hardware: Hardware
    work: Path  # checkpoints and samples; it outlives a crash
    run: Path  # takes metrics.jsonl as it happens
    logger: Logger

    def __post_init__(self) -> None:
        self.cfg, self.blueprint, self.data = (
            self.inputs.cfg,
            self.inputs.blueprint,
            self.inputs.data,
        )

    def train(self, output: Path | None) -> TrainResult:
        """Every process calls this. The first one is given the folder to save into."""
        training_set = self.inputs.training_set(self.hardware)
        plan = self._plan(self._model(), training_set)
        state = plan.checkpoints.newest_state()
        if state is None and self.cfg.trainer.resume_from:
            state = read_state(Path(self.cfg.trainer.resume_from).expanduser())
        resumed = state["progress"]["step"] if state else None
        loop = run(plan, state)
        model = loop.learner.model
        result = summarize(loop.progress, self.hardware, count_parameters(model))
        result.resumed_from_step = resumed
        processes.unshard_for_good(model)
        del loop, plan
        release_memory()
        if output is not None and not self.cfg.model._target_:
            witness = Witness.of(model, self.data.train.examples[0].ids, self._frozen_type())
            witness.save(output / WITNESS_FILE)
        if output is not None and self.cfg.model.lora_rank:
            save_model(model, self.blueprint.tokenizer, output / "adapter")
            if self.cfg.model.load_in_4bit:
                write_json(output / "adapter" / QUANTIZED_BASE, {"bnb_4bit_quant_type": "nf4"})
            del model
            release_memory()
            with TemporaryDirectory(dir=output) as scratch:
                base = self.blueprint.build(dtype=None)
                merged = merge_adapter(base, output / "adapter", Path(scratch))
                save_model(merged, self.blueprint.tokenizer, output / "model")
        elif output is not None:
            save_model(model, self.blueprint.tokenizer, output / "model")
        return result

    def _model(self) -> Any:
        cfg = self.cfg.model
        if not cfg.lora_rank:
            return self.blueprint.build(torch.float32)
        device = self.hardware.device if cfg.load_in_4bit else None
        model = self.blueprint.build(self.hardware.dtype, device)
        return add_adapter(model, cfg, self._unlearnt_markers(model))

    def _unlearnt_markers(self, model: Any) -> list[int]:
        """An adapter alone cannot teach a model to write a token that it has no row for."""
        tokenizer, examples = self.blueprint.tokenizer, self.data.train.examples
        if self.cfg.model.trains_embeddings or not hasattr(model, "get_output_embeddings"):
            return []
        guards.check_fits_model(model, self.data.train.max_id, 0)
        sample = sample_indices(len(examples), _EXAMPLES_SEARCHED)
        used = {token for at in sample for token in examples[at].ids.tolist()}
        unlearnt = untrained_tokens(model, used & tokenizer.added_tokens_decoder.keys())
        if unlearnt:
            console.say(
                f"The model never learnt {', '.join(tokenizer.convert_ids_to_tokens(unlearnt))}, "
                "so their embeddings are trained too (model.lora_embeddings=true trains all)."
            )
        return unlearnt

    def _frozen_type(self) -> str:
        cfg, precision = self.cfg.model, self.hardware.precision
        if cfg.load_in_4bit:  # its kernels, and the base as it is stored, may round so
            return "bf16"
        return precision if cfg.lora_rank and precision != "fp32" else ""

    def _plan(self, model: Any, training_set: TrainingSet) -> Plan:
        cfg, train, hardware = self.cfg, self.data.train, self.hardware
        longest = max(train.max_tokens, self.data.eval.max_tokens)
        longest = max(longest, training_set.longest)
        if training_set.source and is_stateful(model):
            raise ConfigError("A model with state cannot write replies side by side, as GRPO asks.")
        guards.check_fits_model(model, max(train.max_id, self.data.eval.max_id), longest)
        seed = cfg.seed if cfg.data.shuffle else None
        batches = ShuffledBatches(training_set.train, cfg.trainer.global_batch_size, seed)
        steps = cfg.trainer.max_steps or math.ceil(
            (cfg.trainer.epochs or 1) * batches.steps_per_epoch
        )
        trained = sum(weight.numel() for weight in trainable(model).values())
        each = f"prompts with {cfg.objective.group_size} replies each"
        console.say(
            f"Training {trained:,} of {count_parameters(model):,} parameters for "
            f"{counted(steps, 'step')} of {cfg.trainer.global_batch_size} "
            f"{each if training_set.source else 'examples'}, "
            f"on {hardware.device} in {hardware.precision}."
        )
        if steps < _FEW_STEPS and not cfg.trainer.max_steps:
            epochs = math.ceil(3 * _FEW_STEPS / batches.steps_per_epoch)
            console.warn(
                "so few steps teach little, and can leave a model that replies with nothing. "
                f"For this much data, try trainer.epochs={epochs}."
            )
        needs = guards.estimate_needs(
            model, cfg.trainer, hardware, cfg.optimizer._target_, steps, longest, cfg.trainer.fast
        )
        guards.check_needs(needs, hardware, self.work)
        checkpoints = Checkpoints(self.work / "checkpoints", cfg.trainer.keep_checkpoints)
        callbacks = self._callbacks(model, training_set.held_out)
        return Plan(
            model,
            batches,
            steps,
            cfg.trainer,
            cfg.optimizer,
            hardware,
            checkpoints,
            callbacks,
            cfg.seed,
            longest,
            loss=training_set.loss,
            source=training_set.source,
        )

    def _callbacks(self, model: Any, sample: Sequence[Example]) -> list[Callback]:
        cfg, tokenizer = self.cfg.callbacks, self.blueprint.tokenizer
        chosen: list[Callback] = []
        if sample:
            chosen.append(HeldOutLoss(sample, cfg.eval.every))
        if cfg.early_stopping.patience:
            if not sample:
                raise ConfigError("Early stopping needs held-out examples. Set data.eval_path.")
            chosen.append(EarlyStopping(cfg.early_stopping))
        if cfg.cognitive_state.log_every and is_stateful(model):
            chosen.append(CognitiveStateCallback(cfg.cognitive_state.log_every))
        if cfg.samples.prompts:
            chat = "messages" in self.data.train.records[0]
            folder = self.work / "samples"
            chosen.append(Samples(cfg.samples, tokenizer, chat, folder, self.logger))
        settings = {
            "output_dir": str(self.run),
            "learning_rate": self.cfg.optimizer.lr,
            "weight_decay": self.cfg.optimizer.weight_decay,
            "logging_steps": 1,
        }
        for name, own in cfg.arguments.items():
            arguments = {key: value for key, value in own.items() if key != targets.TARGET}
            built = targets.build(f"callbacks.{name}", own[targets.TARGET], arguments)
            native = isinstance(built, Callback)
            chosen.append(built if native else TransformersCallback(built, settings, tokenizer))
        if cfg.epoch_loss:
            chosen.append(recording.EpochLoss())
        if processes.rank() == 0:
            if cfg.checkpoint_table:
                chosen.append(recording.CheckpointTable(self.logger))
            chosen.append(recording.Recorder(self.run, self.logger))
        return chosen
