"""What frozen sentence embeddings tell of the choices: a linear head, and a graph of neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cogexp.data.framing import Frame, Row
from cogexp.models.compute.matmul import project

SCALE, _INVERSE_PENALTY = 10.0, 30.0  # of a meaning; and of a head's weights, as scikit-learn's C
_FOLDS, _NEIGHBOURS, _HOPS, _ROUNDS = 5, 10, 10, 2
_TUNED_WEIGHT, _OWN_WEIGHT, _MOST_SPREAD, _SHRINKAGE = 0.35, 5.0, 0.85, 1.5


class Choices:
    """A frame's options as the columns of a matrix. Chances add up to 1 within each field."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.fields = frame, torch.tensor([field for field, _ in frame.options])
        is_copied = torch.tensor([field.copied for field in frame.fields])
        self.is_open = ((self.fields.bincount() > 1) & ~is_copied)[self.fields]

    def wanted(self, rows: Sequence[Row]) -> Tensor:
        places = [(at, x) for at, row in enumerate(rows) for x in self.frame.wanted(row)]
        wanted = torch.zeros(len(rows), len(self.fields))
        wanted[torch.tensor(places, dtype=torch.long).view(-1, 2).unbind(1)] = 1
        return wanted

    def in_fields(self, values: Tensor, how: str) -> Tensor:
        """For each option, the "sum" or the "amax" of its field's values."""
        fields = self.fields.to(values.device)
        empty = values.new_zeros(len(values), len(self.frame.fields))
        if how == "sum":
            return empty.index_add(1, fields, values)[:, fields]
        wide = fields.expand_as(values)
        return empty.scatter_reduce(1, wide, values, how, include_self=False)[:, fields]

    def log_chances(self, logits: Tensor) -> Tensor:
        logits = logits - self.in_fields(logits.detach(), "amax")
        return logits - self.in_fields(logits.exp(), "sum").log()

    def normalized(self, weights: Tensor) -> Tensor:
        return (weights + 1e-12) / self.in_fields(weights + 1e-12, "sum")

    def fitted(self, meanings: Tensor, wanted: Tensor, steps: int = 60) -> torch.nn.Linear:
        """A head for `SCALE` times a meaning."""
        head = torch.nn.Linear(meanings.shape[1], len(self.fields))
        for weight in head.parameters():
            torch.nn.init.zeros_(weight)
        optimizer = torch.optim.LBFGS(
            head.parameters(), max_iter=steps, history_size=10, line_search_fn="strong_wolfe"
        )
        given = SCALE * meanings

        def loss() -> Tensor:
            optimizer.zero_grad()
            penalty = head.weight.square().sum() * SCALE**2 / (2 * _INVERSE_PENALTY)
            total = (penalty - (self.log_chances(head(given)) * wanted).sum()) / len(wanted)
            total.backward()
            return total

        optimizer.step(loss)
        return head.requires_grad_(False)

    def chances(self, head: torch.nn.Linear, meanings: Tensor) -> Tensor:
        return self.log_chances(head(SCALE * meanings)).exp()

    def cross_validated(self, meanings: Tensor, wanted: Tensor) -> Tensor:
        """Each row's chances by a head that has not seen it."""
        order = torch.randperm(len(wanted), generator=torch.Generator().manual_seed(0))
        folds, chances = order % _FOLDS, torch.zeros_like(wanted)
        for fold in folds.unique():
            is_out = folds == fold
            head = self.fitted(meanings[~is_out], wanted[~is_out], 20)
            chances[is_out] = self.chances(head, meanings[is_out])
        return chances

    def spread(self, meanings: Tensor, wanted: Tensor, tuned: Tensor) -> Tensor:
        """The chances of unlabelled rows, whose `meanings` follow those of the `wanted` rows.

        Each row hears its neighbours, and is pulled back to a first opinion that no guess has
        trained. So a row between two labels stays unsure, where self-training would settle it.
        `tuned` is the tuned teacher's opinion, which alone sees what embeddings gloss over.
        """
        known = len(wanted)
        frozen = self.chances(self.fitted(meanings[:known], wanted), meanings[known:])
        shown = self._shown_by(_graph(meanings), torch.cat([wanted, tuned]))
        shown = shown.maximum(self._shown_by(_graph(meanings[:known]), wanted))
        weight, share = 1 - (1 - _TUNED_WEIGHT) * shown, _MOST_SPREAD * shown
        first = chances = start = self.normalized(frozen**shown * tuned**weight)
        for done in range(_ROUNDS):
            sharp = torch.cat([wanted, self.normalized(chances**2)])
            places = _whitened(meanings, sharp)
            if done:
                sharp[:known] *= _OWN_WEIGHT
                again = self.chances(self.fitted(places, sharp, 25), places[known:])
                start = first.lerp(again, shown / 2)
            graph, chances = _graph(places), start
            for _ in range(_HOPS):
                heard = (graph @ torch.cat([wanted, chances]))[known:]
                chances = self.normalized(share * heard + (1 - share) * start)
            chances = share * chances + (1 - share) * first
        return torch.where(self.is_open, self.normalized(chances**1.3), tuned)

    def _shown_by(self, graph: Tensor, chances: Tensor) -> Tensor:
        """From 0 to 1, by each field's kappa: neighbours share a topic, and seldom an urgency."""
        best = (chances == self.in_fields(chances, "amax")).float()
        agreed = self.in_fields((best * (graph @ best)).mean(0, keepdim=True), "sum")
        by_chance = self.in_fields(best.mean(0, keepdim=True) ** 2, "sum")
        kappa = (agreed - by_chance) / (1 - by_chance).clamp(min=1e-6)
        return (3 * kappa - 1).clamp(0, 1)


def nearest(asked: Tensor, known: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest dot products of each of `asked`, and with which of `known`."""
    found = [project(part, known).topk(min(count, len(known))) for part in asked.split(1024)]
    return torch.cat([x.values for x in found]), torch.cat([x.indices for x in found])


def _whitened(meanings: Tensor, chances: Tensor) -> Tensor:
    """With less weight on the directions in which rows of one answer differ."""
    ridge = 1e-2 * torch.eye(chances.shape[1])
    explained = chances @ torch.linalg.solve(chances.mT @ chances + ridge, chances.mT @ meanings)
    rest = (meanings - explained).mT.contiguous()
    sizes, directions = torch.linalg.eigh(project(rest, rest))
    scaled = directions * (sizes.clamp(min=0) + _SHRINKAGE * sizes.mean() + 1e-9).rsqrt()
    return normalize(project(meanings - meanings.mean(0), scaled.mT.contiguous()), dim=1)


def _graph(places: Tensor) -> Tensor:
    """Sparse, with rows that add up to 1."""
    likeness, others = (x[:, 1:] for x in nearest(places, places, _NEIGHBOURS + 1))
    own = torch.arange(len(places))[:, None].expand_as(others)
    ends = torch.stack([own.flatten(), others.flatten()])
    ends, weights = torch.cat([ends, ends.flip(0)], 1), likeness.clamp(min=1e-3).flatten() ** 3
    weights = weights.repeat(2)
    weights /= torch.zeros(len(places)).index_add(0, ends[0], weights)[ends[0]]
    return torch.sparse_coo_tensor(ends, weights, (len(places),) * 2, check_invariants=True)
