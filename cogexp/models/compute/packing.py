"""Laying examples end to end in one row, with each shared prefix present once.

The examples form a prefix tree, and the row is that tree in depth-first order. A token's subtree
is then one stretch of the row, so a single number says who may attend to it:

    token i sees token j  <=>  j <= i < ends[j]
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cogexp.data.examples import Example


@dataclass(frozen=True)
class Pack:
    ids: NDArray[np.int64]  # [tokens]
    positions: NDArray[np.int64]  # [tokens], within the token's own example
    ends: NDArray[np.int64]  # [tokens]
    predictors: NDArray[np.int64]  # [labels], the place in the row that predicts each label
    labels: NDArray[np.int64]  # [labels]


def inputs(example: Example) -> NDArray[np.int32]:
    """The tokens that some label depends on: those before the last trained one."""
    return example.ids[: np.flatnonzero(example.trained)[-1]]


def shared_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def in_tree_order(examples: Sequence[Example]) -> list[Example]:
    """Sorted so that each example follows the one with which it shares the most."""
    return sorted(examples, key=lambda example: inputs(example).tobytes())


def split(examples: Sequence[Example], budget: int) -> list[list[Example]]:
    """Groups of about `budget` packed tokens. An example that is longer goes alone.

    A prefix that a whole group shares is not counted: a long one would otherwise fill the
    budget by itself and be computed again for every example. Since each further group repeats
    the prefix, it also raises the budget by its length, to double at most.
    """
    groups: list[list[Example]] = []
    tokens = common = 0
    for example in in_tree_order(examples):
        own = inputs(example)
        shared = shared_length(inputs(groups[-1][-1]), own) if groups else 0
        prefix = min(common, shared)
        added = len(own) + sum(
            len(x) - shared_length(own, x) for x in map(inputs, example.rows[1:])
        )
        if groups and tokens + added - shared <= budget + prefix + min(prefix, budget):
            groups[-1].append(example)
            tokens, common = tokens + added - shared, prefix
        else:
            groups.append([example])
            tokens, common = added, len(own)
    return groups


def pack(examples: Sequence[Example]) -> Pack:
    """The labels keep the order of `examples`."""
    ids, positions, predictors = [], [], {}
    ends = np.zeros(sum(len(example.ids) for example in examples), np.int64)
    previous = np.empty(0, np.int32)
    places = np.empty(0, np.int64)  # where each token of the previous example lies in the row
    size = 0
    for example in in_tree_order(examples):
        own = inputs(example)
        shared = shared_length(previous, own)
        added = len(own) - shared
        places = np.concatenate([places[:shared], np.arange(size, size + added)])
        size += added
        ends[places] = size
        ids.append(own[shared:])
        positions.append(np.arange(shared, len(own)))
        predictors[id(example)] = places[np.flatnonzero(example.trained) - 1]
        previous = own
    labels = [example.ids[example.trained] for example in examples]
    columns = (ids, positions, [ends[:size]], [predictors[id(x)] for x in examples], labels)
    return Pack(*(np.concatenate(parts).astype(np.int64) for parts in columns))
