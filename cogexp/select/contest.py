"""How much worse one file may be than another by a metric, and the rules that choose one.

The usual intervals fail exactly where a pick needs them: ten examples on which two files agree
give a normal or bootstrap interval of width zero. So the examples are joined by an imagined one,
as bad as an example can be, and all get random flat-Dirichlet weights. The quantiles of that
weighted mean are Gaffke's bound. Where a file only ever ties or loses a call, it is the
Clopper-Pearson bound.

The best file on a sample need not be the best in truth, so a file must be shown close to every
rival. One of them is the true best, and that test alone bounds the error, so the number of
rivals needs no correction. The number of files that could pass by luck does: they share the 5%.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from cogexp.core import metrics
from cogexp.core.config.shipping import PickConfig
from cogexp.core.results import ExampleResult, Quality, Score

Values = NDArray[np.float64]

ERROR_RATE = 0.05
# Files of one level differ by a few bytes of metadata, which should not decide anything.
_SAME_SIZE = 1.001
_FAR_SMALLER = 10  # times, which is worth more than the margin of a search

# Loss has no ceiling, and no interval holds without one. An unseen example is assumed to go this
# many nats a token beyond the tolerance, or this many times as far as the worst one seen.
_UNSEEN_NATS, _UNSEEN_STRETCH = 1.0, 2.0

Examples = Mapping[str, ExampleResult]


@dataclass(frozen=True)
class Gaps:
    """For each example, by how much a file does worse than a rival."""

    values: Values
    weights: Values  # what each example counts for in the mean; these average 1
    # The imagined example has the gap `worst`, or does `stretch` times the harm of the worst real
    # one, whichever is more.
    worst: float
    stretch: float = 1.0

    @property
    def mean(self) -> float:
        return float(np.mean(self.values * self.weights))

    def chance_above(self, limit: float) -> float:
        """The p-value against a true gap of `limit` or more. Any above a half is given as 1."""
        excess = self.weights * (self.values - limit)
        terms = np.append(excess, max(self.worst - limit, self.stretch * excess.max()))
        return _chance_positive(terms)

    def upper_bound(self, alpha: float) -> float:
        top = max(self.worst, float(self.values.max()))
        if self.mean >= top - 1e-12:
            return top
        return float(
            brentq(lambda limit: self.chance_above(limit) - alpha, self.mean, top, xtol=1e-7)
        )


def _chance_positive(terms: Values) -> float:
    """P(sum of terms[i] * Exponential(1) > 0), by the saddlepoint approximation r*.

    Sampling would need 100,000 draws for each pair of files, and its verdict could flicker.
    """
    if terms.max() <= 0:
        return 0.0
    terms = terms / terms.max()
    if terms.sum() >= -1e-4 * math.sqrt(terms @ terms):
        return 1.0
    saddle = brentq(lambda s: (terms / (1 - s * terms)).sum(), 0.0, 1 - 1e-13, xtol=1e-15)
    root = math.sqrt(2 * np.log1p(-saddle * terms).sum())
    slope = saddle * math.sqrt(((terms / (1 - saddle * terms)) ** 2).sum())
    chance = math.erfc((root + math.log(slope / root) / root) / math.sqrt(2)) / 2
    return chance if chance < 0.5 else 1.0


@dataclass(frozen=True)
class Entrant:
    """A file, as far as the rules look at it."""

    model: str  # files that were made from one trained model share it
    bytes: int
    costs: Values  # for each example: its loss, or minus its score
    loss: float = 0.0  # breaks ties
    eligible: bool = True  # if not, it is only a rival
    unlike: Sequence[bool] = ()  # of a teacher: which examples are unlike the training rows


class Contest:
    """Files scored on the same examples. Methods take and give positions in `files`."""

    def __init__(
        self,
        files: Sequence[Entrant],
        weights: Values,
        tolerance: float,
        worst: float,
        stretch: float = 1.0,
    ) -> None:
        """`worst` and `stretch` say how bad an example that was not seen may be, as in `Gaps`."""
        self.files, self.tolerance, self._unseen = files, tolerance, (worst, stretch)
        self._weights = weights / weights.mean()
        self._alpha = ERROR_RATE / max(len(files) - 1, 1)
        self.costs = [float((file.costs * self._weights).mean()) for file in files]
        self._ranked = sorted(range(len(files)), key=self._merit)
        self.best = self._ranked[0]

    def shown(self, file: int) -> bool:
        """Whether the file is shown to be within the tolerance of every other."""
        return all(
            self._gaps(file, rival).chance_above(self.tolerance) <= self._alpha
            for rival in self._ranked
            if rival != file
        )

    def ruled_out(self, file: int) -> bool:
        """Whether the file is shown to be beyond the tolerance."""
        return self._gaps(self.best, file).chance_above(-self.tolerance) <= self._alpha

    def gap(self, file: int) -> float:
        return self.costs[file] - self.costs[self.best]

    def interval(self, file: int) -> list[float]:
        """Bounds on the file's true gap to the true best. Each end holds at 95% for all files."""
        high = 0.0
        for rival in self._ranked:
            if rival != file and (gaps := self._gaps(file, rival)).chance_above(high) > self._alpha:
                high = gaps.upper_bound(self._alpha)
        return [max(0.0, -self._gaps(self.best, file).upper_bound(self._alpha)), high]

    def pick(self) -> tuple[int, bool]:
        """The file to ship, and whether that is decided. At least one file must be eligible."""
        standing = self._standing
        shown = [file for file in standing if self.shown(file)]
        finest = [file for file in standing if self._is_finest(file, standing)]
        if not shown:
            return finest[0], False
        chosen = self._smallest(shown)
        # Keeping the finest file only for want of evidence on a smaller one is no decision.
        return chosen, chosen not in finest or not self._smaller_than(chosen)

    def open_files(self) -> list[int]:
        """Those that are smaller than the pick, and that the examples neither pass nor fail."""
        smaller = self._smaller_than(self.pick()[0])
        return [file for file in smaller if not self.shown(file) and not self.ruled_out(file)]

    @cached_property
    def _standing(self) -> list[int]:
        """The files that are still in the running, best first."""
        eligible = [file for file in self._ranked if self.files[file].eligible]
        return [file for file in eligible if not self.ruled_out(file)] or eligible

    def _smaller_than(self, other: int) -> list[int]:
        return [file for file in self._standing if self._is_smaller(file, other)]

    def _gaps(self, file: int, rival: int) -> Gaps:
        return Gaps(self.files[file].costs - self.files[rival].costs, self._weights, *self._unseen)

    def _merit(self, file: int) -> tuple[float, float, int]:
        return round(self.costs[file], 12), self.files[file].loss, -self.files[file].bytes

    def _is_smaller(self, file: int, other: int) -> bool:
        return self.files[file].bytes * _SAME_SIZE < self.files[other].bytes

    def _is_finest(self, file: int, among: Sequence[int]) -> bool:
        """Whether it is the least quantized file of its model."""
        model = self.files[file].model
        return not any(
            self.files[other].model == model and self._is_smaller(file, other) for other in among
        )

    def _smallest(self, ranked: Sequence[int]) -> int:
        least = min(ranked, key=lambda file: self.files[file].bytes)
        return next(file for file in ranked if not self._is_smaller(least, file))


