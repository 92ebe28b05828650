"""The rows that a pruned model recovers on: the task's own, and augmented ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from random import Random
from typing import Any

import numpy as np

from cogexp.core import console
from cogexp.core.sequences import Mapped
from cogexp.core.store import fingerprint
from cogexp.data.examples import Example, Record, Split, TopTokens, sample_indices
from cogexp.data.frames import are_labels
from cogexp.data.tokens.masking import UNLIMITED, ChatMasker
from cogexp.making.prune.augment import Augmenter, Pieces
from cogexp.training.distillation import Distillation
from cogexp.training.inputs import Inputs

_MOST_COPIES, TOP_TOKENS = 12, 16
_LEAST_BELIEF = math.log(0.1)  # of the teacher in each token of an augmented row's answer
_FRESH = 2 / 3  # the most of a recovery's rows that the teacher has not seen
_COPYING = 0.3  # of those, set aside for rows that copy a word: it is the slowest thing to learn
_NEVER = -30.0  # as a log-probability: -inf would make the divergence NaN


@dataclass
class RecoveryRows:
    inputs: Inputs
    train: Split  # in the ids of `tokenizer`, which may be a trimmed one
    tokenizer: Any
    wanted: int  # augmented rows for the teacher to judge

    def taught(self, distillation: Distillation) -> Sequence[Example]:
        """The training rows and the augmented ones that the teacher agrees with."""
        own, extra = self.train.examples, self._augmented
        every = Mapped(
            len(own) + len(extra), lambda at: own[at] if at < len(own) else extra[at - len(own)]
        )
        taught = distillation.taught(
            every, [self.train.key, fingerprint([x.ids.tolist() for x in extra])]
        )
        tops = ((at, taught[at].teacher) for at in range(len(own), len(every)))
        sound = [at for at, top in tops if top and top.log_probs[:, 0].min() > _LEAST_BELIEF]
        if extra:
            console.say(
                f"The full model agrees with {len(sound):,} of {len(extra):,} augmented rows."
            )
        places = [*range(len(own)), *sound]
        return Mapped(len(places), lambda at: taught[places[at]])

    def filled(self, taught: Sequence[Example], count: int, seed: int) -> Sequence[Example]:
        """`count` rows or more. In place of most repeats come rows that are augmented afresh.

        A small model learns repeated rows by heart, and asking the teacher about new ones would
        cost several times its training. So these are learned with their own answer alone.
        """
        if not self._augmented or count <= len(taught):
            return taught
        known = len(taught) * max(round((1 - _FRESH) * count / len(taught)), 1)

        def row(at: int) -> Example:
            fresh = at >= known and self._fresh(at, Random(seed << 32 | at))
            return fresh or taught[at % len(taught)]

        return Mapped(count, row)

    @cached_property
    def longest(self) -> int:
        return max([self.train.max_tokens, *(len(x.ids) for x in self._augmented)])

    def _fresh(self, at: int, random: Random) -> Example | None:
        record = self._trained[at % len(self._trained)]
        if self._copying and random.random() < _COPYING:
            record = random.choice(self._copying)
        varied = self._augmenter.vary(record, random.getrandbits(64), self._pieces)
        rows = [x for x in self._masked(varied or record) if len(x.ids) <= self.longest]
        if not rows:
            return None
        row = random.choice(rows)
        ids = (row.ids[row.trained, None] + np.arange(TOP_TOKENS)) % len(self.tokenizer)
        log_probs = np.full(ids.shape, _NEVER, np.float32)
        log_probs[:, 0] = 0
        return replace(row, teacher=TopTokens(ids.astype(np.int32), log_probs))

    @cached_property
    def _trained(self) -> Sequence[Record]:
        """Not those that are too long, or that the template refuses."""
        places = np.unique(self.train.record_of)
        return Mapped(len(places), lambda at: self.train.records[int(places[at])])

    @cached_property
    def _records(self) -> list[Record]:
        records = self._trained
        return [records[at] for at in sample_indices(len(records), max(self.wanted, 1))]

    @cached_property
    def _augmenter(self) -> Augmenter:
        assert self.train.answers is not None
        has_labels = are_labels(self.train.answers.tolist(), self.train.labelled)
        return Augmenter(self._records, self.inputs.blueprint.tokenizer, has_labels)

    @cached_property
    def _pieces(self) -> Pieces:
        """For fresh rows alone: the teacher would often misspell such words, and so reject them."""
        return Pieces(self.tokenizer)

    @cached_property
    def _copying(self) -> list[Record]:
        return [x for x in self._records if any(map(str.isalpha, self._augmenter.copied_in(x)))]

    @cached_property
    def _augmented(self) -> list[Example]:
        if self.train.answers is None:
            return []
        count = min(self.wanted, _MOST_COPIES * len(self._trained))
        varied = filter(None, map(self._augmenter.vary, islice(cycle(self._records), 4 * count)))
        return [row for record in islice(varied, count) for row in self._masked(record)]

    @cached_property
    def _masker(self) -> ChatMasker:
        limits = self.inputs.cfg.data.max_length, self.inputs.blueprint.longest_input()
        return ChatMasker(self.tokenizer, min(limit or UNLIMITED for limit in limits))

    def _masked(self, record: Record) -> list[Example]:
        return [
            Example(np.array(row.ids, np.int32), np.frombuffer(row.trained, np.bool_), "augmented")
            for row in self._masker.mask(record).rows
        ]
