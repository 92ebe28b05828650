"""Choosing the next token of one reply. Child only."""

import ctypes

import numpy as np

from cogexp.errors import LlamaError
from cogexp.llama.library import lib, new_error
from cogexp.llama.model import Logits, Model
from cogexp.llama.runtime import Sampling

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_FIRST_TRIED = 64


class Sampler:
    def __init__(self, model: Model, sampling: Sampling, stream: int, grammar: str | None) -> None:
        """`stream` tells apart the replies of one seed. `grammar` is in llama.cpp's GBNF."""
        self._sampling = sampling
        self._random = np.random.default_rng([sampling.seed, stream])
        self._grammar = None
        if grammar is not None:
            self._grammar = lib.llama_sampler_init_grammar(model.vocab, grammar.encode(), b"root")
            if not self._grammar:
                raise LlamaError(f"llama.cpp refuses the grammar: {new_error()}")

    def close(self) -> None:
        if self._grammar:
            lib.llama_sampler_free(self._grammar)
            self._grammar = None

    def pick(self, logits: Logits) -> int | None:
        """None where the logits are not numbers, or the grammar allows no token."""
        token = self._draw(logits)
        if token is None or not self._grammar:
            return token
        # Asking the grammar about every token is slow, and the first choice mostly fits.
        if self._masked(logits, np.array([token]))[token] == -np.inf:
            token = None
            if self._sampling.temperature == 0 and len(logits) > _FIRST_TRIED:
                likeliest = np.argpartition(logits, -_FIRST_TRIED)[-_FIRST_TRIED:]
                token = self._draw(self._masked(logits, likeliest))
            if token is None:
                token = self._draw(self._masked(logits, np.arange(len(logits))))
        if token is not None:
            lib.llama_sampler_accept(self._grammar, token)
        return token

    def _masked(self, logits: Logits, tokens: np.ndarray) -> Logits:
        """The logits of those `tokens` that the grammar allows, and -inf for all others."""
        candidates = np.zeros(len(tokens), _CANDIDATE)
        candidates["id"], candidates["logit"] = tokens, logits[tokens]
        array = lib.llama_token_data_array(
            candidates.ctypes.data_as(lib.llama_token_data_p), len(tokens), -1, False
        )
        lib.llama_sampler_apply(self._grammar, ctypes.byref(array))
        masked = np.full_like(logits, -np.inf)
        masked[candidates["id"]] = candidates["logit"]
        return masked

    def _draw(self, logits: Logits) -> int | None:
        """Top-k, then top-p, then temperature: the order of llama.cpp's own chain."""
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            return None
        sampling = self._sampling
        if sampling.temperature == 0:
            return best
        kept = np.arange(len(logits))
        if 0 < sampling.top_k < len(logits):
            kept = np.argpartition(logits, -sampling.top_k)[-sampling.top_k :]
        if sampling.top_p < 1:
            kept = kept[np.argsort(-logits[kept])]
            mass = np.exp(logits[kept] - logits[best], dtype=np.float64).cumsum()
            kept = kept[: np.searchsorted(mass, sampling.top_p * mass[-1]) + 1]
        mass = np.exp((logits[kept].astype(float) - logits[best]) / sampling.temperature).cumsum()
        return int(kept[np.searchsorted(mass, self._random.random() * mass[-1], side="right")])
