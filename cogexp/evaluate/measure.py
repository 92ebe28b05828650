"""Everything that is measured on one file in llama.cpp: speed, a text's chunks, and the jobs."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, Self

import psutil

from cogexp.core import console
from cogexp.core.errors import DataError
from cogexp.evaluate.estimates import Predictions, Sum, Sums
from cogexp.runtime.llama.child import report, run_in_child
from cogexp.runtime.llama.jobs import (
    Job,
    Reply,
    Runtime,
    Sampling,
    batched_runtime,
    default_threads,
)

_BLOCK = 32_768  # characters tokenized at once
_OVERLAP = 256
# The last place where one word ends and one space leads to the next: no token spans it.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)

Tokenize = Callable[[str], list[int]]

if TYPE_CHECKING:
    from cogexp.runtime.llama.model import Logits

TEXT_CONTEXT = 512
_TIMED_PROMPT, _TIMED_REPLY = 128, 24
_TIMED_REPLIES, _TIMED_SECONDS = 64, 3
_TIMINGS, _LONG_ENOUGH = 5, 0.5  # a speed is the median of so many, unless they take more seconds


def check_text(path: Path) -> None:
    if not path.is_file():
        raise DataError(f"{path}: there is no such text file.")
    if not sum(map(len, _blocks(path))):  # all of it, since any part may not be UTF-8
        raise DataError(f"{path} is empty.")


def chunks(path: Path, tokenize: Tokenize, length: int, bos: int | None) -> Iterator[list[int]]:
    """Runs of `length` tokens, without the rest. `bos` starts the text, and overwrites the first
    token of each later chunk."""
    waiting = [] if bos is None else [bos]
    for ids in _tokens(path, tokenize):
        waiting += ids
        whole = len(waiting) - len(waiting) % length
        for start in range(0, whole, length):
            yield [waiting[start] if bos is None else bos, *waiting[start + 1 : start + length]]
        del waiting[:whole]


def scored_positions(length: int) -> range:
    """The second half only, so that each prediction has half a chunk of context."""
    return range(length // 2 + 1, length)


def _tokens(path: Path, tokenize: Tokenize) -> Iterator[list[int]]:
    """Each block is tokenized behind the end of the last, as some tokenizers mark a start."""
    before = ""
    for block in _blocks(path):
        known, ids = tokenize(before), tokenize(before + block)
        yield ids[len(known) :] if ids[: len(known)] == known else tokenize(block)
        before = block[-_OVERLAP:]


def _blocks(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8", newline="") as file:
            text = file.read(_BLOCK)
            while more := file.read(_BLOCK):
                gap = _LAST_GAP.match(text)
                cut = gap.end() if gap else len(text)
                yield text[:cut]
                text = text[cut:] + more
            yield text.removesuffix("\n")  # as llama-perplexity reads a file
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text: {error.reason}.") from error


@dataclass(frozen=True)
class Work:
    path: Path
    runtime: Runtime  # its context is that of the text's chunks, and of the speed test
    jobs: Sequence[Job] = ()
    sampling: Sampling = field(default_factory=Sampling)
    text: Path | None = None
    max_chunks: int | None = None
    predictions: Path | None = None  # the folder of the reference's
    is_reference: bool = False  # then they are written there


@dataclass
class Speed:
    prompt_tokens_per_s: float
    tokens_per_s: float
    memory_gb: float
    threads: int


@dataclass
class Measured:
    speed: Speed
    sums: list[Sums]  # for each job
    replies: list[Reply]
    text: Sums | None

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        def sums(values: dict[str, Any]) -> Sums:
            # JSON has null for a total that is not a number.
            known: Iterator[dict[str, Any]] = (
                {k: math.nan if v is None else v for k, v in x.items()} for x in values.values()
            )
            return Sums(*(Sum(**part) for part in known))

        replies = [Reply(**reply) for reply in saved["replies"]]
        text = saved["text"] and sums(saved["text"])
        return cls(Speed(**saved["speed"]), list(map(sums, saved["sums"])), replies, text)


def measure(work: Work, label: str) -> Measured:
    total = None if work.text and not work.max_chunks else len(work.jobs)
    if total is not None and work.text and work.max_chunks:
        total += work.max_chunks
    with console.progress(f"Scoring {label}", total, "example" if work.jobs else "chunk") as bar:
        return run_in_child(_measure, work, doing=f"scoring {label}", on_progress=bar.update)


def _measure(work: Work) -> Measured:
    speed = _time(work)
    text = _score_text(work, work.text) if work.text else None
    return Measured(speed, *_run_jobs(work), text)


def _time(work: Work) -> Speed:
    """Speed and memory as a user meets them: one sequence, in a context of its own."""
    from cogexp.runtime.llama.model import Entry, Model

    before = psutil.Process().memory_info().rss
    with Model(work.path, work.runtime) as model:
        room = min(model.context_size, model.trained_context)
        prompt = min(_TIMED_PROMPT, room // 2)
        reply = range(prompt, min(prompt + _TIMED_REPLY, room))
        model.decode([Entry(0, 0, 0, True)])  # reads the weights from disk
        reading: list[float] = []
        while len(reading) < _TIMINGS and sum(reading) < _LONG_ENOUGH:
            model.clear()
            start = time.perf_counter()
            model.feed([at % model.size for at in range(prompt)])
            model.synchronize()
            reading.append(time.perf_counter() - start)
        writing = []
        for at in reply:
            start = time.perf_counter()
            model.decode([Entry(at % model.size, at, 0, True)])
            writing.append(time.perf_counter() - start)
        memory = psutil.Process().memory_info().rss - before
    threads = work.runtime.threads or default_threads()
    return Speed(prompt / median(reading), 1 / median(writing), memory / 1e9, threads)


def time_replies(path: Path, runtime: Runtime, jobs: Sequence[Job]) -> float:
    spread = jobs[:: max(len(jobs) // _TIMED_REPLIES, 1)]
    runtime = replace(batched_runtime(runtime, spread), sequences=1)
    return run_in_child(_time_replies, path, runtime, spread, doing="timing replies")


def _time_replies(path: Path, runtime: Runtime, jobs: Sequence[Job]) -> float:
    from cogexp.runtime.llama.generation import run_jobs
    from cogexp.runtime.llama.model import Model

    speeds: list[float] = []
    with Model(path, runtime) as model:
        deadline = time.perf_counter() + _TIMED_SECONDS
        while len(speeds) < _TIMINGS and (not speeds or time.perf_counter() < deadline):
            times: list[float] = []  # from the first reply on, which also reads the shared prompt
            for _ in run_jobs(model, [jobs[0], *jobs], Sampling()):
                times.append(time.perf_counter())
                if times[1:] and times[-1] > deadline:
                    break
            if not speeds or len(times) > len(jobs):  # a part of the rows may be the quick ones
                speeds.append((len(times) - 1) / (times[-1] - times[0]))
    return median(speeds)


def _predictions(work: Work, vocabulary: int, name: str) -> closing[Predictions]:
    path = work.predictions / f"{name}.predictions" if work.predictions else None
    return closing(Predictions(vocabulary, path, work.is_reference))


def _run_jobs(work: Work) -> tuple[list[Sums], list[Reply]]:
    from cogexp.runtime.llama.generation import run_jobs
    from cogexp.runtime.llama.model import Model

    jobs = work.jobs
    sums, replies = [Sums() for _ in jobs], [Reply() for _ in jobs]
    if not jobs:
        return sums, replies
    runtime = batched_runtime(work.runtime, jobs)
    with (
        Model(work.path, runtime) as model,
        _predictions(work, model.size, "examples") as predictions,
    ):

        def count(index: int, at: int, logits: "Logits") -> None:
            predictions.add(index, jobs[index].ids, at, logits, sums[index])

        for index, reply in run_jobs(model, jobs, work.sampling, count):
            predictions.finish(index, jobs[index].ids)
            replies[index] = reply
            report(1)
    return sums, replies


def _score_text(work: Work, text: Path) -> Sums:
    from cogexp.runtime.llama.generation import run_jobs
    from cogexp.runtime.llama.model import Model

    sums, length = Sums(), work.runtime.context
    with (
        Model(work.path, work.runtime) as model,
        _predictions(work, model.size, "text") as predictions,
    ):

        def count(number: int, ids: list[int], _: int, at: int, logits: "Logits") -> None:
            predictions.add(number, ids, at, logits, sums)

        tokenize = partial(model.tokenize, parse_special=False)
        pieces = chunks(text, tokenize, length, model.bos if model.adds_bos else None)
        for number, ids in enumerate(islice(pieces, work.max_chunks)):
            job = Job(ids, scored_positions(length))
            list(run_jobs(model, [job], work.sampling, partial(count, number, ids)))
            predictions.finish(number, ids)
            report(1)
    if not sums.loss.count:
        raise DataError(
            f"{text} is shorter than one chunk of {length} tokens. "
            "Give a longer text, or a smaller context."
        )
    return sums
