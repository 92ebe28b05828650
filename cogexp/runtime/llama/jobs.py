"""How llama.cpp is run, what can be asked of it, and what it answers. Nothing here loads it."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import files, version

import psutil

from cogexp.core.sequences import common_length

# A group's last replies are decoded in thin batches, so a prefix must save more than that costs.
_TOKENS_WORTH_A_GROUP = 768
_SEQUENCES = 32
_BATCH = 128  # in a larger one, attention wades through more of other sequences' tokens
_SPARE_CONTEXT = 4096  # beyond the longest job, for the others that run beside it


@dataclass(frozen=True)
class Runtime:
    threads: int | None = None  # None: default_threads()
    context: int = 2048  # tokens in the cache, over all sequences
    batch: int = 512  # tokens in one call of llama_decode
    sequences: int = 1  # decoded side by side
    gpu_layers: int | str = "auto"  # "auto" offloads as many as fit
    flash_attention: bool | None = None  # None leaves it to llama.cpp


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0


def default_threads() -> int:
    """OMP_NUM_THREADS, or else the physical cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    return min(allowed, psutil.cpu_count(logical=False) or logical)


def llama_version() -> str:
    """Stands for llama.cpp in fingerprints: each release of the bindings holds one version."""
    return f"llama-cpp-python {version('llama-cpp-python')}"


@cache
def llama_backends() -> list[str]:
    """What llama.cpp was built for, such as "cpu" and "cuda". Each has a library of its own."""
    names = (re.match(r"libggml-(\w+)", path.name) for path in files("llama-cpp-python") or [])
    return sorted({name[1] for name in names if name} - {"base"})


@dataclass(frozen=True)
class Job:
    """Tokens to score, a prompt to reply to, or both in one pass.

    With both, the tokens after the prompt serve as a guess at the reply. For as long as the model
    picks them anyway, its reply costs nothing more.
    """

    ids: Sequence[int]
    scored: Sequence[int] = ()  # ascending positions, from 1, whose tokens are to be predicted
    prompt_length: int | None = None  # None asks for no reply
    max_tokens: int | None = None  # None: as the Sampling says
    grammar: str | None = None
    is_over: Callable[[str, int], bool] | None = None  # given the reply's text and token count

    @property
    def given(self) -> int:
        """How many of `ids` the model must read."""
        return max(self.scored[-1] if self.scored else 0, self.prompt_length or 0)

    @property
    def silent(self) -> int:
        """How many tokens come before the first whose logits are needed."""
        first = self.scored[0] if self.scored else self.given
        return min(first, self.prompt_length or first) - 1


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)  # without the end token
    text: str = ""  # special tokens are spelt out
    # "end": at an end token; "length": at a limit; "stopped": by Job.is_over;
    # "invalid": the logits were not numbers
    stop: str = ""
    end_token: int | None = None
    probability: float = 1.0  # of all its tokens and the end token, before any sampling


def prefix_groups(jobs: Sequence[Job]) -> Iterator[tuple[int, list[int]]]:
    """Groups of jobs, by index, each with the length of a prefix that need be read only once."""
    starts = [list(job.ids[: job.silent]) for job in jobs]
    waiting = [list(range(len(jobs)))] if jobs else []
    while waiting:
        group = waiting.pop()
        shared = _shared_by(starts, group)
        branches: dict[tuple[int, ...], list[int]] = {}
        for index in group:
            branches.setdefault(tuple(starts[index][shared : shared + 1]), []).append(index)
        rest = []
        for branch in branches.values():
            if (_shared_by(starts, branch) - shared) * (len(branch) - 1) > _TOKENS_WORTH_A_GROUP:
                waiting.append(branch)
            else:
                rest += branch
        if rest:
            yield _shared_by(starts, rest), sorted(rest)


def _shared_by(starts: list[list[int]], group: list[int]) -> int:
    members = [starts[index] for index in group]
    return common_length(min(members), max(members))


def batched_runtime(runtime: Runtime, jobs: Sequence[Job]) -> Runtime:
    longest = max(max(job.given, (job.prompt_length or 0) + (job.max_tokens or 0)) for job in jobs)
    sequences = min(_SEQUENCES, len(jobs))
    context = min(longest + _SPARE_CONTEXT, longest * sequences)
    return replace(runtime, context=context, sequences=sequences, batch=_BATCH)
