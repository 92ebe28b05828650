"""Sampling a group of replies to each prompt, from the very weights that are being trained."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import Cache

from cogexp.core.errors import TrainingError
from cogexp.data.examples import Example
from cogexp.models.compute.device import Hardware
from cogexp.models.parts import trainable, undisturbed
from cogexp.training.fast.decoding import SharedCache
from cogexp.training.fast.objective import PackedObjective
from cogexp.training.objective import Objective, logits_of

_CACHED_FOR_ONE_TRAINED = 16  # tokens, whose keys and values take the memory of one's activations


@dataclass(frozen=True)
class Prompt(Example):
    """Its last token, the only trained one, stands for the reply."""

    max_tokens: int = 1
    number: int = 0  # among the reward's prompts


@dataclass
class Rollout:
    tokens: list[int] = field(default_factory=list)  # with the end token, if it came
    entropy: float = 0.0  # summed over them, in nats


class Decoder(Protocol):
    """Gives the logits [branches, vocabulary] of each branch's next token."""

    def start(self, prompts: Sequence[Example]) -> Tensor:
        """Each prompt is a branch."""
        ...

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        """Each new branch is an old one and a token. Those of one prompt are neighbours."""
        ...


class PlainDecoder:
    """One prompt, through the model's own forward pass and cache. A row is a whole branch."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def start(self, prompts: Sequence[Example]) -> Tensor:
        (prompt,) = prompts
        self._ids = torch.tensor(prompt.ids[None, :-1], device=self._objective.device).long()
        self._kept: dict[str, Cache] = {}
        return self._logits(self._ids)

    def extend(self, parents: Sequence[int], tokens: Sequence[int]) -> Tensor:
        rows, new = self._ids.new_tensor(parents), self._ids.new_tensor(tokens)[:, None]
        self._ids = torch.cat([self._ids[rows], new], 1)
        for cache in self._kept.values():
            cache.reorder_cache(rows)
        return self._logits(new if self._kept else self._ids)

    def _logits(self, ids: Tensor) -> Tensor:
        options = {**self._kept, "use_cache": True, "logits_to_keep": 1}
        output = self._objective.model(ids, **self._objective.accepted(options))
        # Its name differs between models, and between releases of transformers.
        parts = output.items() if isinstance(output, Mapping) else ()
        self._kept = {name: part for name, part in parts if isinstance(part, Cache)}
        return logits_of(output)[:, -1]


class Sampler(nn.Module):
    """It is a module so that `functional_call` can lend it weights in 16 bits."""

    def __init__(self, objective: Objective, ends: Collection[int], budget: int) -> None:
        """`ends` are the tokens that end a reply. `budget` is the tokens of a training pass."""
        super().__init__()
        self.objective, self.ends, self.budget = objective, ends, budget

    def sample(
        self, prompts: Sequence[Prompt], lots: NDArray[np.float64], hardware: Hardware
    ) -> list[list[Rollout]]:
        """`lots` [prompts, replies, tokens] lie in [0, 1), and decide every token.

        So a reply does not depend on the others that are sampled with it.
        """
        # Each token reads every matrix. The copies take less memory than the gradients to come.
        trained = {id(weight) for weight in trainable(self).values()}
        rounded = {
            f"{name}.weight": module.weight.detach().to(hardware.dtype)
            for name, module in self.named_modules()
            if type(module) is nn.Linear and id(module.weight) in trained
        }
        with undisturbed(self.objective.model), hardware.autocast():
            return torch.func.functional_call(self, rounded, (prompts, lots), tie_weights=False)

    def forward(self, prompts: Sequence[Prompt], lots: NDArray[np.float64]) -> list[list[Rollout]]:
        objective, size = self.objective, lots.shape[1]

        def written(decoder: Decoder, count: int) -> list[list[Rollout]]:
            parts = (slice(at, at + count) for at in range(0, len(prompts), count))
            return [x for part in parts for x in self._write(decoder, prompts[part], lots[part])]

        if not (isinstance(objective, PackedObjective) and SharedCache.suits(objective)):
            return written(PlainDecoder(objective), 1)
        cached = max((len(x.ids) + size * x.max_tokens for x in prompts), default=1)
        at_once = max(_CACHED_FOR_ONE_TRAINED * self.budget // cached, 1)
        with objective.active():
            return written(SharedCache(objective, size), at_once)

    def _write(
        self, decoder: Decoder, prompts: Sequence[Prompt], lots: NDArray[np.float64]
    ) -> list[list[Rollout]]:
        groups = [[Rollout() for _ in row] for row in lots]
        # Each branch: its prompt, and those of its replies that have these tokens so far.
        branches = [(at, list(range(len(group)))) for at, group in enumerate(groups)]
        logits = decoder.start(prompts)
        for length in range(lots.shape[2]):
            tokens, entropies = _draw(logits, lots[[at for at, _ in branches], :, length])
            forks: dict[tuple[int, int], list[int]] = {}
            for branch, (at, members) in enumerate(branches):
                for member in members:
                    rollout, token = groups[at][member], tokens[branch][member]
                    rollout.tokens.append(token)
                    rollout.entropy += entropies[branch]
                    if token not in self.ends and length + 1 < prompts[at].max_tokens:
                        forks.setdefault((branch, token), []).append(member)
            if not forks:
                break
            branches = [(branches[parent][0], members) for (parent, _), members in forks.items()]
            logits = decoder.extend([parent for parent, _ in forks], [token for _, token in forks])
        return groups


def _draw(logits: Tensor, lots: NDArray[np.float64]) -> tuple[list[list[int]], list[float]]:
    """For each row of `logits`, a token for each of its `lots`, and the entropy."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    probs = log_probs.exp()
    entropies = log_probs.mul_(probs).nansum(-1).neg_()  # 0 log 0 is 0
    mass = probs.cumsum_(-1)
    if not mass[:, -1].isfinite().all():
        raise TrainingError(
            "The model's logits are not finite, so no reply can be sampled. "
            "Lower optimizer.lr, or use precision=fp32."
        )
    # Above 0 and at most the whole mass, so that each falls on a token that has some.
    aims = mass.new_tensor(1 - lots) * mass[:, -1:]
    return torch.searchsorted(mass, aims).tolist(), entropies.tolist()
