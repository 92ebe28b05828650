"""Scoring and replying to many sequences side by side. Child only."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from cogexp.core.errors import LlamaError
from cogexp.core.sequences import common_length
from cogexp.runtime.llama.jobs import Job, Reply, Sampling, prefix_groups
from cogexp.runtime.llama.library import lib, new_error
from cogexp.runtime.llama.model import Entry, Logits, Model

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_FIRST_TRIED = 64

# Takes a job's index, a scored position, and the logits that predict the token there.
OnLogits = Callable[[int, int, Logits], None]


class Sampler:
    def __init__(self, model: Model, sampling: Sampling, stream: int, grammar: str | None) -> None:
        """`stream` tells apart the replies of one seed. `grammar` is in llama.cpp's GBNF."""
        self._sampling, self._stream = sampling, stream
        self._grammar = None
        if grammar is not None:
            self._grammar = lib.llama_sampler_init_grammar(model.vocab, grammar.encode(), b"root")
            if not self._grammar:
                raise LlamaError(f"llama.cpp refuses the grammar: {new_error()}")

    @cached_property
    def _random(self) -> np.random.Generator:
        """Making one takes a tenth as long as a tiny model's whole reply."""
        return np.random.default_rng([self._sampling.seed, self._stream])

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


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling | None = None,
    grammars: Sequence[str | None] | None = None,
) -> list[Reply]:
    jobs = [
        Job(prompt, prompt_length=len(prompt), grammar=grammar)
        for prompt, grammar in zip(prompts, grammars or [None] * len(prompts), strict=True)
    ]
    replies = dict(run_jobs(model, jobs, sampling or Sampling()))
    return [replies[index] for index in range(len(jobs))]


def reply_alone(model: Model, job: Job, sampling: Sampling, stream: int) -> Reply:
    """What it shares with the last prompt and reply is not read again."""
    kept = common_length(model.held, job.ids[: job.silent]) if model.can_rewind else 0
    if kept:
        model.rewind(0, kept)
    else:
        model.clear()
    model.held = []  # in case this fails midway
    run = _Run(model, stream, job, sampling, kept)
    run.start(0)
    while not run.has_read_all() or run.go_on():
        _step(model, [run], None)
    model.held = run.tokens
    return run.reply


def run_jobs(
    model: Model,
    jobs: Sequence[Job],
    sampling: Sampling,
    on_logits: OnLogits | None = None,
) -> Iterator[tuple[int, Reply]]:
    """Yield each job's index and reply as it ends. A job that asks for none gets an empty one."""
    for job in jobs:
        if not 0 < job.given <= model.context_size:
            raise LlamaError(
                f"{model.path} cannot read {job.given} tokens in a context of {model.context_size}."
            )
    both = {at for at, job in enumerate(jobs) if job.scored and job.prompt_length}
    if both and not model.can_rewind:  # a wrong guess could not be taken back: make two passes
        first = [replace(job, prompt_length=None) if job.scored else job for job in jobs]
        ended = run_jobs(model, first, sampling, on_logits)
        yield from ((index, reply) for index, reply in ended if index not in both)
        indices = sorted(both)
        second = [replace(jobs[index], scored=()) for index in indices]
        ended = run_jobs(model, second, sampling)
        yield from ((indices[at], reply) for at, reply in ended)
        return
    model.clear()
    holder, held = model.runtime.sequences, list[int]()
    for shared, indices in prefix_groups(jobs):
        prefix = list(jobs[indices[0]].ids[:shared])
        kept = common_length(held, prefix) if model.can_rewind else 0
        model.rewind(holder, kept)
        model.feed(prefix, kept, holder)
        held = prefix
        runs = deque(_Run(model, at, jobs[at], sampling, shared) for at in indices)
        yield from _run_group(model, runs, model.context_size - shared, on_logits)


