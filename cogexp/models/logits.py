"""A model's logits in fp32, and how far two sets of them differ."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.nn.utils import parametrize

Logits = NDArray[np.float32]
_WITNESS_TOKENS = 32


@dataclass(frozen=True)
class Witness:
    """What a model predicted as training left it, for the file that ships to be held to."""

    ids: list[int]
    logits: Logits
    frozen: str  # the type that frozen weights were rounded to for training, or "" for none

    @classmethod
    def of(cls, model: Any, ids: ArrayLike, frozen: str) -> Self:
        last = np.asarray(ids)[-_WITNESS_TOKENS:].tolist()
        return cls(last, fp32_logits(model, last), frozen)

    def save(self, path: Path) -> None:
        np.savez(path, ids=self.ids, logits=self.logits, frozen=self.frozen)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            return cls(saved["ids"].tolist(), saved["logits"], str(saved["frozen"]))


def logit_error(wanted: Logits, got: Logits) -> float:
    """RMS error over RMS spread, with each position's mean removed, since softmax ignores it."""
    width = min(wanted.shape[1], got.shape[1])  # llama.cpp's converter drops some padding
    wanted, got = wanted[:, :width], got[:, :width]
    error = (got - wanted).var(axis=1).mean(dtype=np.float64)
    return float(np.sqrt(error / max(wanted.var(axis=1).mean(dtype=np.float64), 1e-12)))


class _AsFloat32(torch.nn.Module):
    def __init__(self, through: torch.dtype) -> None:
        super().__init__()
        self.through = through

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.through).float()


def fp32_logits(model: Any, ids: list[int], rounded_to: torch.dtype = torch.float32) -> Logits:
    """[len(ids), vocabulary]. Weights stay as they are held, and widen on each use.

    `rounded_to` is a type that the matrices pass through, as they do in a file.
    """
    widened = []
    for path, module in list(model.named_modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            rounded = weight.dim() > 1 and not path.endswith(".wpe")  # positions stay in F32
            through = rounded_to if rounded else torch.float32
            if weight.is_floating_point() and {weight.dtype, through} != {torch.float32}:
                parametrize.register_parametrization(module, name, _AsFloat32(through), unsafe=True)
                widened.append((module, name))
        if hasattr(module, "scalar_embed_scale"):  # Gemma rounds it to the weights' type
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    try:
        with torch.no_grad():
            row = torch.tensor([ids], device=next(model.parameters()).device)
            return model.eval()(input_ids=row, use_cache=False).logits[0].float().cpu().numpy()
    finally:
        for module, name in widened:
            parametrize.remove_parametrizations(module, name, leave_parametrized=False)
