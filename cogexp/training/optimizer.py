"""The optimizer, and the learning rate at each step."""

import inspect
import math
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from cogexp.config import targets
from cogexp.config.optimizer import OptimizerConfig
from cogexp.errors import ConfigError
from cogexp.models.parts import trainable


def build_optimizer(model: nn.Module, cfg: OptimizerConfig) -> torch.optim.Optimizer:
    weights = list(trainable(model).values())
    # Norms and biases are the one-dimensional weights.
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.dim() > 1]},
        {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    arguments = {"lr": cfg.lr, **cfg.arguments}
    if "weight_decay" in inspect.signature(targets.load("optimizer", cfg._target_)).parameters:
        arguments["weight_decay"] = cfg.weight_decay
    elif cfg.weight_decay:
        raise ConfigError(f"{cfg._target_} has no weight decay. Pass optimizer.weight_decay=0.")
    if cfg._target_ == "torch.optim.AdamW" and not {"foreach", "differentiable"} & set(arguments):
        arguments.setdefault("fused", True)  # one pass over memory instead of a dozen
    used = [group for group in groups if group["params"]]
    return targets.build("optimizer", cfg._target_, arguments, used)


def build_schedule(optimizer: torch.optim.Optimizer, cfg: OptimizerConfig, steps: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda done: lr_factor(cfg, steps, done))


def lr_factor(cfg: OptimizerConfig, steps: int, done: int) -> float:
    """The share of the peak rate that the step after `done` steps takes, as in transformers."""
    warmup = math.ceil(cfg.warmup_ratio * steps) if cfg.warmup_steps is None else cfg.warmup_steps
    if cfg.warmup_steps is None:
        warmup = min(warmup, steps - 1)  # or a run of one step would take it at rate 0
    if done < warmup:
        return done / warmup
    if cfg.schedule == "constant":
        return 1.0
    start = warmup
    if cfg.schedule == "wsd":
        start = max(warmup, steps - math.ceil(cfg.decay_ratio * steps))
    gone = min(max(done - start, 0) / max(steps - start, 1), 1)
    left = (1 + math.cos(math.pi * gone)) / 2 if cfg.schedule == "cosine" else 1 - gone
    return cfg.min_lr_ratio + (1 - cfg.min_lr_ratio) * left