def _run_group(
    model: Model, waiting: deque["_Run"], room: int, on_logits: OnLogits | None
) -> Iterator[tuple[int, Reply]]:
    """Keep the batch full: a job starts as soon as a sequence and room in the cache are free."""
    holder = model.runtime.sequences
    free = list(range(holder))
    running: list[_Run] = []
    while waiting or running:
        while waiting and free and waiting[0].room <= room:
            run = waiting.popleft()
            run.start(free.pop())
            model.share(holder, run.sequence)
            room -= run.room
            running.append(run)
        _step(model, running, on_logits)
        for run in [run for run in running if run.has_read_all() and not run.go_on()]:
            model.rewind(run.sequence, 0)
            running.remove(run)
            free.append(run.sequence)
            room += run.room
            yield run.index, run.reply


def _step(model: Model, running: list["_Run"], on_logits: OnLogits | None) -> None:
    entries: list[Entry] = []
    for run in running:
        entries += run.next_entries(model.batch_size - len(entries))
    by_sequence = {run.sequence: run for run in running}
    wanted = [entry for entry in entries if entry.wants_logits]
    for entry, logits in zip(wanted, model.decode(entries), strict=True):
        run, position = by_sequence[entry.sequence], entry.position + 1
        if on_logits and position in run.scored:
            on_logits(run.index, position, logits)
        run.consider(position, logits)


class _Run:
    """A job under way."""

    def __init__(self, model: Model, index: int, job: Job, sampling: Sampling, read: int) -> None:
        self.index, self.scored = index, set(job.scored)
        self.reply = Reply(stop="" if job.prompt_length else "end")
        self.sequence = -1
        self._model, self._job, self._sampling = model, job, sampling
        self.tokens = list(job.ids[: job.given])
        self._read = read
        self._text = b""
        self._prompt = job.prompt_length or 0
        self._next: int | None = job.prompt_length  # where the reply goes on, while it can
        # Past the trained length, a model with learned positions would abort.
        longest = min(model.context_size, max(model.trained_context, self._prompt))
        self._limit = min(job.max_tokens or sampling.max_tokens, longest - self._prompt + 1)
        self.room = max(job.given, self._prompt + self._limit - 1 if self._prompt else 0) - read

    def start(self, sequence: int) -> None:
        self.sequence = sequence
        self._sampler = Sampler(self._model, self._sampling, self.index, self._job.grammar)

    def next_entries(self, most: int) -> list[Entry]:
        positions = range(self._read, min(len(self.tokens), self._read + most))
        self._read += len(positions)
        tokens, sequence, scored = self.tokens, self.sequence, self.scored
        replying = len(tokens) + 1 if self._next is None else self._next
        return [
            Entry(int(tokens[at]), at, sequence, at + 1 >= replying or at + 1 in scored)
            for at in positions
        ]

    def has_read_all(self) -> bool:
        return self._read == len(self.tokens)

    def consider(self, position: int, logits: Logits) -> None:
        """Pick the reply's next token, if all tokens before `position` are the reply's own."""
        if position != self._next:
            return
        token = self._sampler.pick(logits)
        if token is not None:
            odds = np.exp(logits - logits.max())
            self.reply.probability *= float(odds[token] / odds.sum())
        self._add(token)
        guessed = position < len(self.tokens) and token == self.tokens[position]
        self._next = position + 1 if guessed and not self.reply.stop else None

    def _add(self, token: int | None) -> None:
        reply, is_over = self.reply, self._job.is_over
        if token is None:
            reply.stop = "invalid"
        elif self._model.is_end(token):
            reply.stop, reply.end_token = "end", token
        else:
            reply.tokens.append(token)
            self._text += self._model.piece(token)
            reply.text = self._text.decode(errors="replace")
            if is_over and is_over(reply.text, len(reply.tokens)):
                reply.stop = "stopped"
            elif len(reply.tokens) >= self._limit:
                reply.stop = "length"

    def go_on(self) -> bool:
        """Queue the reply's last token, in place of any wrong guess. False if the job is done."""
        if self.reply.stop:
            self._sampler.close()
            return False
        length = self._prompt + len(self.reply.tokens) - 1
        if length < len(self.tokens):
            self._model.rewind(self.sequence, length)
        self.tokens[length:] = self.reply.tokens[-1:]
        self._read, self._next = length, length + 1
        self.scored = set()
        return True
