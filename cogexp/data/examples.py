"""What the data stage hands to training and to scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cogexp.data.frames import are_labels

# {"text": ...}, or {"messages": [...], "tools": [...]} in OpenAI's chat shape.
Record = dict[str, Any]
TRAINING, HELD_OUT, TEST = "training", "held-out", "test"
ROWS_READ = 5000  # to tell what kind of answers there are
# Holds the answer's place in a row that is only rewarded.
NO_ANSWER = {"role": "assistant", "content": "", "unanswered": True}


def is_answered(record: Record) -> bool:
    return record.get("messages", [])[-1:] != [NO_ANSWER]


@dataclass(frozen=True)
class Example:
    """One row of tokens. Token i is predicted from those before it where `trained[i]` is set."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]  # never set at 0, and set at least once
    source: str = ""  # such as "faq.csv, row 214"
    # What some losses need besides:
    rejected: "Example | None" = None  # the same prompt with a worse answer
    reference: float = 0.0  # how much likelier the untrained model found this row, in nats
    teacher: "TopTokens | None" = None
    advantage: float = 0.0  # of a sampled reply, over the others to its prompt

    @property
    def rows(self) -> tuple["Example", ...]:
        """Those that must share a forward pass."""
        return (self,) if self.rejected is None else (self, self.rejected)


@dataclass(frozen=True)
class TopTokens:
    """For each trained token: itself, and then the others that a teacher finds likeliest."""

    ids: NDArray[np.int32]  # [trained, k]
    log_probs: NDArray[np.float32]  # [trained, k]


@dataclass(frozen=True)
class Split:
    """The training, held-out or test part of the data."""

    examples: Sequence[Example]  # read from disk on demand
    records: Sequence[Record]  # as read, before any cut: not one for each example
    record_of: Sequence[int]  # for each example, the record in which it starts
    key: str  # fingerprint of the tokens and their marks
    records_key: str  # fingerprint of the records alone: the same under any tokenizer
    max_id: int  # the largest token id, or -1
    max_tokens: int  # the length of the longest example
    answers: NDArray[np.uint64] | None = None  # for each record of chats, its answer's digest
    labelled: bool = False  # the answers come from a column of labels
    # Where a teacher's answers may be of any kind: the user's own records, and their `answers`.
    own: tuple[Sequence[Record], NDArray[np.uint64]] | None = None
    sources: Sequence[str] = ()  # of each record

    def sample(self, limit: int) -> list[int]:
        """At most `limit` of the examples."""
        answers = None if self.answers is None else self.answers[np.asarray(self.record_of, int)]
        return sample_indices(len(self.examples), limit, answers, self.labelled)


@dataclass(frozen=True)
class Data:
    train: Split
    eval: Split  # may be empty
    test: Split | None
    tokenizer: Any = None  # with the template that training uses
    columns: dict[str, str] = field(default_factory=dict)  # role -> column, as they were read
    held_back: int = 0  # rows of data.path that were held out, and so are not trained on
    off_topic: Sequence[Record] = ()  # requests without answers, on which a fallback is scored


def sample_indices(
    count: int, limit: int, answers: NDArray[np.uint64] | None = None, labelled: bool = False
) -> list[int]:
    """At most `limit` of range(count), the same in every run, so that scores can be paired.

    Every row is as likely to be in it. Where the `answers` are labels, each gets its true share.
    """
    if count <= limit:
        return list(range(count))
    order = np.random.RandomState(0).permutation(count)
    if answers is not None and are_labels(answers.tolist(), labelled):
        by_label = order[np.argsort(answers[order], kind="stable")]
        order = by_label[(np.arange(limit) * count + count // 2) // limit]
    return sorted(order[:limit].tolist())


def survey(answers: NDArray[np.uint64], limit: int = ROWS_READ) -> dict[int, float]:
    """A sample of rows, with one for each answer if those are few, and how many each stands for."""
    _, firsts, kinds, counts = np.unique(
        answers, return_index=True, return_inverse=True, return_counts=True
    )
    rows = np.array(sample_indices(len(answers), limit), int)
    if len(firsts) > limit:
        return dict.fromkeys(rows.tolist(), 1.0)
    rows = np.union1d(rows, firsts)
    weights = counts[kinds[rows]] / np.bincount(kinds[rows])[kinds[rows]]
    return dict(zip(rows.tolist(), weights.tolist(), strict=True))
