"""The two measures that files are ranked on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cogexp.config.pick import PickConfig
from cogexp.report.intervals import Values
from cogexp.report.pick import Candidate, Contest
from cogexp.results import ExampleResult, Quality

# Loss has no ceiling, and no interval holds without one. An unseen example is assumed to go this
# many nats a token beyond the tolerance, or this many times as far as the worst one seen.
_UNSEEN_NATS, _UNSEEN_STRETCH = 1.0, 2.0

Examples = Mapping[str, ExampleResult]


@dataclass(frozen=True)
class Metric:
    key: str  # the field of Quality
    title: str
    is_accuracy: bool

    def of(self, quality: Quality) -> float | None:
        value: float | None = getattr(quality, self.key)
        return value

    def beats(self, value: float, other: float) -> bool:
        return value > other + 1e-9 if self.is_accuracy else value < other - 1e-6

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.is_accuracy else f"{value:.3f}"

    def show_gap(self, gap: float) -> str:
        return f"{round(100 * gap, 1):g} points" if self.is_accuracy else f"{round(gap, 3):g} nats"

    @property
    def gap_unit(self) -> str:
        return "percentage points of accuracy" if self.is_accuracy else "nats a token"

    def tolerance(self, cfg: PickConfig) -> float:
        return cfg.accuracy_tolerance if self.is_accuracy else cfg.loss_tolerance

    @property
    def tolerance_key(self) -> str:
        return "pick.accuracy_tolerance" if self.is_accuracy else "pick.loss_tolerance"

    def counted(self, examples: Examples) -> list[str]:
        """The ids of the lines that this metric is a mean over."""
        if self.is_accuracy:
            return sorted(key for key, example in examples.items() if example.correct is not None)
        return sorted(key for key, example in examples.items() if example.tokens)

    def costs(self, examples: Examples, ids: Sequence[str]) -> Values:
        """One for each example, and lower is better. A loss that is missing comes out as NaN."""
        if self.is_accuracy:
            wrong = [not examples[key].correct for key in ids]
            return _sum_by_chat(ids, wrong) / self.weights(examples, ids)
        return np.array([examples[key].loss for key in ids], dtype=float)

    def weights(self, examples: Examples, ids: Sequence[str]) -> Values:
        """Accuracy is a mean over calls and loss over tokens, so long examples count for more."""
        if self.is_accuracy:
            return _sum_by_chat(ids, [1] * len(ids))
        return np.array([examples[key].tokens for key in ids], dtype=float)

    def contest(self, files: Sequence[Candidate], weights: Values, tolerance: float) -> Contest:
        if self.is_accuracy:  # at worst, every call of the longest chat is lost
            return Contest(files, weights, tolerance, worst=float(weights.max() / weights.mean()))
        return Contest(files, weights, tolerance, tolerance + _UNSEEN_NATS, _UNSEEN_STRETCH)


def _sum_by_chat(ids: Sequence[str], values: Sequence[float]) -> Values:
    """The turns of one chat ("17", "17.1") tend to fail together, so they are one example."""
    chats = [key.partition(".")[0] for key in ids]
    return np.bincount(np.unique(chats, return_inverse=True)[1], values).astype(float)


ACCURACY = Metric("tool_accuracy", "tool accuracy", is_accuracy=True)
LOSS = Metric("eval_loss", "held-out loss", is_accuracy=False)
