"""Fitting the full fine-tune and the search into `shrink.minutes`."""

import math
import time
from dataclasses import replace
from pathlib import Path

import torch

from cogexp.core import console
from cogexp.core.files import read_json, write_json
from cogexp.core.store import Store
from cogexp.making.prune.shapes import shape_of
from cogexp.making.prune.stage import AUGMENTED_TOKENS, RECOVERY_TOKENS, token_cost
from cogexp.models.compute.device import Hardware, choose_hardware
from cogexp.models.compute.matmul import project
from cogexp.training.inputs import Inputs

# A poor full model teaches poorly, and would make any small one look good.
_FULL_TOKENS, _MOST_EPOCHS = 500_000, 3
_OF_THE_PEAK = 0.3  # that a step on short rows reaches
# Of the time: the full model's most, and all training's. The rest goes to quantizing and scoring.
_FULL_SHARE, _TRAINING_SHARE, _SIZES = 0.3, 0.7, 5
_FILE = "speed.json"


def planned(inputs: Inputs) -> Inputs:
    """With the steps of the full fine-tune, and the effort of the search, that the time allows."""
    cfg, examples = inputs.cfg, inputs.data.train.examples
    trainer, shrink = cfg.trainer, cfg.shrink
    per_epoch = math.ceil(len(examples) / trainer.global_batch_size)
    usual = math.ceil(trainer.epochs * per_epoch)
    cost = token_cost(examples, trainer.global_batch_size)
    affordable = math.ceil(_FULL_TOKENS / cost / trainer.global_batch_size)
    steps = max(usual, min(affordable, _MOST_EPOCHS * per_epoch))
    if shrink.minutes:
        hardware = choose_hardware(trainer.device, cfg.precision.name)
        per_token = 6 * shape_of(inputs.blueprint.transformers_config()).weights
        tokens = 60 * shrink.minutes * _OF_THE_PEAK * _peak(hardware, inputs.store) / per_token
        per_step = cost * trainer.global_batch_size
        most = math.ceil(_FULL_SHARE * tokens / per_step)
        left = max(_TRAINING_SHARE * tokens - min(most, steps) * per_step, 0)
        asking = (cost * len(examples) + AUGMENTED_TOKENS) / 3  # the teacher's pass is forward only
        effort = min(shrink.effort, left / (_SIZES * RECOVERY_TOKENS + asking))
        if most < steps or effort < shrink.effort:
            console.warn(
                f"To keep to shrink.minutes={shrink.minutes:g}, the full model gets "
                f"{min(most, steps):,} of {steps:,} steps, and each smaller one "
                f"{effort / shrink.effort if shrink.effort else 1:.0%} of its training. "
                "With more time, a smaller file may hold."
            )
        steps, shrink = min(most, steps), replace(shrink, effort=effort)
    if trainer.max_steps is None and steps != usual:
        trainer = replace(trainer, max_steps=steps)
    return replace(inputs, cfg=replace(cfg, trainer=trainer, shrink=shrink))


def _peak(hardware: Hardware, store: Store) -> float:
    """FLOP a second. It is stored, so that a run that goes on after a kill makes the same plan."""

    def measure(folder: Path) -> None:
        size, times = 4096 if hardware.device.type == "cuda" else 1024, []
        matrix = torch.randn(size, size, device=hardware.device).to(hardware.dtype)
        for _ in range(10):
            start = time.perf_counter()
            project(matrix, matrix)[0, 0].item()
            times.append(time.perf_counter() - start)
        write_json(folder / _FILE, 2 * size**3 / min(times))

    name = torch.cuda.get_device_name() if hardware.device.type == "cuda" else str(hardware.device)
    inputs = {
        "on": [
            name,
            hardware.precision,
            torch.get_num_threads(),
            sorted(map(str, torch.cpu.get_capabilities().items())),
        ]
    }
    return read_json(store.get("speed", inputs, measure, "this machine's speed").path / _FILE)
