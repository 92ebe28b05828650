"""The rows that a pruned model recovers on: the task's own, and augmented ones.

A small model that saw only the training rows would learn their names by heart, and would fail on
a word that its trimmed vocabulary has to spell out.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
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
from cogexp.training.distillation import Distillation
from cogexp.training.inputs import Inputs

AUGMENTING_VERSION = 2
_WORD = re.compile(r"\w+")
_SPACED = re.compile(r"(\w+)( ?)")
_ALWAYS = 0.9  # a word is copied if its prompt has it in this share of the answers that have it
_RARE = 0.01  # of the rows
_SWAPPED, _MISTYPED, _JOINED = 0.7, 0.12, 0.4
_PIECED = 0.6  # of the swapped words, where pieces are given
_DROPPED, _REPLACED = 0.07, 0.08  # of a prompt's other words

_MOST_COPIES, TOP_TOKENS = 12, 16
_LEAST_BELIEF = math.log(0.1)  # of the teacher in each token of an augmented row's answer
_FRESH = 2 / 3  # the most of a recovery's rows that the teacher has not seen
_COPYING = 0.3  # of those, set aside for rows that copy a word: it is the slowest thing to learn
_NEVER = -30.0  # as a log-probability: -inf would make the divergence NaN


class Pieces:
    """Made-up words in which every token of a vocabulary has its turn.

    A name often has one token after a space and others after a quote, so copying it is learned
    token by token. Real words would hardly ever use the rare ones.
    """

    def __init__(self, tokenizer: Any) -> None:
        texts = _token_texts(tokenizer)
        self._capitals, self._others, self._endings = (
            sorted({x.strip() for x in texts if re.fullmatch(pattern, x)})
            for pattern in (" ?[A-Z][a-z]*", " ?[a-z]+", "[a-z]+")
        )

    def word_like(self, word: str, random: Random) -> str:
        start = random.choice((self._capitals if word[0].isupper() else self._others) or [word])
        return start + "".join(random.choices(self._endings or [""], k=random.choice([0, 0, 1, 2])))


class Augmenter:
    def __init__(self, records: Sequence[Record], tokenizer: Any, has_labels: bool) -> None:
        """The full `tokenizer` gives the new words, most of which the task never had."""
        self._random, self._has_labels = Random(0), has_labels
        said, copied = Counter[str](), Counter[str]()
        for record in () if has_labels else records:
            asked, answer = _words(record, "user"), _words(record, "assistant")
            said.update(answer)
            copied.update(answer & asked)
        # `records` may be a sample, and a word that it lacks is a rare one, so it may change.
        self._kept = said.keys() - {
            word
            for word, count in copied.items()
            if word.isdigit()
            or (word.isalpha() and _ALWAYS * said[word] <= count <= max(2, _RARE * len(records)))
        }
        texts = _token_texts(tokenizer)
        words = {x.strip().lower() for x in texts if re.fullmatch(r" ?[A-Za-z][a-z]{1,9}", x)}
        self._words = sorted(words)
        self._own_words = [x for row in records for x in sorted(_words(row, "user")) if x.isalpha()]

    def copied_in(self, record: Record) -> list[str]:
        """The words that its answer copies from its prompt, and that could be any others."""
        if self._has_labels:
            return []
        both = _words(record, "assistant") & _words(record, "user")
        free = both - self._kept - _words(record, "system") - _words(record, "tool")
        return sorted(word for word in free if word.isalpha() or word.isdigit())

    def vary(
        self, record: Record, seed: int | None = None, pieces: Pieces | None = None
    ) -> Record | None:
        """None if nothing changed. With a `seed`, earlier calls play no part in the result."""
        if seed is not None:
            self._random.seed(seed)
        answer = _words(record, "assistant")
        swaps = {
            word: self._another(word, pieces)
            for word in self.copied_in(record)
            if self._random.random() < _SWAPPED
        }

        def asked(word: str) -> str:
            return swaps.get(word) or (word if word in answer else self._disturbed(word))

        varied = deepcopy(record)
        for holder, key in _texts(varied, "user"):
            holder[key] = _SPACED.sub(lambda x: (new := asked(x[1])) and new + x[2], holder[key])
        for holder, key in _texts(varied, "assistant"):
            holder[key] = _WORD.sub(lambda x: swaps.get(x[0], x[0]), holder[key])
        return None if varied == record else varied

    def _another(self, word: str, pieces: Pieces | None) -> str:
        random = self._random
        if word.isdigit():
            least = 10 ** (len(word) - 1) * (word[0] != "0")
            return (
                str(random.randrange(least, 10 ** len(word))).zfill(len(word))
                if len(word) < 20
                else word
            )
        if pieces and random.random() < _PIECED:
            new = pieces.word_like(word, random)
        else:
            new = "".join(random.choices(self._words or [word], k=1 + (random.random() < _JOINED)))
        return new.upper() if word[1:].isupper() else new.title() if word[0].isupper() else new

    def _disturbed(self, word: str) -> str:
        random = self._random
        if word.isalpha() and (chance := random.random()) < _DROPPED + _REPLACED:
            source = random.choice([self._own_words, self._words]) or [word]
            return "" if chance < _DROPPED else random.choice(source)
        return self._mistyped(word)

    def _mistyped(self, word: str) -> str:
        if len(word) < 4 or not word.isalpha() or self._random.random() >= _MISTYPED:
            return word
        at = self._random.randrange(1, len(word) - 1)
        one, two = word[at], word[at + 1]
        return word[:at] + self._random.choice([two + one, two, one + one + two]) + word[at + 2 :]


def _token_texts(tokenizer: Any) -> list[str]:
    return tokenizer.batch_decode([[id] for id in range(len(tokenizer))])


def _texts(record: Record, role: str) -> Iterator[tuple[Record, str]]:
    for turn in record["messages"]:
        if turn["role"] == role:
            yield turn, "content"
            yield from ((call["function"], "arguments") for call in turn.get("tool_calls", ()))


def _words(record: Record, role: str) -> set[str]:
    return {word for holder, key in _texts(record, role) for word in _WORD.findall(holder[key])}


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
