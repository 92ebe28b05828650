"""Figures from logits and from marks, each with its uncertainty.

The reference's whole predictions would take 600 kB a token at a large vocabulary, so each is
kept as a sample. It holds every token of probability p >= FLOOR, and each other token with the
chance p / FLOOR, which then counts as FLOOR. So it has at most 1 / FLOOR tokens on average, and
the KL divergence from it is unbiased, which that from the likeliest tokens alone would not be.
"""

import math
import os
import statistics
import struct
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from cogexp.core.results import Score

_Z = 1.959964  # for 95%

FLOOR = 1 / 1024
_ROW = struct.Struct("<ii")  # the likeliest token, and the size of the sample
_SAMPLE = np.dtype([("token", "<i4"), ("log_p", "<f4")])
_PLACE = struct.Struct("<qqI")  # in the index: a sequence's start and size, and its tokens' CRC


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


@dataclass
class Sums:
    loss: Sum = field(default_factory=Sum)
    kld: Sum = field(default_factory=Sum)  # stays empty if there is nothing to compare with
    agreement: Sum = field(default_factory=Sum)

    @classmethod
    def of_all(cls, parts: Sequence["Sums"]) -> "Sums":
        def total(sums: Sequence[Sum]) -> Sum:
            return Sum(*map(sum, zip(*map(astuple, sums), strict=True)))

        return cls(*(total([getattr(x, item.name) for x in parts]) for item in fields(cls)))


class Predictions:
    """Scores numbered sequences, whose rows come in order but mixed with those of others.

    With `keep`, it writes its predictions to `path`. Otherwise it compares with those there.
    """

    def __init__(self, vocabulary: int, path: Path | None, keep: bool) -> None:
        self._vocabulary, self._keep = vocabulary, keep
        self._files = None
        if path is not None:
            mode = "wb" if keep else "rb"
            self._files = path.open(mode), path.with_suffix(".index").open(mode)
        self._odds = np.empty(vocabulary, np.float32)
        self._random = np.random.default_rng(0)
        # A row's thresholds are a window on these, which is cheaper than drawing them anew.
        self._thresholds = (1 - self._random.random(2 * vocabulary, np.float32)) * np.float32(FLOOR)
        self._rows: dict[int, bytearray | None] = {}

    def close(self) -> None:
        for file in self._files or ():
            file.close()

    def add(
        self, number: int, ids: Sequence[int], at: int, logits: NDArray[np.float32], sums: Sums
    ) -> None:
        """Count the logits that predict ids[at]."""
        top = int(logits.argmax())
        with np.errstate(all="ignore"):  # a collapsed model's NaN becomes a loss of NaN
            odds = np.exp(np.subtract(logits, logits[top], out=self._odds), out=self._odds)
            total = odds.sum()
            log_total = logits[top] + np.log(total)
            sums.loss.add(float(log_total - logits[ids[at]]))
            if number not in self._rows:
                self._rows[number] = bytearray() if self._keep else self._read(number, ids)
            if (rows := self._rows[number]) is None:
                return
            kld, reference_top = 0.0, top
            if self._keep:
                rows += self._sample(logits, top, total, log_total)
            else:
                kld, reference_top = _compare(rows, logits, log_total)
        sound = math.isfinite(log_total)
        sums.kld.add(kld if sound else math.nan)
        sums.agreement.add(float(sound and top == reference_top))

    def finish(self, number: int, ids: Sequence[int]) -> None:
        rows = self._rows.pop(number, None)
        if self._keep and self._files and rows:
            data, index = self._files
            index.seek(number * _PLACE.size)
            index.write(_PLACE.pack(data.tell(), len(rows), self._checksum(ids)))
            data.write(rows)

    def _sample(
        self, logits: NDArray[np.float32], top: int, total: np.float32, log_total: np.float32
    ) -> bytes:
        start = int(self._random.integers(self._vocabulary))
        thresholds = self._thresholds[start : start + self._vocabulary]
        tokens = np.flatnonzero(self._odds >= thresholds * total)
        sample = np.empty(len(tokens), _SAMPLE)
        sample["token"], sample["log_p"] = tokens, logits[tokens] - log_total
        return _ROW.pack(top if math.isfinite(log_total) else -1, len(tokens)) + sample.tobytes()

    def _read(self, number: int, ids: Sequence[int]) -> bytearray | None:
        """None if the reference read other tokens, as one with another tokenizer does."""
        if self._files is None:
            return None
        data, index = (file.fileno() for file in self._files)
        place = os.pread(index, _PLACE.size, number * _PLACE.size)
        if len(place) < _PLACE.size:
            return None
        start, size, checksum = _PLACE.unpack(place)
        return bytearray(os.pread(data, size, start)) if checksum == self._checksum(ids) else None

    def _checksum(self, ids: Sequence[int]) -> int:
        return zlib.crc32(np.asarray(ids, "<i4").tobytes(), self._vocabulary)


def _compare(
    rows: bytearray, logits: NDArray[np.float32], log_total: np.float32
) -> tuple[float, int]:
    """KL(reference ‖ logits) and the reference's top token. Takes the first row off `rows`."""
    top, count = _ROW.unpack_from(rows)
    end = _ROW.size + count * _SAMPLE.itemsize
    sample = np.frombuffer(rows[_ROW.size : end], _SAMPLE)
    del rows[:end]
    log_p, log_q = sample["log_p"], logits[sample["token"]] - log_total
    weights = np.maximum(np.exp(log_p, dtype=np.float64), FLOOR)
    return float((weights * (log_p - log_q)).sum()) if top >= 0 else math.nan, top
