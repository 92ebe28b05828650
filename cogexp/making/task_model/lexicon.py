"""What the encoder knows of the words around a task, which its few rows do not have."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from cogexp.making.task_model.encoder import Encoder, script_of
from cogexp.making.task_model.probe import nearest

_MOST_WORDS, _NEW_WORDS, _COMMONEST, _NEIGHBOURS = 20_000, 1500, 400, 6
_OF_ALL_TOPICS, _FEWEST_OF_ONE, _MOST_OF_ONE = 50_000, 40, 250  # words
_RARITY = 0.02

Meanings = Callable[[Sequence[str]], Tensor]  # sentence embeddings


class Lexicon:
    def __init__(
        self,
        words: Counter[str],
        context: Counter[str],
        requests: Sequence[str],
        encoder: Encoder,
        meanings: Meanings | None,
    ) -> None:
        """`words` are those of the `requests`, and `context` those outside their copied values.

        Many requests have words enough, and can do without `meanings`.
        """
        self._encoder, self._meanings = encoder, meanings
        own = [word for word, _ in words.most_common(_MOST_WORDS)] or ["word"]
        scripts = Counter(map(script_of, own))
        self.all = (
            encoder.common_words(frozenset(x for x, n in scripts.items() if 10 * n >= len(own)))
            or own
        )
        self.rank = {word: at for at, word in enumerate(self.all)}
        self.common, self._centre = self.all[:_COMMONEST], torch.zeros(())
        self.topics: dict[str, list[str]] = {}  # by request
        if meanings:
            self._centre = (senses := meanings(self.all)).mean(0)
            rarity = _RARITY * (torch.arange(len(self.all)) + 500.0).log()[:, None]
            theirs = torch.cat([normalize(senses - self._centre, dim=1), -rarity], 1)
            ours = torch.cat([meanings(requests), torch.ones(len(requests), 1)], 1)
            count = min(max(_OF_ALL_TOPICS // len(requests), _FEWEST_OF_ONE), _MOST_OF_ONE)
            for request, near in zip(requests, nearest(ours, theirs, count)[1], strict=True):
                self.topics[request] = [self.all[at] for at in near.tolist()]
        vectors: dict[str, Tensor] = {}
        for some in (self.all, own):
            vectors |= dict(zip(some, self.vectors(some), strict=True))

        def neighbours(asked: list[str], among: list[str]) -> dict[str, list[str]]:
            ours, theirs = (torch.stack([vectors[x] for x in y]) for y in (asked, among))
            places = nearest(ours, theirs, _NEIGHBOURS + 1)[1].tolist()
            return {
                word: [among[at] for at in near if among[at] != word]
                for word, near in zip(asked, places, strict=True)
            }

        # The words that new requests are likeliest to bring are common ones near the task's own.
        self.far, worth = neighbours(own, self.all), Counter[str]()
        for word, others in self.far.items():
            for other in (x for x in others if x not in words):
                worth[other] += math.sqrt(context[word] / (self.rank[other] + 500))  # type: ignore[assignment]
        new = [word for word, _ in worth.most_common(_NEW_WORDS)]
        self.known = list(dict.fromkeys([*own, *self.common, *new]))
        self.near = neighbours(own, self.known)

    def vectors(self, words: Sequence[str]) -> Tensor:
        return self.with_senses(self._encoder.vectors(words), words)

    def with_senses(self, embeddings: Tensor, words: Sequence[str]) -> Tensor:
        """An embedding tells what kind of word it is; the encoder's output, what it means."""
        if not self._meanings:
            return embeddings
        return normalize(embeddings + normalize(self._meanings(words) - self._centre, dim=1), dim=1)
