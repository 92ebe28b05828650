"""All that one file is asked: the jobs for llama.cpp, and the lines that their outcomes fill."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cogexp.evaluate.estimates import Sum
from cogexp.evaluate.measure import Measured
from cogexp.evaluate.questions import Question
from cogexp.evaluate.scorers import Attempt
from cogexp.llama.jobs import Job, Reply
from cogexp.metrics import PREFERENCE
from cogexp.results import ExampleResult


@dataclass(frozen=True)
class _Item:
    line: ExampleResult
    question: Question | None
    job: int | None  # its place in `jobs`
    held: int | None  # and in `held_jobs`
    rejected: int | None  # the place in `jobs` of a worse answer to the same prompt


@dataclass
class Answered:
    line: ExampleResult
    free: Attempt | None = None
    held: Attempt | None = None  # to the grammar


@dataclass
class Workload:
    jobs: list[Job] = field(default_factory=list)
    held_jobs: list[Job] = field(default_factory=list)  # the same questions under a grammar
    _items: list[_Item] = field(default_factory=list)

    @property
    def questions(self) -> list[Question]:
        return [item.question for item in self._items if item.question]

    def add(
        self,
        line: ExampleResult,
        scoring: Job | None = None,
        question: Question | None = None,
        rejected: Job | None = None,
    ) -> None:
        """With both, the question's prompt must start the scored tokens, and they share a pass."""
        job = question.job() if question else None
        if job and scoring:
            job = replace(job, ids=scoring.ids, scored=scoring.scored)
        held = question.job(held=True) if question else None
        places = _append(self.jobs, job or scoring), _append(self.held_jobs, held)
        self._items.append(_Item(line, question, *places, _append(self.jobs, rejected)))

    @property
    def rejected_jobs(self) -> set[int]:
        return {item.rejected for item in self._items if item.rejected is not None}

    def answered(self, measured: Measured, held: Sequence[Reply]) -> list[Answered]:
        found = []
        for item in self._items:
            line, question, reply = replace(item.line, scores={}), item.question, None
            if item.job is not None and self.jobs[item.job].prompt_length:
                reply = measured.replies[item.job]
                line.reply = reply.text
            if item.job is not None and (sums := measured.sums[item.job]).loss.count:
                line.tokens = sums.loss.count
                line.loss, line.kld, line.top1_agreement = map(
                    _mean, (sums.loss, sums.kld, sums.agreement)
                )
                if item.rejected is not None:
                    worse = measured.sums[item.rejected].loss
                    line.scores[PREFERENCE] = float(sums.loss.total < worse.total)
            found.append(Answered(line))
            if question:
                line.source = line.source or question.case.source
                line.prompt, line.expected = (
                    question.case.messages[-1]["content"],
                    question.expected,
                )
                found[-1].free = question.attempt(reply)
                line.ended = found[-1].free.ended
            if question and question.grammar:
                reply = None if item.held is None else held[item.held]
                line.grammar_reply, found[-1].held = (
                    reply.text if reply else None,
                    question.attempt(reply),
                )
        return found


def _append(jobs: list[Job], job: Job | None) -> int | None:
    if job is None:
        return None
    jobs.append(job)
    return len(jobs) - 1


def _mean(tokens: Sum) -> float | None:
    return tokens.total / tokens.count if tokens.count and math.isfinite(tokens.total) else None
