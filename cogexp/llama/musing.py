"""Text that a model writes with no prompt to speak of. `muse` runs in a child process."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from cogexp.llama.child import report
from cogexp.llama.jobs import Job
from cogexp.llama.runtime import Runtime, Sampling

_ROW_TOKENS = 192
_SIDE_BY_SIDE = 16
_ROUNDS = 6  # a model that ends every text at once is not asked for ever


def muse(path: Path, tokens: int, runtime: Runtime) -> list[list[int]]:
    """Rows of about `tokens` tokens in all, each sampled on from a random token."""
    from cogexp.llama.generation import run_jobs
    from cogexp.llama.model import Model

    runtime = replace(runtime, context=_SIDE_BY_SIDE * (_ROW_TOKENS + 2), sequences=_SIDE_BY_SIDE)
    random, rows = np.random.default_rng(0), []
    with Model(path, runtime) as model:
        opening = model.encode_prompt("")
        length = min(_ROW_TOKENS, model.trained_context - 2)
        for seed in range(_ROUNDS):
            firsts = random.integers(model.size, size=-(-tokens // length) * 2)
            jobs = [Job([*opening, int(x)], prompt_length=len(opening) + 1) for x in firsts]
            for index, reply in run_jobs(model, jobs, Sampling(length, temperature=1, seed=seed)):
                if reply.tokens:
                    rows.append([*jobs[index].ids, *reply.tokens])
                    tokens -= len(reply.tokens)
                    report(len(reply.tokens))
                if tokens <= 0:
                    return rows
    return rows
