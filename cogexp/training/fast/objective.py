"""The forward pass on packed rows, with the output head and the loss in one step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cogexp.data.examples import Example
from cogexp.models.compute import layers, packing
from cogexp.models.compute.attention import PACKED, Layout
from cogexp.models.compute.matmul import compute_dtype, project, weight_gradient
from cogexp.models.families import CONVOLUTION, family_of
from cogexp.models.parts import without_adapter
from cogexp.training.losses import OnLogProbs, Output
from cogexp.training.objective import Objective

_CHUNK_BYTES = 2**26
_CACHED_LOGITS = 2**19  # the softmax's several passes then stay in a processor's cache


@dataclass
class HeadOutput:
    hidden: Tensor  # [trained, width]
    head: torch.nn.Linear
    labels: Tensor
    own_loss: Tensor | None = None

    def total(self, tokens: Tensor, loss: OnLogProbs, scale: float, whole: bool = False) -> Tensor:
        hidden, head = self.hidden.to(compute_dtype(self.hidden)), self.head
        chunks = [slice(None)] if whole else _chunks(hidden, head.weight)
        with torch.autocast(hidden.device.type, enabled=False):
            wanted = torch.is_grad_enabled()
            return _HeadLoss.apply(
                hidden, head.weight, head.bias, tokens, loss, chunks, scale, wanted
            )

    def logits(self) -> Tensor:
        """With no gradient."""
        hidden = self.hidden.detach().to(compute_dtype(self.hidden))
        return _logits(hidden, self.head.weight.detach(), self.head.bias)

    def log_probs(self) -> Iterator[Tensor]:
        hidden = self.hidden.detach().to(compute_dtype(self.hidden))
        weight = self.head.weight.detach()
        for rows in _chunks(hidden, weight):
            yield _logits(hidden[rows], weight, self.head.bias).log_softmax(-1, dtype=torch.float32)


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    count = math.ceil(len(hidden) * len(weight) * hidden.element_size() / _CHUNK_BYTES)
    size = math.ceil(len(hidden) / count)
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = project(hidden, weight)
    return logits if bias is None else logits.add_(bias.detach())


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, in the forward pass.

    `scale` comes in here, not afterwards, so that fp16 loss scaling protects these gradients too.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        tokens: Tensor,
        loss: OnLogProbs,
        chunks: list[slice],
        scale: float,
        gradients_wanted: bool,
    ) -> Tensor:
        wants_hidden, wants_weight, wants_bias = (
            gradients_wanted and needed for needed in ctx.needs_input_grad[:3]
        )
        grad_hidden: list[Tensor] = []
        grad_weight: Tensor | None = None
        grad_bias: Any = 0
        weight = weight if hidden.is_cpu else weight.to(hidden.dtype)
        total = torch.zeros((), device=hidden.device)
        for rows in chunks:
            grad = _logits(hidden[rows], weight, bias)
            picked = grad.gather(1, tokens[rows]).float() - _softmax_in_place(grad)
            with torch.set_grad_enabled(gradients_wanted):
                part = loss(picked.requires_grad_(), rows) * scale
            total += part
            if not gradients_wanted:
                continue
            # Through the log-softmax: each picked token's own slope, less their sum times p.
            (slopes,) = torch.autograd.grad(part, picked)
            shared = slopes.sum(1, keepdim=True)
            grad.mul_(-shared.to(grad.dtype))
            grad.scatter_(1, tokens[rows], (slopes - shared * picked.exp()).to(grad.dtype))
            if wants_hidden:
                grad_hidden.append(project(grad, weight.mT))
            if wants_weight:
                grad_weight = weight_gradient(grad, hidden[rows], grad_weight)
            if wants_bias:
                grad_bias += grad.sum(0, dtype=torch.float32)
        ctx.grads = (
            torch.cat(grad_hidden) if wants_hidden else None,
            grad_weight,
            grad_bias if wants_bias else None,
        )
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads, ctx.grads = ctx.grads, None
        if not (grad.is_cpu and grad == 1):  # looking would make a GPU wait
            grads = [None if part is None else part.mul_(grad) for part in grads]
        return *grads, *[None] * 5


def _softmax_in_place(logits: Tensor) -> Tensor:
    """Gives each row's log-sum-exp, as [rows, 1]."""
    totals = torch.empty(len(logits), 1, device=logits.device)
    rows = max(_CACHED_LOGITS // logits.shape[1], 1) if logits.is_cpu else len(logits)
    for part, total in zip(logits.split(rows), totals.split(rows), strict=True):
        exact = part.float()
        top = exact.amax(1, keepdim=True)
        mass = exact.sub_(top).exp_().sum(1, keepdim=True)
        part.copy_(exact.div_(mass))
        total.copy_(top + mass.log())
    return totals


class PackedObjective(Objective):
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(model, device)
        inner = without_adapter(model)
        family = family_of(inner.config)
        self._logit_scale = family.multipliers(inner.config).logits if family else 1.0
        self._forwards = layers.lean_forwards(inner, device)
        parts = family.parts(inner) if family else []
        for body in (inner.get_submodule(x.body) for x in parts if x.kind == CONVOLUTION):
            self._forwards[body] = partial(self._convolution, body)
        # Nothing attends to the last layer's output, so it matters only where it predicts.
        last = [parts[-1].body, parts[-2].writer] if parts else []
        if last and len(parts[-2].readers) > 1:
            last.append(parts[-2].readers[0])  # the queries
        for module in (x for x in map(inner.get_submodule, last) if "forward" not in vars(x)):
            usual = self._forwards.get(module, module.forward)
            self._forwards[module] = partial(self._where_it_predicts, usual)

    def split(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        return packing.split(examples, budget)

    @contextmanager
    def active(self) -> Iterator[None]:
        config = without_adapter(self.model).config
        usual, config._attn_implementation = config._attn_implementation, PACKED
        try:
            with layers.swapped(self._forwards), layers.lean_rotary(without_adapter(self.model)):
                yield
        finally:
            config._attn_implementation = usual

    def predict(self, rows: Sequence[Example], with_own_loss: bool = False) -> Output:
        return self.predict_packed(packing.pack(rows))

    def predict_packed(self, pack: packing.Pack, layout: Any = None) -> HeadOutput:
        """A `layout` of the caller's own takes the place of the pack's, in every attention."""
        ids, positions, predictors, labels = (
            torch.from_numpy(values).to(self.device)
            for values in (pack.ids, pack.positions, pack.predictors, pack.labels)
        )
        model, self._layout = without_adapter(self.model), layout or Layout(pack, self.device)
        self._predicting = torch.from_numpy(np.unique(pack.predictors)).to(self.device)
        hidden = model.base_model(
            input_ids=ids[None],
            position_ids=positions[None],
            use_cache=False,
            packed_layout=self._layout,
        ).last_hidden_state[0]
        hidden = hidden.index_select(0, predictors) * self._logit_scale
        return HeadOutput(hidden, _head(model), labels)

    def _convolution(self, module: nn.Module, hidden_states: Tensor, **_: Any) -> Tensor:
        return layers.packed_convolution(module, hidden_states, self._layout)

    def _where_it_predicts(self, forward: layers.Forward, hidden: Tensor) -> Tensor:
        return layers.only_at(self._predicting, forward, hidden)


def _head(model: Any) -> nn.Linear:
    head = model.get_output_embeddings()
    if hasattr(head, "modules_to_save"):  # peft's trainable copy
        head = head.modules_to_save[head.active_adapters[0]]
    if type(head) is not nn.Linear:
        raise NotImplementedError("its output head is not a plain linear layer")
    return head
