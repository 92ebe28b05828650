"""What a training starts from, and its examples with all that their loss needs beside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.store import Store
from cogexp.data.examples import Data, Example
from cogexp.models.build import Blueprint
from cogexp.models.compute.device import Hardware
from cogexp.models.parts import ids_in, keep_tokens
from cogexp.runtime.chat.keys import tokenizer_key
from cogexp.training import guards
from cogexp.training.distillation import Distillation
from cogexp.training.log_probs import with_reference
from cogexp.training.loop import Source
from cogexp.training.losses import GRPO, SFT, Loss, dpo
from cogexp.training.rollouts import Reward, Rollouts, prompts_of

_HIGHEST_DPO_RATE = 5e-5


@dataclass(frozen=True)
class TrainingSet:
    loss: Loss
    train: Sequence[Example]
    held_out: Sequence[Example]  # the sample that is watched during training
    source: Source | None = None
    longest: int = 0  # the most tokens in an example that the source makes


@dataclass(frozen=True)
class Inputs:
    """All that a training starts from."""

    cfg: Config
    blueprint: Blueprint
    data: Data
    store: Store
    teacher: Blueprint | None = None  # whose log-probabilities are learnt
    reward: Reward | None = None

    def objective_key(self) -> dict[str, Any]:
        cfg = self.cfg.objective
        if self.teacher:
            return {"distill": [self.teacher.inputs(), cfg.top_k, cfg.teacher_weight]}
        if self.reward:
            return {"grpo": [self.reward.key, cfg.group_size]}
        return {"dpo": cfg.beta} if cfg.name == "dpo" else {}

    def training_set(self, hardware: Hardware) -> TrainingSet:
        """Call it before the student is built, so that no two models are in memory at once."""
        cfg, train, held_out = self.cfg, self.data.train, self.data.eval
        if self.reward:
            prompts = prompts_of(self.reward)
            longest = max(len(prompt.ids) - 1 + prompt.max_tokens for prompt in prompts)
            source = Rollouts(self.reward, cfg.objective.group_size)
            return TrainingSet(GRPO, prompts, [], source, longest)
        sample = held_out.sample(cfg.trainer.eval_examples)
        watched = [held_out.examples[at] for at in sample]
        how = cfg.trainer, hardware, self.store
        if self.teacher:
            key = [self.teacher.inputs(), tokenizer_key(self.blueprint.tokenizer)]
            objective = cfg.objective
            lesson = Distillation(
                self._teacher, key, objective.top_k, objective.teacher_weight, *how
            )
            return TrainingSet(lesson.loss, lesson.taught(train.examples, train.key), watched)
        if cfg.objective.name != "dpo":
            return TrainingSet(SFT, train.examples, watched)
        if cfg.optimizer.lr > _HIGHEST_DPO_RATE * (10 if cfg.model.lora_rank else 1):
            console.warn(
                f"at optimizer.lr={cfg.optimizer.lr:g}, DPO can ruin the replies while "
                "preference_accuracy rises. +experiment=dpo uses 1e-5."
            )
        start, build = self.blueprint.inputs(), self._reference
        return TrainingSet(
            dpo(cfg.objective.beta),
            with_reference(train.examples, [start, train.key], build, *how),
            watched and with_reference(watched, [start, held_out.key, sample], build, *how),
        )

    def _teacher(self) -> nn.Module:
        assert self.teacher is not None
        ids = ids_in(self.blueprint.tokenizer, self.teacher.tokenizer)
        return self._checked(keep_tokens(self.teacher.build(), ids))

    def _reference(self) -> nn.Module:
        return self._checked(self.blueprint.build())

    def _checked(self, model: nn.Module) -> nn.Module:
        guards.check_fits_model(model, self.data.train.max_id, self.data.train.max_tokens)
        return model
