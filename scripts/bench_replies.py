"""Rows a second when a file replies to many rows at once, beside one row at a time.

    python scripts/bench_replies.py MODEL.gguf banking77/test.csv --rows 256

Both read the shared prompt once. Run nothing else meanwhile.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

from cogexp.core.config.data import DataConfig
from cogexp.data.examples import Record, sample_indices
from cogexp.data.records.reading import read_path
from cogexp.runtime.asking import Replying, _job, asking
from cogexp.runtime.llama.files import trained_context
from cogexp.runtime.llama.jobs import Job, Runtime, Sampling, batched_runtime


def timed(path: Path, chats: list[Record], together: bool) -> tuple[float, list[str]]:
    from cogexp.runtime.llama.generation import run_jobs
    from cogexp.runtime.llama.model import Model
    from cogexp.runtime.llama.vocabulary import Vocabulary

    with Vocabulary(path) as vocabulary:
        posed = [_job(vocabulary, x, Replying(max_tokens=96), trained_context(path)) for x in chats]
    jobs = [job for job in posed if isinstance(job, Job)]
    runtime = batched_runtime(Runtime(), jobs)
    with Model(path, runtime if together else replace(runtime, sequences=1, context=1024)) as model:
        start = time.perf_counter()
        replies = dict(run_jobs(model, jobs, Sampling()))
        rate = len(jobs) / (time.perf_counter() - start)
    return rate, [replies[at].text for at in range(len(jobs))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, default=256)
    options = parser.parse_args()
    records = list(read_path(DataConfig(options.data)))
    chats = [asking(records[at]) for at in sample_indices(len(records), options.rows)]
    (slow, alone), (fast, batched) = (timed(options.model, chats, x) for x in (False, True))
    same = sum(a == b for a, b in zip(alone, batched, strict=True))
    print(
        f"One at a time: {slow:.1f} rows/s. Together: {fast:.1f} rows/s, {fast / slow:.2f}×. "
        f"{same} of {len(alone)} replies are the same."
    )


if __name__ == "__main__":
    main()
