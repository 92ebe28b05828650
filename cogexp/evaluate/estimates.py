"""Means and shares, each with its uncertainty."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from cogexp.core.results import Score

_Z = 1.959964  # for 95%


@dataclass
class Sum:
    """Of one figure over tokens."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.squares += value * value


Estimate = tuple[float | None, float | None]  # a mean and its standard error


def over_tokens(tokens: Sum) -> Estimate:
    """The tokens count as independent, as they do in llama-perplexity."""
    if not tokens.count or not math.isfinite(tokens.total):
        return None, None
    mean = tokens.total / tokens.count
    if tokens.count == 1:
        return mean, None
    return mean, math.sqrt(max(tokens.squares / tokens.count - mean**2, 0) / (tokens.count - 1))


def over_examples(examples: Sequence[Sum]) -> Estimate:
    """The mean per token. An example's tokens go together, so examples are the samples."""
    examples = [example for example in examples if example.count]
    count, total = sum(item.count for item in examples), sum(item.total for item in examples)
    if not count or not math.isfinite(total):
        return None, None
    mean, samples = total / count, len(examples)
    if samples == 1:
        return mean, None
    spread = math.hypot(*(item.total - mean * item.count for item in examples))
    return mean, spread * math.sqrt(samples / (samples - 1)) / count


def perplexity(loss: Estimate) -> Estimate:
    mean, stderr = loss
    if mean is None or mean > 690:  # beyond a float
        return None, None
    return math.exp(mean), None if stderr is None else math.exp(mean) * stderr


def score_of(values: Sequence[float], is_share: bool = False) -> Score:
    """A mean over replies. One that `is_share` lies from 0 to 1, even where its values do not."""
    count, mean = len(values), statistics.fmean(values)
    if set(values) <= {0, 1}:  # Wilson's interval stays honest at 0% and 100%
        pull = _Z * _Z / count
        middle = (mean + pull / 2) / (1 + pull)
        half = _Z * math.sqrt((mean * (1 - mean) + pull / 4) / count) / (1 + pull)
    else:
        spread = statistics.stdev(values) if count > 1 else abs(mean)
        middle, half = mean, float(stdtrit(max(count - 1, 1), 0.975)) * spread / math.sqrt(count)
    low, high = middle - half, middle + half
    if is_share or 0 <= min(values) <= max(values) <= 1:
        low, mean, high = (min(max(x, 0.0), 1.0) for x in (low, mean, high))
    return Score(mean, min(low, mean), max(high, mean), count)
