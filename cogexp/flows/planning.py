"""How long to train: enough steps for small data, and no more than `shrink.minutes` allows."""

import math
import time
from dataclasses import replace
from pathlib import Path

import torch

from cogexp.core import console
from cogexp.core.files import read_json, write_json
from cogexp.core.store import Store
from cogexp.data import bundled
from cogexp.evaluate.task import task_of
from cogexp.making.prune.shapes import shape_of
from cogexp.making.prune.stage import AUGMENTED_TOKENS, RECOVERY_TOKENS, token_cost
from cogexp.models.compute.device import Hardware, choose_hardware
from cogexp.models.compute.matmul import project
from cogexp.training.inputs import Inputs

# One epoch of a small file teaches next to nothing. Free text is soon learnt by heart, though.
_FEWEST_STEPS, _FEWEST_ON_FREE_TEXT, _MOST_REPEATS = 100, 30, 20
# A search's full model gets more, as far as that is cheap: a poor one teaches poorly, and would
# make any small one look good.
_SEARCH_EPOCHS, _SEARCH_TOKENS = 3, 500_000
_OF_THE_PEAK, _TEACHER_OF_THE_PEAK = 0.3, 0.5  # that a step on short rows reaches
# Of the time: the full model's most, and all training's. The rest goes to quantizing and scoring.
_FULL_SHARE, _TRAINING_SHARE, _SIZES = 0.3, 0.7, 5
_FILE = "speed.json"


def planned(inputs: Inputs) -> Inputs:
    """With `trainer.epochs` resolved, and a search's training cut to the time that it has."""
    cfg = inputs.cfg
    trainer = replace(cfg.trainer, epochs=cfg.trainer.epochs or _epochs(inputs))
    inputs = replace(inputs, cfg=replace(cfg, trainer=trainer))
    return _within_the_time(inputs, cfg.shrink.minutes) if cfg.shrink.minutes else inputs


def _steps_per_epoch(inputs: Inputs) -> int:
    return math.ceil(len(inputs.data.train.examples) / inputs.cfg.trainer.global_batch_size)


def _epochs(inputs: Inputs) -> float:
    cfg, train, epochs = inputs.cfg, inputs.data.train, 1
    if cfg.trainer.max_steps is not None:
        return epochs
    # The bundled orders are there for a quick first run.
    if cfg.data.path != bundled.RTS and _steps_per_epoch(inputs) < _FEWEST_STEPS:
        is_free = task_of(train).kind in (None, "text") or cfg.objective.name == "dpo"
        fewest = _FEWEST_ON_FREE_TEXT if is_free else _FEWEST_STEPS
        epochs = min(math.ceil(fewest / _steps_per_epoch(inputs)), _MOST_REPEATS)
    if not cfg.shrink.search:
        return epochs
    tokens = token_cost(train.examples, cfg.trainer.global_batch_size) * len(train.examples)
    return max(epochs, min(_SEARCH_TOKENS / tokens, _SEARCH_EPOCHS))


def _within_the_time(inputs: Inputs, minutes: float) -> Inputs:
    cfg, examples = inputs.cfg, inputs.data.train.examples
    trainer, shrink = cfg.trainer, cfg.shrink
    hardware = choose_hardware(trainer.device, cfg.precision.name)
    per_token = 6 * shape_of(inputs.blueprint.transformers_config()).weights
    tokens = 60 * minutes * _OF_THE_PEAK * _peak(hardware, inputs.store) / per_token
    cost, cuts = token_cost(examples, trainer.global_batch_size), []
    per_step, steps = cost * trainer.global_batch_size, trainer.max_steps
    if steps is None:  # steps that the user named are never cut
        usual = math.ceil((trainer.epochs or 1) * _steps_per_epoch(inputs))
        if (steps := min(usual, math.ceil(_FULL_SHARE * tokens / per_step))) < usual:
            trainer = replace(trainer, max_steps=steps)
            cuts.append(f"the full model gets {steps:,} of {usual:,} steps")
    left = max(_TRAINING_SHARE * tokens - steps * per_step, 0)
    asking = (cost * len(examples) + AUGMENTED_TOKENS) / 3  # the teacher's pass is forward only
    if (effort := left / (_SIZES * RECOVERY_TOKENS + asking)) < shrink.effort:
        cuts.append(f"each smaller model gets {effort / shrink.effort:.0%} of its training")
        shrink = replace(shrink, effort=effort)
    if cuts:
        console.warn(
            f"To keep to shrink.minutes={minutes:g}, {', and '.join(cuts)}. "
            "With more time, a smaller file may hold."
        )
    return replace(inputs, cfg=replace(cfg, trainer=trainer, shrink=shrink))


def effort_within(minutes: float, work: float, hardware: Hardware, store: Store) -> float:
    """The share of a task model's `work`, in FLOP, that there is time for."""
    share = 60 * minutes * _TRAINING_SHARE * _TEACHER_OF_THE_PEAK * _peak(hardware, store) / work
    if share < 1:
        console.warn(
            f"To keep to shrink.minutes={minutes:g}, the teacher and its student get {share:.0%} "
            "of their training."
        )
    return min(share, 1.0)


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
