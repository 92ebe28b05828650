"""A metric as the pick uses it: a cost for each example, so that files can be paired."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cogexp.core import metrics
from cogexp.core.config.shipping import PickConfig
from cogexp.core.results import ExampleResult, Quality, Score
from cogexp.select.contest import Contest, Entrant, Values

# Loss has no ceiling, and no interval holds without one. An unseen example is assumed to go this
# many nats a token beyond the tolerance, or this many times as far as the worst one seen.
_UNSEEN_NATS, _UNSEEN_STRETCH = 1.0, 2.0

Examples = Mapping[str, ExampleResult]


@dataclass(frozen=True)
class Criterion:
    metric: metrics.Metric
    scale: float = 1.0  # of a user's metric that is no share: its tolerance is a share of this

    @property
    def key(self) -> str:
        return self.metric.key

    @property
    def title(self) -> str:
        return self.metric.title

    @property
    def is_share(self) -> bool:
        return self.metric.is_share

    @property
    def in_nats(self) -> bool:
        return bool(self.metric.per_token) and not self.is_share

    @property
    def sign(self) -> int:
        """What turns a value into a cost."""
        return -1 if self.metric.higher_is_better else 1

    def of(self, quality: Quality) -> float | None:
        return self.metric.of(quality)

    def estimate(self, quality: Quality, examples: int) -> Score:
        """Also of a mean over tokens, which is stored with its standard error."""
        value = self.of(quality) or 0.0
        half = 1.96 * (getattr(quality, f"{self.key}_stderr", None) or 0.0)
        return self.metric.score(quality) or Score(value, value - half, value + half, examples)

    def beats(self, value: float, other: float) -> bool:
        return self.sign * (other - value) > (1e-6 if self.in_nats else 1e-9)

    def show(self, value: float) -> str:
        return f"{value:.3f}" if self.in_nats else self.metric.write(value)

    def show_gap(self, gap: float) -> str:
        if self.is_share:
            return f"{round(100 * gap, 1):g} points"
        return f"{round(gap, 3):g} nats" if self.in_nats else f"{gap:.3g}"

    @property
    def gap_unit(self) -> str:
        if self.in_nats:
            return "nats a token"
        return f"{'percentage points' if self.is_share else 'units'} of {self.title}"

    def tolerance(self, cfg: PickConfig, examples: int) -> float:
        return cfg.loss_tolerance if self.in_nats else self.scale * cfg.share_tolerance(examples)

    def counted(self, examples: Examples) -> list[str]:
        """The ids of the lines that this metric is a mean over."""
        if self.metric.per_token:
            return sorted(key for key, example in examples.items() if example.tokens)
        return sorted(key for key, example in examples.items() if self.key in example.scores)

    def costs(self, examples: Examples, ids: Sequence[str]) -> Values:
        """One for each example, and lower is better. A loss that is missing comes out as NaN."""
        if field := self.metric.per_token:
            return self.sign * np.array([getattr(examples[key], field) for key in ids], dtype=float)
        values = [self.sign * x for x in metrics.row_values(self.key, [examples[k] for k in ids])]
        return _sum_by_chat(ids, values) / self.weights(examples, ids)

    def weights(self, examples: Examples, ids: Sequence[str]) -> Values:
        """A score is a mean over replies and loss over tokens, so long examples count for more."""
        if self.metric.per_token:
            return np.array([examples[key].tokens for key in ids], dtype=float)
        return _sum_by_chat(ids, [1] * len(ids))

    def contest(
        self,
        files: Sequence[Entrant],
        weights: Values,
        tolerance: float,
        rule: type[Contest] = Contest,
    ) -> Contest:
        if self.in_nats:
            return rule(files, weights, tolerance, tolerance + _UNSEEN_NATS, _UNSEEN_STRETCH)
        if not self.is_share:
            return rule(files, weights, tolerance, tolerance + self.scale, _UNSEEN_STRETCH)
        # At worst, every reply of the longest chat is lost.
        return rule(files, weights, tolerance, float(weights.max() / weights.mean()))


def _sum_by_chat(ids: Sequence[str], values: Sequence[float]) -> Values:
    """The turns of one chat ("17", "17.1") tend to fail together, so they are one example."""
    chats = [key.partition(".")[0] for key in ids]
    return np.bincount(np.unique(chats, return_inverse=True)[1], values).astype(float)


ACCURACY = Criterion(metrics.METRICS["tool_accuracy"])
LOSS = Criterion(metrics.LOSS)
