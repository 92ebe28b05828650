"""Training a tuned file on its own grids, with the unquantized model as the teacher.

The model's weights are always exactly what the file would hold. Behind each integer lies a latent
real number, which gathers the gradients as if rounding were not there (straight-through).
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cogexp.core import console
from cogexp.core.config.training import OptimizerConfig, TrainerConfig
from cogexp.core.console import counted
from cogexp.core.store import fingerprint
from cogexp.data.examples import Example
from cogexp.making.quantize.calibration import shuffled_examples
from cogexp.making.quantize.tuned.study import Study
from cogexp.making.quantize.tuned.tuner import stored_rows
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.grids import GRIDS, Grid, Rounded
from cogexp.models.compute.heap import release_memory
from cogexp.models.families import family_of
from cogexp.models.loading import load_model
from cogexp.runtime.llama.files import decoded
from cogexp.runtime.llama.header import read_header
from cogexp.training.distillation import Distillation
from cogexp.training.loop import ShuffledBatches
from cogexp.training.objective import Objective

_SMALLEST_FP16 = 2.0**-24

VERSION = 2
_TOP_TOKENS = 64
_STEP_TOKENS, _MOST_ROWS, _MOST_EPOCHS = 2048, 32, 20
# A coarse grid needs the weights to find other places on it. A fine one needs only nudging.
_COARSE_BITS = 3


@dataclass(frozen=True)
class Rates:
    """How far Adam may move each kind of number in a step."""

    levels: float  # in steps of the grid
    scales: float  # relative
    others: float  # the norms and biases, which the file holds in F32


class OnGrid:
    """One of the file's matrices, as a part of one of the model's weights."""

    def __init__(
        self, weight: Tensor, part: Callable[[Tensor], Tensor], grid: Grid, start: Rounded
    ) -> None:
        """`part` gives a view [outputs, inputs] of the weight, or of its gradient."""
        self.weight, self.part, self.grid = weight, part, grid
        sharing = grid.stored_block // grid.block
        self.levels = start.levels
        scales = start.scales.unflatten(1, (-1, sharing))  # [rows, stored blocks, sharing, 2]
        self._units = (
            start.units.unflatten(1, (-1, sharing))[:, :, :1] if grid.multiples else scales
        )
        self.growth = torch.zeros_like(self._units)  # the logarithm of a factor on each unit
        self.counts = (scales / self._units).round() if grid.multiples else None

    def latents(self) -> list[Tensor]:
        return [self.levels, self.growth, *([] if self.counts is None else [self.counts])]

    def rounded(self) -> Rounded:
        units = (self._units * self.growth.exp()).half().float()
        scales = units
        if self.counts is not None:
            units = units.masked_fill(units == 0, _SMALLEST_FP16)
            scales = self.counts.round() * units
        return Rounded(
            self.grid.nearest(self.levels),
            scales.flatten(1, 2),
            units.expand_as(scales).flatten(1, 2),
        )

    def take_gradients(self) -> None:
        assert self.weight.grad is not None
        now, grad = self.rounded(), self.part(self.weight.grad).unflatten(1, (-1, self.grid.block))
        offsets = grad.sum(-1) * self.grid.has_offset
        slopes = torch.stack([now.levels.mul_(grad).sum(-1), offsets], -1)
        shape = *self.growth.shape[:2], -1, 2
        self.growth.grad = (slopes * now.scales).view(shape).sum(2, keepdim=True)
        if self.counts is not None:
            self.counts.grad = (slopes * now.units).view(shape)
        self.levels.grad = grad.mul_(now.scales[..., :1]).contiguous()

    def settle(self) -> None:
        """Keep the latents within reach of the grid, and give the model what they round to."""
        levels, multiples = self.grid.levels, self.grid.multiples
        self.levels.clamp_(levels[0] - 0.49, levels[-1] + 0.49)
        if multiples and self.counts is not None:
            self.counts[..., 0].clamp_(multiples[0], multiples[-1])
            self.counts[..., 1].clamp_(-multiples[-1], 0)
        self.part(self.weight.data).copy_(self.rounded().values())


class GridAdam(torch.optim.AdamW):
    def __init__(self, matrices: Sequence[OnGrid], others: Sequence[Tensor], rates: Rates) -> None:
        self._matrices = matrices
        by_rate = defaultdict(list, {rates.others: list(others)})  # each group costs a call
        for matrix in matrices:
            grid = matrix.grid
            step = (grid.levels[-1] - grid.levels[0]) / (len(grid.levels) - 1)
            own = (rates.levels * step, rates.scales, rates.levels)
            for latent, rate in zip(matrix.latents(), own, strict=False):
                by_rate[rate].append(latent)
        groups = [{"params": latents, "lr": rate} for rate, latents in by_rate.items()]
        # Gradients in steps of a grid are tiny, and the usual epsilon would drown them.
        super().__init__(groups, betas=(0.9, 0.99), eps=1e-14, weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for matrix in self._matrices:
            matrix.take_gradients()
        super().step()
        for matrix in self._matrices:
            matrix.settle()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad()
        for matrix in self._matrices:
            matrix.weight.grad = None

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"latents": self._latents()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for latent, saved in zip(self._latents(), state_dict["latents"], strict=True):
            latent.copy_(saved)

    def _latents(self) -> list[Tensor]:
        return [latent for matrix in self._matrices for latent in matrix.latents()]


_COARSE, _FINE = (1_000_000, Rates(0.02, 3e-3, 1e-3)), (250_000, Rates(0.01, 5e-4, 1e-4))
# Integers that change by chance undo the tuner's work, and cost about this much KL divergence.
# From a better start, their rate is held to `_WALK` / √steps, so that chance alone changes none.
_COST_OF_CHANCE, _WALK = 0.4, 0.1
_CHECKED_STEPS = 3


@dataclass
class GridTraining:
    study: Study
    start: Path  # the folder in which the tuner left each matrix's place on its grid
    path: Path  # a copy of the tuned file, which takes the trained values
    trainer: TrainerConfig
    hardware: Hardware

    def __post_init__(self) -> None:
        self.header = read_header(self.path)
        self.tensors = {tensor.name: tensor for tensor in self.header.tensors}
        # Loss scaling would miss the gradients of the latents, which come later.
        if self.hardware.precision == "fp16":
            self.hardware = replace(self.hardware, precision="fp32")
        self.distillation = Distillation(
            teacher=partial(load_model, self.study.model, torch.float32),
            teacher_key=self.study.reference.key,
            top_k=_TOP_TOKENS,
            teacher_weight=1.0,
            trainer=replace(self.trainer, max_grad_norm=0.0),
            hardware=self.hardware,
            store=self.study.store,
        )

    def run(self, work: Path) -> None:
        tokens, rates = _COARSE if self.header.bits_per_weight < _COARSE_BITS else _FINE
        tokens = self.study.cfg.training_tokens or tokens
        examples = self._taught(tokens)
        length = sum(len(example.ids) for example in examples) / len(examples)
        rows = min(max(round(_STEP_TOKENS / length), 1), _MOST_ROWS)
        batches = ShuffledBatches(examples, rows, seed=0)
        steps = min(math.ceil(tokens / length / rows), _MOST_EPOCHS * batches.steps_per_epoch)
        console.say(
            f"Training {self.path.stem} on its grid: {counted(steps, 'step')} of {rows} rows."
        )
        self._train(batches, steps, rates, work)
        release_memory()

    def _taught(self, tokens: int) -> Sequence[Example]:
        examples = self.study.general_text()
        rows = (
            x for x in shuffled_examples(self.study.calibration, self.header) if x.trained.any()
        )
        # The tuned weights are fitted to these, which hides their errors, so they come last.
        fitted = list(islice(rows, self.study.own_rows()))
        for example in chain(rows, fitted):
            examples.append(example)
            tokens -= len(example.ids)
            if tokens <= 0:
                break
        key = fingerprint([[x.ids.tolist(), x.trained.tolist()] for x in examples])
        return self.distillation.taught(examples, key)

    def _train(self, batches: ShuffledBatches, steps: int, rates: Rates, work: Path) -> None:
        model = load_model(self.study.model, torch.float32).to(self.hardware.device)
        matrices, vectors = self._hold_to_file(model)
        start = self._divergence(model, batches)
        if start < _COST_OF_CHANCE:
            rates = replace(rates, levels=min(rates.levels, _WALK / math.sqrt(steps)))
        self.distillation.train(
            model,
            batches,
            steps,
            OptimizerConfig(schedule="linear"),
            work,
            seed=0,
            longest=max(len(example.ids) for example in batches.examples),
            optimizer=GridAdam(list(matrices.values()), list(vectors.values()), rates),
        )
        end = self._divergence(model, batches)
        change = f"from {start:.4f} to {end:.4f} on training rows"
        if end <= start:
            console.say(f"Training took {self.path.stem}'s KL divergence {change}.")
            self._write(model, matrices, vectors)
        else:
            console.warn(
                f"Training raised {self.path.stem}'s KL divergence {change}, so the file keeps "
                "its tuned values. More gguf_eval.training_tokens may help."
            )

    @torch.no_grad()
    def _divergence(self, model: Any, batches: ShuffledBatches) -> float:
        rows = list(chain.from_iterable(islice(batches.from_step(0), _CHECKED_STEPS)))
        objective, loss = Objective(model.eval(), self.hardware.device), self.distillation.loss
        groups = objective.split(rows, self.trainer.micro_tokens or self.hardware.micro_tokens)
        with self.hardware.autocast():
            return sum(float(objective(group, 1 / loss.count(rows), loss)) for group in groups)

    def _write(self, model: Any, matrices: dict[str, OnGrid], vectors: dict[str, Tensor]) -> None:
        family = family_of(model.config)
        assert family is not None
        for name, matrix in matrices.items():
            encoded = matrix.grid.encode(matrix.rounded()).cpu()
            order = family.adapt(name, torch.arange(len(encoded))[:, None], model.config).flatten()
            stored_rows(self.path, self.tensors[name])[:] = encoded[order].numpy()
        for name, vector in vectors.items():
            for own, values in family.in_gguf(name, vector.detach().cpu(), model.config).items():
                stored_rows(self.path, self.tensors[own]).view(np.float32)[:] = values.numpy()

    def _hold_to_file(self, model: Any) -> tuple[dict[str, OnGrid], dict[str, Tensor]]:
        """The matrices on a grid by their names in the file, and the vectors by the model's."""
        matrices, vectors = {}, {name: x for name, x in model.named_parameters() if x.dim() == 1}
        for weight, name, part, order in _matrices_of(model):
            tensor = self.tensors[name]
            if grid := GRIDS.get(tensor.type_name):
                start = Rounded.load(self.start / f"{name}.grid", self.hardware.device)
                matrices[name] = OnGrid(weight, part, grid, start)
                matrices[name].settle()
            elif (values := decoded(stored_rows(self.path, tensor), tensor.type)) is not None:
                part(weight.data).copy_(torch.from_numpy(values)[order.argsort()])
        moving = {id(x) for x in (*vectors.values(), *(x.weight for x in matrices.values()))}
        for weight in model.parameters():
            weight.requires_grad_(id(weight) in moving)
        return matrices, vectors


def _matrices_of(model: Any) -> Iterator[tuple[Tensor, str, Callable[[Tensor], Tensor], Tensor]]:
    """Each weight, a tensor that it becomes, the view of that, and the order of its rows."""
    family = family_of(model.config)
    assert family is not None
    for name, weight in model.named_parameters():
        path = name.rpartition(".")[0]
        names = family.gguf_names(path, model.config) if weight.dim() == 2 else ()
        is_turned = type(model.get_submodule(path)).__name__ == "Conv1D"
        for at, own in enumerate(f"{x}.weight" for x in names):
            part = partial(_piece, at, len(names), is_turned)
            rows = torch.arange(len(part(weight)))[:, None]
            yield weight, own, part, family.adapt(own, rows, model.config).flatten()


def _piece(at: int, count: int, is_turned: bool, weight: Tensor) -> Tensor:
    return (weight.mT if is_turned else weight).chunk(count)[at]