class AgainstFull(Contest):
    """For a search: the smallest file whose gap to the full model, plus a margin, is tolerated.

    A proof for each of many models would take far more rows than can be spared. The margin is one
    standard error, and at most half the tolerance. Of the files that are far smaller than any
    that clears it, the best needs none. The test rows then check the one file chosen.

    Examples that are near copies of training rows flatter a small model. So on those that are
    least alike, if that is known, the gap may pass the tolerance by two standard errors at most.
    """

    def __init__(self, files: Sequence[Entrant], *others: Any) -> None:
        super().__init__(files, *others)
        largest = max(file.bytes for file in files)
        self.best = next(x for x in self._ranked if files[x].bytes * _SAME_SIZE >= largest)

    def shown(self, file: int) -> bool:
        return self._is_within(file, margin=file != self._spared)

    def _is_within(self, file: int, margin: bool) -> bool:
        gaps = self._gaps(file, self.best)
        unlike = gaps.values[np.flatnonzero(self.files[self.best].unlike)]
        if len(unlike) and unlike.mean() - 2 * unlike.std() / len(unlike) ** 0.5 > self.tolerance:
            return False
        error = float((gaps.values * gaps.weights).std()) / len(gaps.values) ** 0.5
        return gaps.mean + margin * min(error, self.tolerance / 2) <= self.tolerance + 1e-9

    @cached_property
    def _spared(self) -> int | None:
        clear = [file for file in self._ranked if self._is_within(file, margin=True)]
        most = min(self.files[file].bytes for file in clear) / _FAR_SMALLER
        return next((file for file in self._ranked if self.files[file].bytes <= most), None)

    def ruled_out(self, file: int) -> bool:
        return not self.shown(file)

    def interval(self, file: int) -> list[float]:
        if file == self.best:
            return [0.0, 0.0]
        low = -self._gaps(self.best, file).upper_bound(self._alpha)
        return [low, self._gaps(file, self.best).upper_bound(self._alpha)]

    def pick(self) -> tuple[int, bool]:
        """Where none holds, the best."""
        holding = [file for file in self._standing if self.shown(file)]
        return self._smallest(holding) if holding else self._standing[0], True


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
