"""Taking the fast path only where it is shown to give the plain path's result."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cogexp.core import console
from cogexp.core.errors import first_line
from cogexp.data.examples import Example
from cogexp.models.compute.device import Hardware
from cogexp.models.families import family_of
from cogexp.models.parts import is_stateful, trainable, without_adapter
from cogexp.training.fast.objective import PackedObjective
from cogexp.training.guards import is_out_of_memory
from cogexp.training.objective import Objective

_PROBE_TOKENS = 32
# Relative. With 16-bit weights, rounding alone moves a gradient by a few percent.
_TOLERANCE_FP32, _TOLERANCE_16_BIT = 1e-3, 0.15
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "window_size")


def choose_objective(
    model: nn.Module,
    hardware: Hardware,
    examples: Sequence[Example],
    longest: int,
    *,
    fast: bool,
    stateful_rows: int = 1,
    training: bool = True,
) -> Objective:
    """`examples` are a few from the training data, whose longest has `longest` tokens.

    Without `training`, only the forward pass is compared.
    """
    if not training:
        model.requires_grad_(False)
    plain = Objective(model, hardware.device, stateful_rows if is_stateful(model) else None)
    if not fast:
        return plain
    reason = _known_obstacle(model, longest)
    if reason is None:
        try:
            packed = PackedObjective(model, hardware.device)
            reason = _difference(plain, packed, _probes(model, examples, longest), hardware)
        except Exception as error:  # any model may come here, and fail in any way
            if is_out_of_memory(error):
                raise
            reason = first_line(error)
    if reason is None:
        return packed
    console.say(f"Training on padded rows, since the fast path does not suit this model: {reason}.")
    return plain


def _known_obstacle(model: nn.Module, longest: int) -> str | None:
    inner = without_adapter(model)
    if is_stateful(model):
        return "it has state, so its examples are never joined"
    if not type(inner).forward.__module__.startswith("transformers."):
        return "its forward pass is its own"
    if not getattr(inner, "_supports_attention_backend", False):
        return "its attention cannot be replaced"
    # A slight leak from one example into the next could pass the probe.
    if not family_of(inner.config) and any(isinstance(x, nn.Conv1d) for x in inner.modules()):
        return "it has recurrent or convolution layers, which would run on into the next example"
    # These change the frequencies with the longest row of a pass, which no short probe shows.
    rope = getattr(inner.config, "rope_parameters", None) or {}
    is_short = longest <= rope.get("original_max_position_embeddings", 0)
    if "dynamic" in str(rope) or ("longrope" in str(rope) and not is_short):
        return "its rotary embedding depends on the row's length"
    if getattr(inner.config, "final_logit_softcapping", None):
        return "its logits have a soft cap"
    return None


def _probes(model: nn.Module, examples: Sequence[Example], longest: int) -> list[Example]:
    """Short rows of real tokens: two that share a prefix, and one apart.

    The first reaches past any attention window that the data reaches past.
    """
    config = without_adapter(model).config
    windows = [getattr(config, key, None) or longest for key in _WINDOW_KEYS]
    reach = max([window for window in windows if window < longest], default=0)
    short = min(_PROBE_TOKENS, longest)
    tokens = np.concatenate([example.ids[-_PROBE_TOKENS:] for example in examples])
    first = np.resize(tokens, min(reach + _PROBE_TOKENS, longest))
    second = np.concatenate([first[: short // 2], tokens[::-1]])[:short]
    third = np.resize(tokens[len(tokens) // 2 :], max(short - 5, 2))
    return [
        Example(ids, np.arange(len(ids)) >= max(len(ids) - 3 * short // 4, 1))
        for ids in (first, second, third)
    ]


def _difference(
    plain: Objective, packed: Objective, probes: list[Example], hardware: Hardware
) -> str | None:
    """In fp32, where a slight fault shows, and then with the kernels that training will use."""
    exact = all(parameter.dtype == torch.float32 for parameter in plain.parameters())
    checks: list[tuple[Any, float]] = [(nullcontext, _TOLERANCE_FP32)] * exact
    if hardware.precision != "fp32" or not exact:
        checks.append((hardware.autocast, _TOLERANCE_16_BIT))
    return next(filter(None, (_gap(plain, packed, probes, *check) for check in checks)), None)


def _gap(
    plain: Objective, packed: Objective, probes: list[Example], precision: Any, tolerance: float
) -> str | None:
    was_training = plain.model.training
    plain.model.eval()  # no dropout
    try:
        loss, grads = _loss_and_gradients(plain, probes, precision)
        fast_loss, fast_grads = _loss_and_gradients(packed, probes, precision)
    finally:
        plain.model.train(was_training)
    norm = torch.nn.utils.get_total_norm(grads)
    gap = torch.nn.utils.get_total_norm([a.sub_(b) for a, b in zip(grads, fast_grads, strict=True)])
    if not abs(fast_loss - loss) <= tolerance / 10 * max(abs(loss), 1):
        return f"on a few examples its loss is {fast_loss:.4f} where the plain one is {loss:.4f}"
    if not gap <= tolerance * norm:
        return f"on a few examples its gradient differs by {gap / norm:.1%}"
    return None


def _loss_and_gradients(
    objective: Objective, examples: list[Example], precision: Any
) -> tuple[float, list[Tensor]]:
    parameters = list(trainable(objective.model).values())
    scale = 1 / sum(int(example.trained.sum()) for example in examples)
    with objective.active():
        with precision():
            loss = objective(examples, scale)
        grads = torch.autograd.grad(loss, parameters, materialize_grads=True) if parameters else ()
    return loss.item(), list(grads)
