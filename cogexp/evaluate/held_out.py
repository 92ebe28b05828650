"""Putting a sample of the held-out examples on a sheet."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cogexp.data.examples import Example, Split
from cogexp.evaluate.cases import Case, cases_of
from cogexp.evaluate.questions import SAMPLE_TOKENS, Question
from cogexp.evaluate.sheet import Sheet
from cogexp.evaluate.suites import DESCRIBED
from cogexp.llama.jobs import Job
from cogexp.results import ExampleResult

SAMPLE_REPLIES = 16  # where no calls are judged
_TEXT_PROMPT_TOKENS = 32

Pose = Callable[[Sequence[Case]], list[Question]]


def add_held_out(
    sheet: Sheet, split: Split, indices: list[int], tokenizer: Any, pose: Pose, judge: bool
) -> list[Question]:
    """Add the examples at `indices`, and with `judge` every turn of their chats that has tools."""
    by_record: dict[int, list[int]] = {}
    for index in indices:
        by_record.setdefault(int(split.record_of[index]), []).append(index)
    chats = cases_of([split.records[record] for record in by_record], DESCRIBED)
    asked = _cases_to_ask(chats, judge)
    sources = [split.examples[members[0]].source for members in by_record.values()]
    posed = pose(
        [
            replace(case, source=source)
            for cases, source in zip(asked, sources, strict=True)
            for case in cases
        ]
    )
    waiting = iter(posed)
    samples = SAMPLE_REPLIES if not posed else 0
    for members, cases in zip(by_record.values(), asked, strict=True):
        questions = [next(waiting) for _ in cases]
        for index in members:
            example = split.examples[index]
            line = ExampleResult("", str(index), source=example.source)
            job = Job(example.ids.tolist(), np.flatnonzero(example.trained).tolist())
            if samples and not cases:
                samples -= 1
                job = _with_continuation(job, line, tokenizer)
            sheet.add(line, job, _take_last_answered(questions, example))
        for question in questions:
            sheet.add(ExampleResult("", f"{members[0]}.{question.case.id}"), question=question)
    return posed


def _cases_to_ask(chats: list[list[Case]], judge: bool) -> list[list[Case]]:
    judged = [[case for case in chat if judge and case.expected is not None] for chat in chats]
    if any(judged):
        return judged
    shown = [at for at, chat in enumerate(chats) if chat][:SAMPLE_REPLIES]
    return [
        [replace(chat[-1], expected=None)] if at in shown else [] for at, chat in enumerate(chats)
    ]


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
