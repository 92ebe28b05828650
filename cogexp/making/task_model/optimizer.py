"""A student's optimizer: Muon for its matrices, AdamW for the rest, and at the end Q4_0's grid.

It holds the numbers that are learnt, and after each step gives the model the weights that follow
from them. So the model stays an ordinary one, and in the end has exactly the file's values.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cogexp.models.compute.matmul import project, weight_gradient

_MATRIX_RATE, _OWN_RATE, _SHARED_RATE, _OTHER_RATE = 0.012, 0.01, 0.01, 3e-3
_MATRIX_DECAY, _OWN_DECAY, _MOMENTUM = 0.05, 0.1, 0.9
_EMBEDDING_SIZE, _OWN_SIZE = 0.5, 0.15  # root mean squares at the start
# Jordan et al.'s quintic, which takes every singular value to about 1.
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 4


def on_q4_0(weight: Tensor) -> Tensor:
    """The nearest values that llama.cpp's quantizer leaves as they are."""
    blocks = weight.reshape(-1, 32)
    least, most = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    scale = (torch.where(most > -least, most, least) / -8).half().float()
    scale = scale.masked_fill_(scale == 0, 2**-24)
    return (blocks / scale).round_().clamp_(-8, 7).mul_(scale).view_as(weight)


def orthogonalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """[count, rows, columns], where no matrix has more rows than columns."""
    a, b, c = _NEWTON_SCHULZ
    x = (matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)).to(
        dtype
    )
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class StudentOptimizer(torch.optim.AdamW):
    """A token's embedding is a shared map of its features, plus a part of its own.

    So what is learnt of one word reaches its neighbours, which few rows or none have. `twins`
    names the token whose own part each takes.
    """

    def __init__(
        self,
        model: Any,
        heads: Sequence[Tensor],
        features: Tensor,
        twins: Tensor,
        dtype: torch.dtype,
        rate: float,
    ) -> None:
        self.rounds_from = float("inf")  # the step from which on the weights lie on the grid
        self._embedding = model.get_input_embeddings().weight
        self._features = features.to(self._embedding.device, dtype)
        self._twins, width = twins.to(self._embedding.device), self._embedding.shape[1]
        directions = torch.linalg.svd(features - features.mean(0), full_matrices=False)[2][:width]
        shared = torch.zeros(width, features.shape[1])
        shared[: len(directions)] = directions
        shared *= _EMBEDDING_SIZE / (features @ shared.mT).square().mean().sqrt()
        self._shared = shared.to(self._embedding.device)
        self._own = torch.randn_like(self._embedding) * _OWN_SIZE
        by_shape = defaultdict(list)
        for weight in model.parameters():
            if weight.dim() == 2 and weight is not self._embedding:
                by_shape[weight.shape].append(weight)
        self._matrices = list(by_shape.values())
        self._stacks = [torch.stack([x.detach() for x in own]) for own in self._matrices]
        self._momenta = [torch.zeros_like(stack) for stack in self._stacks]
        self._others = [*(x for x in model.parameters() if x.dim() == 1), *heads]
        groups = [
            {
                "params": self._stacks,
                "lr": _MATRIX_RATE * rate,
            },  # they get no gradient, so AdamW skips them
            {"params": [self._own], "lr": _OWN_RATE * rate, "weight_decay": _OWN_DECAY},
            {"params": [self._shared], "lr": _SHARED_RATE * rate},
            {"params": self._others, "lr": _OTHER_RATE * rate},
        ]
        super().__init__(groups, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
        self.settle()

    def latents(self) -> list[Tensor]:
        """All that it takes to go on training."""
        return [self._shared, self._own, *self._stacks, *self._others]

    @torch.no_grad()
    def load_latents(self, saved: Sequence[Tensor]) -> None:
        for latent, values in zip(self.latents(), saved, strict=True):
            latent.copy_(values)
        self.settle()

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        rate, dtype = self.param_groups[0]["lr"], self._features.dtype
        for weights, stack, momentum in zip(
            self._matrices, self._stacks, self._momenta, strict=True
        ):
            grads = torch.stack([weight.grad for weight in weights])
            ahead = grads.lerp_(momentum.lerp_(grads, 1 - _MOMENTUM), _MOMENTUM)
            tall = stack.shape[1] / stack.shape[2]
            update = (
                orthogonalized(ahead.mT, dtype).mT if tall > 1 else orthogonalized(ahead, dtype)
            )
            stack.mul_(1 - rate * _MATRIX_DECAY).add_(update, alpha=-rate * max(tall, 1) ** 0.5)
        self._own.grad = torch.zeros_like(self._own).index_add_(
            0, self._twins, self._embedding.grad
        )
        self._shared.grad = weight_gradient(self._embedding.grad.to(dtype), self._features)
        super().step()
        self.settle()

    @torch.no_grad()
    def settle(self) -> None:
        is_rounded = float(self.state[self._own].get("step", 0)) >= self.rounds_from
        embedding = self._own.index_select(0, self._twins).add_(
            project(self._features, self._shared)
        )
        self._embedding.copy_(on_q4_0(embedding) if is_rounded else embedding)
        for weights, stack in zip(self._matrices, self._stacks, strict=True):
            torch._foreach_copy_(weights, list(on_q4_0(stack) if is_rounded else stack))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in (self._own, self._shared, self._embedding, *self._others):
            weight.grad = None
        for weights in self._matrices:
            for weight in weights:
                weight.grad = None

    def state_dict(self) -> dict[str, Any]:
        latents = [latent.detach().clone() for latent in self.latents()]
        return super().state_dict() | {"latents": latents, "momenta": self._momenta}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._momenta = [x.to(self._own.device) for x in state_dict["momenta"]]
        self.load_latents(state_dict["latents"])
