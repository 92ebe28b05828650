"""The shrink stage: one cut, and then distillation from the full model, gives an ordinary model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from cogexp.core import console
from cogexp.core.config.training import OptimizerConfig
from cogexp.core.console import counted
from cogexp.core.errors import ConfigError
from cogexp.core.files import write_text
from cogexp.core.results import METRICS_FILE, json_line, read_metrics
from cogexp.data.examples import Example, sample_indices
from cogexp.making.export.vocabulary import tokenizer_spec
from cogexp.making.prune.pruning import layers_to_keep, pruned, second_moments
from cogexp.making.prune.rows import AUGMENTING_VERSION, TOP_TOKENS, RecoveryRows
from cogexp.making.prune.shapes import Cut, Shape, asked_for, prunable_family, shape_of, steps_to
from cogexp.making.prune.vocabulary import retokenized, trimmed, used_in
from cogexp.models.compute.device import choose_hardware
from cogexp.models.compute.heap import release_memory
from cogexp.models.compute.packing import pack
from cogexp.models.parts import Witness, count_parameters, ids_in, keep_tokens
from cogexp.models.save import save_model
from cogexp.runtime.chat.keys import tokenizer_key
from cogexp.training import processes
from cogexp.training.callbacks.recording import DistillationCurve
from cogexp.training.distillation import Distillation
from cogexp.training.inputs import Inputs
from cogexp.training.job import WITNESS_FILE
from cogexp.training.loop import Metrics, ShuffledBatches
from cogexp.training.stage import SavedModel

VERSION = 5
# Each recovery costs what it would to train the full model on this many tokens.
RECOVERY_TOKENS = 60_000
AUGMENTED_TOKENS = 200_000
_MOST_EPOCHS, _USUAL_STEPS = 8, 600
_TEACHER_WEIGHT = 0.5
_WIDTH_TOKENS, _DEPTH_WORK = 8000, 8e10  # the latter is tokens times weights
_RATE, _RATE_AT = 1e-3, 10e6  # it falls with the root of the weights
_HIGHEST_RATE, _DECAY = 2.5e-3, 0.1


def token_cost(examples: Sequence[Example], batch: int = 16) -> float:
    """The tokens that a row adds to a step, in which a shared prompt counts once."""
    some = [examples[at] for at in sample_indices(len(examples), 4 * batch)]
    packs = (pack(some[at : at + batch]) for at in range(0, len(some), batch))
    return sum(len(each.ids) for each in packs) / len(some)


@dataclass
class Shrinker:
    """Made before training, so that a shape that cannot be had is refused at once."""

    inputs: Inputs

    def __post_init__(self) -> None:
        cfg, blueprint = self.inputs.cfg, self.inputs.blueprint
        self.config = blueprint.transformers_config()
        self.family = prunable_family(self.config)
        self.full_shape, self.target = shape_of(self.config), asked_for(cfg.shrink, self.config)
        self.hardware = choose_hardware(cfg.trainer.device, cfg.precision.name)
        self.tokenizer, self.data = blueprint.tokenizer, self.inputs.data
        if cfg.objective.name == "dpo":
            raise ConfigError(
                "Train with objective=dpo first. Then shrink that run, with model.name=RUN_FOLDER "
                "trainer.max_steps=0."
            )
        if cfg.shrink.vocabulary:
            if tokenizer_spec(self.tokenizer)["model"]["type"] != "BPE":
                raise ConfigError(
                    "Only a BPE vocabulary can be trimmed. Pass shrink.vocabulary=false."
                )
            self.tokenizer = trimmed(
                blueprint.tokenizer, used_in(self.data.train), cfg.shrink.common_tokens
            )
            self.data = retokenized(self.data, blueprint.tokenizer, self.tokenizer)
            console.say(
                f"The task needs {len(self.tokenizer):,} of {len(blueprint.tokenizer):,} tokens."
            )
        self._cost = token_cost(self.data.train.examples)
        wanted = round(self._extra_tokens / self._cost)
        self._rows = RecoveryRows(self.inputs, self.data.train, self.tokenizer, wanted)
        self._taught: Sequence[Example] | None = None
        self._made: dict[tuple[SavedModel, Cut], SavedModel] = {}

    @property
    def cuts_asked_for(self) -> list[Cut]:
        effort = self.inputs.cfg.shrink.effort
        shapes = steps_to(self.target, self.config) if effort else [self.target]
        return [Cut(shape, effort) for shape in shapes]

    def shrunk(self, full: SavedModel, cuts: Sequence[Cut]) -> SavedModel:
        """Each cut is made from the model that the one before it gave."""
        model = full
        for cut in cuts:
            if (model, cut) not in self._made:
                self._made[model, cut] = self._step(full, model, cut.shape, cut.effort)
            model = self._made[model, cut]
        return model

    def _step(
        self, full: SavedModel, parent: SavedModel, shape: Shape, effort: float
    ) -> SavedModel:
        """`parent` is the full model or an earlier step's, whose shape this one may keep."""
        store, trainer = self.inputs.store, self.inputs.cfg.trainer
        is_trained = effort > 0 and (shape != self.full_shape)
        tokens = (
            round(effort * RECOVERY_TOKENS * self.full_shape.weights / shape.weights) * is_trained
        )
        inputs = {
            "version": [VERSION, AUGMENTING_VERSION],
            "models": [full.key, parent.key],
            "shape": shape,
            "tokenizer": tokenizer_key(self.tokenizer),
            "data": self.data.train.key,
            "recovery": [
                tokens,
                trainer.global_batch_size,
                self.inputs.cfg.seed,
                self._extra_tokens,
            ],
            "precision": self.hardware.precision,
        }

        def make(folder: Path) -> None:
            with processes.alone():
                examples = self._taught_rows(full) if tokens else []
                model = self._load(parent, is_full=parent == full)
                again = shape_of(model.config) == shape  # then it needs other rows than last time
                model = self._cut(model, shape)
                release_memory()
                if tokens:
                    work = store.work_folder("shrink", inputs)
                    history = self._recover(full, model, examples, tokens, work, again)
                    write_text(folder / METRICS_FILE, "".join(map(json_line, history)))
            Witness.of(model, self.data.train.examples[0].ids, "").save(folder / WITNESS_FILE)
            save_model(model, self.tokenizer, folder / "model")

        entry = store.get("shrink", inputs, make, f"the model shrunk to {shape}", varying="model")
        if entry.reused and tokens:
            DistillationCurve(str(shape)).log(read_metrics(entry.path))
        release_memory()
        return SavedModel(entry.path / "model", entry.key, entry.path / WITNESS_FILE)

    @property
    def _extra_tokens(self) -> int:
        return round(AUGMENTED_TOKENS * min(self.inputs.cfg.shrink.effort, 1))

    def _load(self, saved: SavedModel, is_full: bool) -> Any:
        model = AutoModelForCausalLM.from_pretrained(saved.folder, dtype=torch.float32)
        if is_full and self.inputs.cfg.shrink.vocabulary:
            keep_tokens(model, ids_in(self.tokenizer, self.inputs.blueprint.tokenizer))
        return model.eval()

    def _cut(self, model: Any, shape: Shape) -> Any:
        if (old := shape_of(model.config)) == shape:
            return model
        model.to(self.hardware.device)
        rows = self._sample(min(max(_DEPTH_WORK / old.weights, 700), _WIDTH_TOKENS / 2))
        layers = layers_to_keep(model, self.family, shape.layers, rows, self.hardware)
        if shape.layers < old.layers:
            console.say(
                f"Keeping layers {', '.join(map(str, layers))} of {old.layers}, counted from 0."
            )
        moments = second_moments(
            model, self.family, layers, self._sample(_WIDTH_TOKENS), self.hardware
        )
        return pruned(model, self.family, shape, layers, moments)

    def _sample(self, tokens: float) -> list[Example]:
        train = self.data.train
        return [train.examples[at] for at in train.sample(max(round(tokens / self._cost), 4))]

    def _distillation(self, full: SavedModel) -> Distillation:
        how = self.inputs.cfg.trainer, self.hardware, self.inputs.store
        teacher = partial(self._load, full, is_full=True)
        return Distillation(teacher, full.key, TOP_TOKENS, _TEACHER_WEIGHT, *how)

    def _taught_rows(self, full: SavedModel) -> Sequence[Example]:
        if self._taught is None:
            self._taught = self._rows.taught(self._distillation(full))
        return self._taught

    def _recover(
        self,
        full: SavedModel,
        model: Any,
        examples: Sequence[Example],
        tokens: int,
        work: Path,
        again: bool,
    ) -> list[Metrics]:
        cfg, weights = self.inputs.cfg, count_parameters(model)
        rows, least = (
            min(tokens / self._cost, _MOST_EPOCHS * len(examples)),
            cfg.trainer.global_batch_size,
        )
        size = min(max(round(rows / _USUAL_STEPS), least), 4 * least)
        steps = math.ceil(rows / size)
        console.say(
            f"Distilling into {weights:,} parameters for {counted(steps, 'step')} of {size} rows."
        )
        seed = cfg.seed ^ (weights + again) % 2**16
        rate = min(_RATE * (_RATE_AT / weights) ** 0.5, _HIGHEST_RATE)
        return self._distillation(full).train(
            model.requires_grad_().train(),
            ShuffledBatches(self._rows.filled(examples, steps * size, seed), size, seed),
            steps,
            OptimizerConfig(lr=rate, weight_decay=_DECAY, schedule="linear"),
            work,
            seed=cfg.seed,
            longest=self._rows.longest,
            name=str(shape_of(model.config)),
        )
