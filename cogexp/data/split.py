"""Holding out a seeded share of the records, with no copy of them left in training."""

import hashlib
import re
from collections import Counter

import numpy as np
import xxhash
from numpy.typing import NDArray

from cogexp.data.frames import are_labels
from cogexp.data.records.stage import Records

_ROWS_TO_SPARE_ONE = 5
_MOST_ALIKE = 8  # more rows than this with one rarest word share a topic, not a phrasing


def choose_held_out(
    records: Records, fraction: float, seed: int, by_wording: bool = False
) -> NDArray[np.bool_]:
    """Which records to hold out. It goes by their content, so a few new rows move few others."""
    wanted = max(1, round(len(records) * fraction)) if fraction else 0
    wordings = _wordings(records) if by_wording else None
    # Rows that ask the same go together. Where all of them do, only equal rows can.
    for groups in (x for x in (wordings, records.prompts, records.digests) if x is not None):
        _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        order = np.argsort(_lots(groups[_stretch_starts(records, wanted)], seed), kind="stable")
        order = order[sizes[group_of[order]] <= max(wanted, len(records) // 2)]
        chosen = np.isin(group_of, group_of[order[:wanted]])
        if chosen.any() and not chosen.all():
            if (covered := _covering(chosen, records, group_of, order)).any():
                return covered
            if groups is not wordings:  # one wording can be all the rows of a label
                return chosen
    return np.zeros(len(records), bool)


def _wordings(records: Records) -> NDArray[np.uint64]:
    """The same for rows whose questions have the same rarest word, which is then new when asked."""
    questions = (
        " ".join(x["content"] for x in record.get("messages", ()) if x["role"] == "user")
        for record, _ in records.stream()
    )
    worded = [sorted(set(re.findall(r"[^\W\d]+", text.lower()))) for text in questions]
    counts = Counter(word for words in worded for word in words)
    rarest = [min(words, key=counts.__getitem__, default="") for words in worded]
    alike, digests = Counter(rarest), records.prompts.copy()
    for at, word in enumerate(rarest):
        if word and alike[word] <= _MOST_ALIKE:
            digests[at] = xxhash.xxh64_intdigest(word.encode())
    return digests


def _covering(
    chosen: NDArray[np.bool_],
    records: Records,
    group_of: NDArray[np.intp],
    order: NDArray[np.intp],
) -> NDArray[np.bool_]:
    """Every label stays in training. Those that the draw missed get a held-out row each, unless
    that takes the labels further from their true shares, and so skews every score."""
    answers = records.answers
    if not are_labels(answers.tolist(), records.counts.labelled):
        return chosen
    labels, firsts = np.unique(answers[order], return_index=True)
    _, kinds, counts = np.unique(answers, return_inverse=True, return_counts=True)

    def skew(part: NDArray[np.bool_]) -> float:
        shares = np.bincount(kinds[part], minlength=len(counts)) / part.sum()
        return float(np.abs(shares - counts / len(answers)).max())

    spare = counts[kinds[order[firsts]]] >= _ROWS_TO_SPARE_ONE
    absent = order[firsts[spare & ~np.isin(labels, answers[chosen])]]
    chosen = min(chosen | np.isin(group_of, group_of[absent]), chosen, key=skew)
    lost = ~np.isin(answers, answers[~chosen])
    return chosen & ~np.isin(group_of, group_of[lost])


def _stretch_starts(records: Records, wanted: int) -> NDArray[np.intp]:
    """Running text is held out in a few long stretches, so that both parts still read on."""
    length = max(1, wanted // 4)
    positions = np.arange(len(records))
    document_starts = np.maximum.accumulate(np.where(records.continues, 0, positions))
    return positions - (positions - document_starts) % length


def _lots(digests: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """A random number for each digest. Those are random already, and the seed reorders them."""
    factor = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8]) | 1
    return digests * np.uint64(factor)
