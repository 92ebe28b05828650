"""How much worse one file may truly be than another, judged on the examples that both saw.

The usual intervals fail exactly where a pick needs them: ten examples on which two files agree
give a normal or bootstrap interval of width zero. So the examples are joined by an imagined one,
as bad as an example can be, and all get random flat-Dirichlet weights. The quantiles of that
weighted mean are Gaffke's bound. Where a file only ever ties or loses a call, it is the
Clopper-Pearson bound.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

Values = NDArray[np.float64]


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
