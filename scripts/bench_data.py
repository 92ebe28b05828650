"""Time and memory of reading and tokenizing made-up instruction rows, anew and from the store.

Each run is a process of its own, so that its peak memory is its own too.
"""

import argparse
import json
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.libraries import quieten

TEXT = """the of and to in is that it for as with was on be by at this have from or one had not but
what all were when we there can an your which their said if do will each about how up out them
river mountain engine history language capital season number between explain describe why many"""


def write_rows(path: Path, rows: int, words: int) -> None:
    rng, vocabulary = random.Random(0), TEXT.split()
    with path.open("w") as file:
        for number in range(rows):
            question = " ".join(rng.choices(vocabulary, k=words // 3))
            answer = " ".join(rng.choices(vocabulary, k=words - words // 3))
            row = {"instruction": f"{question} {number}?", "output": f"{answer}."}
            file.write(json.dumps(row) + "\n")


def measure(path: Path, store: Path, model: str) -> list[str]:
    from cogexp.core.store import Store
    from cogexp.data.prepare import prepare
    from cogexp.models.source import locate
    from cogexp.models.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(locate(model, weights=False).folder)
    before = peak_bytes()
    start, processor_start = time.perf_counter(), time.process_time()
    data = prepare(DataConfig(path=str(path)), tokenizer, Store(store))
    seconds, processor = time.perf_counter() - start, time.process_time() - processor_start
    rows = len(data.train.records) + len(data.eval.records)
    times = [f"{seconds:.1f}", f"{processor:.1f}", f"{processor / rows * 1e6:.0f}"]
    return [*times, console.size(before), console.size(peak_bytes())]


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--words", type=int, default=24, help="in each row (default 24)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    quieten()
    lines = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        for rows in options.rows:
            with tempfile.TemporaryDirectory() as name:
                path = Path(name) / "rows.jsonl"
                write_rows(path, rows, options.words)
                for run in ("first", "second"):
                    job = processes.submit(measure, path, Path(name) / "store", options.model)
                    lines.append([f"{rows:,}", run, *job.result()])
    header = ["rows", "run", "seconds", "processor s", "µs a row", "after imports", "peak memory"]
    print(console.table(header, lines, left=0))


if __name__ == "__main__":
    main()
