"""All that one file is asked: the jobs for llama.cpp, and the lines that their outcomes fill."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cogexp.core.metrics import PREFERENCE
from cogexp.core.results import ExampleResult
from cogexp.data.examples import Example, Split
from cogexp.data.records.shapes import system_of
from cogexp.evaluate.cases import Case, cases_of, to_ask
from cogexp.evaluate.estimates import Sum
from cogexp.evaluate.measure import Measured
from cogexp.evaluate.questions import SAMPLE_TOKENS, Answered, Question
from cogexp.evaluate.tool_calls.suites import DESCRIBED
from cogexp.runtime.llama.jobs import Job, Reply

FEWEST_EXAMPLES, MOST_EXAMPLES = 128, 1000
# What the default sample may hold. A reply is written a token at a time, so it counts threefold.
_CHARACTERS, _REPLY_COST = 200_000, 3
_TEXT_SAMPLES, _TEXT_PROMPT_TOKENS = 16, 32

Pose = Callable[[Sequence[Case]], list[Question]]


@dataclass(frozen=True)
class _Item:
    line: ExampleResult
    question: Question | None
    job: int | None  # its place in `jobs`
    held: int | None  # and in `held_jobs`
    rejected: int | None  # the place in `jobs` of a worse answer to the same prompt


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


def sample_of(split: Split, limit: int | None) -> list[int]:
    """Without a limit: as many examples as are quick to score, by any tokenizer's count."""
    some = [split.records[split.record_of[at]] for at in split.sample(FEWEST_EXAMPLES)]
    if limit is None and some and "messages" in some[0]:
        cost = sum(
            len(turn["content"] + str(turn.get("tool_calls", "")))
            * (_REPLY_COST if turn["role"] == "assistant" else 1)
            for record in some
            for turn in record["messages"]
            if turn["role"] != "system"
        )
        # What rows share is read once.
        shared = {str([system_of(x["messages"]), x.get("tools", "")]) for x in some}
        cost += sum(map(len, shared))
        limit = min(max(_CHARACTERS * len(some) // cost, FEWEST_EXAMPLES), MOST_EXAMPLES)
    return split.sample(limit or FEWEST_EXAMPLES)


def add_held_out(
    workload: Workload,
    split: Split,
    indices: list[int],
    tokenizer: Any,
    pose: Pose,
    with_calls: bool,
) -> None:
    """Add the examples at `indices`, and the turns of their chats that are to be replied to."""
    by_record: dict[int, list[int]] = {}
    for index in indices:
        by_record.setdefault(int(split.record_of[index]), []).append(index)
    chats = cases_of([split.records[record] for record in by_record], DESCRIBED)
    asked = [[x for x in to_ask(chat) if with_calls or x.expected is None] for chat in chats]
    sources = [split.examples[members[0]].source for members in by_record.values()]
    cases = zip(asked, sources, strict=True)
    waiting = iter(pose([replace(case, source=source) for chat, source in cases for case in chat]))
    samples = _TEXT_SAMPLES if split.answers is None else 0
    for members, chat in zip(by_record.values(), asked, strict=True):
        questions = [next(waiting) for _ in chat]
        for index in members:
            example = split.examples[index]
            line = ExampleResult("", str(index), source=example.source)
            job, *worse = (
                Job(x.ids.tolist(), np.flatnonzero(x.trained).tolist()) for x in example.rows
            )
            if samples:
                samples -= 1
                job = _with_continuation(job, line, tokenizer)
            workload.add(line, job, _take_last_answered(questions, example), *worse)
        for question in questions:
            workload.add(ExampleResult("", f"{members[0]}.{question.case.id}"), question=question)


def _take_last_answered(questions: list[Question], example: Example) -> Question | None:
    """The last question whose prompt starts the example, and whose answer it trains on."""
    for at in reversed(range(len(questions))):
        prompt = questions[at].prompt
        if example.trained[len(prompt) :].any() and example.ids[: len(prompt)].tolist() == prompt:
            return questions.pop(at)
    return None


def _with_continuation(job: Job, line: ExampleResult, tokenizer: Any) -> Job:
    """For plain text, the sample reply goes on from an example's first tokens."""
    length = min(_TEXT_PROMPT_TOKENS, len(job.ids) // 2)
    line.prompt = tokenizer.decode(job.ids[:length])
    line.expected = tokenizer.decode(job.ids[length : length + SAMPLE_TOKENS])
    return replace(job, prompt_length=length, max_tokens=SAMPLE_TOKENS)
