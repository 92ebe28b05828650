"""The time and memory of each command and Python function, beside a peer or a baseline.

    python scripts/bench_commands.py RUN test.csv                  # the quick parts
    python scripts/bench_commands.py RUN test.csv predict load --large-model F16.gguf
    python scripts/bench_commands.py RUN test.csv search sweep --sizes small

RUN is a finished run, and the file has rows of its task. The inputs are drawn from those rows,
each with one more word, so that hardly two are alike and no model has seen them.

A command's time is that of its whole process. A function's is that of one call, after a first call
on the small input, as in a notebook. Memory is the most that a process and its children held
together. Run nothing else meanwhile.
"""

import argparse
import csv
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

import cogexp
from cogexp.core import console

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 32
SCRIPTS = Path(__file__).absolute().parent
TOOL, TRAIN = (sys.executable, "-m", "cogexp"), (sys.executable, "-m", "cogexp.train")
_SECONDS = "Seconds of the call: "

Command = tuple[Any, ...]


@dataclass
class Input:
    size: str
    count: int
    rows: Path
    run: Path
    runs: Path  # copies of that run
    model: Path | None  # the file for what does not grow with the rows
    folder: Path


@dataclass
class Case:
    name: str
    input: str
    command: Command
    peer: str
    peer_command: Command
    typed: str = ""


# What runs in the measured processes. Each imports only what it needs.


def own_process(function: Callable[..., Any], *arguments: Any) -> Command:
    code = f"import sys; sys.path[0] = {str(SCRIPTS)!r}; import bench_commands as b; "
    return (sys.executable, "-c", f"{code}b.{function.__name__}(*sys.argv[1:])", *arguments)


def texts_of(rows: str | Path) -> list[str]:
    with Path(rows).open(newline="", encoding="utf-8") as file:
        return [row["prompt"] for row in csv.DictReader(file)]


def call_twice(name: str, file: str, small: str, given: str) -> None:
    def load(rows: str) -> None:
        with cogexp.load(file, max_reply_tokens=REPLY_TOKENS) as model:
            for text in texts_of(rows):
                model.ask(text)

    function = {
        "preview": lambda rows: cogexp.preview(rows),
        "predict": lambda rows: cogexp.predict(file, rows),
        "score": lambda rows: cogexp.score(file, data=rows),
        "compare": lambda runs: cogexp.compare(runs),
        "diagnose": lambda model: cogexp.diagnose(model),
        "load": load,
    }[name]
    function(small)
    timed(function, given)


def timed(function: Callable[..., Any], *arguments: str) -> None:
    start = time.perf_counter()
    function(*arguments)
    print(f"{_SECONDS}{time.perf_counter() - start}")


def read_with_pandas(rows: str) -> None:
    import pandas

    print(pandas.read_csv(rows).to_dict("records")[:3])


def tokenize_with_datasets(rows: str) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer

    def tokens(row: dict[str, str]) -> Any:
        turns = {"user": row["prompt"], "assistant": row["completion"]}
        return tokenizer.apply_chat_template([{"role": x, "content": turns[x]} for x in turns])

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    Dataset.from_csv(rows, cache_dir=f"{rows}.cache").map(tokens)


def ask_llama_cpp(file: str, rows: str, most: str = "") -> None:
    from llama_cpp import Llama

    threads = int(os.environ["OMP_NUM_THREADS"])
    model = Llama(file, n_ctx=512, n_threads=threads, n_threads_batch=threads, verbose=False)
    with closing(model):
        for text in texts_of(rows)[: int(most) if most else None]:
            chat = [{"role": "user", "content": text}]
            model.create_chat_completion(chat, temperature=0, max_tokens=REPLY_TOKENS)


def chart_with_pandas(runs: str) -> None:
    import pandas

    results = [json.loads(x.read_text()) for x in Path(runs).glob("*/result.json")]
    table = pandas.json_normalize(results, "quants").select_dtypes("number")
    table.plot.scatter(0, 1).figure.savefig(f"{runs}.svg")
    print(table)


def train_one_by_one(*arguments: str) -> None:
    *fixed, rates = arguments
    for rate in rates.removeprefix("optimizer.lr=").split(","):
        subprocess.run([*TRAIN, *fixed, f"optimizer.lr={rate}"], check=True)


def peer_twice(name: str, *arguments: str) -> None:
    """The first half of the arguments is for the call that is not timed."""
    half = len(arguments) // 2
    globals()[name](*arguments[:half])
    timed(globals()[name], *arguments[half:])


# The parts.


def helps(x: Input, _: Input) -> Iterator[Case]:
    if x.size == "small":
        yield Case("cogexp --help", "", (*TOOL, "--help"), *importing("argparse"))
        yield Case("cogexp evaluate --help", "", (*TOOL, "evaluate", "-h"), *importing("argparse"))
        yield Case("cogexp.train --help", "", (*TRAIN, "--help"), *importing("hydra"))


def preview(x: Input, _: Input) -> Iterator[Case]:
    peer = own_process(read_with_pandas, x.rows)
    yield Case("cogexp preview", rows_of(x), (*TOOL, "preview", x.rows), "pandas", peer)


def tokens(x: Input, _: Input) -> Iterator[Case]:
    command = (*TOOL, "preview", x.rows, "--model", MODEL)
    peer = own_process(tokenize_with_datasets, x.rows)
    yield Case("cogexp preview --model", rows_of(x), command, "datasets' map", peer)


def predict(x: Input, _: Input) -> Iterator[Case]:
    command = (*TOOL, "predict", x.run, x.rows, "-o", x.folder / "replies.csv")
    yield Case("cogexp predict", rows_of(x), command, *asking(pick_of(x.run), x.rows))


def evaluate(x: Input, _: Input) -> Iterator[Case]:
    command = (*TOOL, "evaluate", x.run, "--data", x.rows)
    yield Case("cogexp evaluate", rows_of(x), command, *asking(pick_of(x.run), x.rows))


def chat(x: Input, small: Input) -> Iterator[Case]:
    if x.model:
        typed = "".join(f"{' '.join(text.split())}\n/new\n" for text in texts_of(small.rows))
        command = (*TOOL, "chat", x.model, "--max-reply-tokens", REPLY_TOKENS)
        what = f"{size_of(x.model)}, {rows_of(small)}"
        yield Case("cogexp chat", what, command, *asking(x.model, small.rows), typed)


def load(x: Input, small: Input) -> Iterator[Case]:
    if x.model:
        command = own_process(call_twice, "load", x.model, small.rows, small.rows)
        peer = own_process(peer_twice, "ask_llama_cpp", *[x.model, small.rows] * 2)
        what = f"{size_of(x.model)}, {rows_of(small)}"
        yield Case("load() and ask()", what, command, "llama-cpp-python", peer)


def compare(x: Input, _: Input) -> Iterator[Case]:
    peer = own_process(chart_with_pandas, x.runs)
    yield Case("cogexp compare", runs_of(x), (*TOOL, "compare", x.runs), "a pandas chart", peer)


def doctor(x: Input, _: Input) -> Iterator[Case]:
    if x.model:
        command, peer = (*TOOL, "doctor", x.model), own_process(ask_llama_cpp, x.model, x.rows, 1)
        yield Case("cogexp doctor", size_of(x.model), command, "one reply", peer)


def functions(x: Input, small: Input) -> Iterator[Case]:
    def case(name: str, what: str, given: tuple[Any, Any], peer: str, *called: Any) -> Case:
        command = own_process(call_twice, name, x.run, *given)
        return Case(f"{name}()", what, command, peer, own_process(peer_twice, *called))

    rows, runs, file = (small.rows, x.rows), (small.runs, x.runs), pick_of(x.run)
    yield case("preview", rows_of(x), rows, "pandas", "read_with_pandas", *rows)
    asked = ("ask_llama_cpp", file, small.rows, file, x.rows)
    yield case("predict", rows_of(x), rows, "llama-cpp-python", *asked)
    yield case("score", rows_of(x), rows, "llama-cpp-python", *asked)
    yield case("compare", runs_of(x), runs, "a pandas chart", "chart_with_pandas", *runs)
    if x.model:
        once = ("ask_llama_cpp", file, x.rows, 1, x.model, x.rows, 1)
        yield case("diagnose", size_of(x.model), (file, x.model), "one reply", *once)


def search(x: Input, small: Input) -> Iterator[Case]:
    command = (*TRAIN, "+experiment=smallest", *training_on(x, "search"))
    rival = ("--train", x.rows, "--test", small.folder / "other.csv", "--rivals", "minilm")
    peer = (sys.executable, SCRIPTS / "bench_rivals.py", *rival)
    yield Case("a search", rows_of(x), command, "tuning MiniLM", peer)
    yield Case("that search again", rows_of(x), command, *importing("torch"))


def sweep(x: Input, _: Input) -> Iterator[Case]:
    """Of a Llama with 4 layers, for 5 steps, so that the time is that of all but training."""
    jobs = ("model=small-llama", "trainer.max_steps=5", "gguf_eval.quant=[Q8_0,Q4_0]")
    jobs += ("gguf_eval.max_examples=20",)
    rates = "optimizer.lr=1e-3,2e-3"
    command = (*TRAIN, "-m", *jobs, *training_on(x, "sweep"), rates)
    peer = own_process(train_one_by_one, *jobs, *training_on(x, "singly"), rates)
    yield Case("a sweep of 2 jobs", rows_of(x), command, "a command for each", peer)
    yield Case("that sweep again", rows_of(x), command, *importing("torch"))


QUICK = {
    "help": helps,
    "preview": preview,
    "predict": predict,
    "evaluate": evaluate,
    "chat": chat,
    "load": load,
    "compare": compare,
    "doctor": doctor,
}
PARTS = QUICK | {"functions": functions, "tokens": tokens, "search": search, "sweep": sweep}


def importing(module: str) -> tuple[str, Command]:
    return f"import {module}", (sys.executable, "-c", f"import {module}")


def asking(file: Path, rows: Path) -> tuple[str, Command]:
    return "llama-cpp-python", own_process(ask_llama_cpp, file, rows)


def training_on(x: Input, store: str) -> Command:
    return f"data.path={x.rows}", f"store={x.folder / store}"


def rows_of(x: Input) -> str:
    return f"{x.count:,} rows"


def runs_of(x: Input) -> str:
    return f"{sum(1 for _ in x.runs.glob('*/result.json'))} runs"


def size_of(file: Path) -> str:
    return console.size(file.stat().st_size)


def pick_of(run: Path) -> Path:
    return run / json.loads((run / "result.json").read_text())["pick"]["path"]


@cache
def chats_of(source: str) -> list[list[dict[str, str]]]:
    return [record["messages"] for record in cogexp.preview(source)]


def write_rows(path: Path, source: str, count: int) -> Path:
    chats, rng = chats_of(source), random.Random(path.name)
    words = sorted({word for chat in chats for word in chat[-2]["content"].split()})
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["prompt", "completion"])
        for *_, asked, answer in rng.choices(chats, k=count):
            writer.writerow([f"{asked['content']} {rng.choice(words)}", answer["content"]])
    return path


def make_input(size: str, options: argparse.Namespace, folder: Path) -> Input:
    count, runs = (100, 2) if size == "small" else (options.rows, 40)
    for number in range(runs):
        unread = shutil.ignore_patterns("model", "wandb")
        shutil.copytree(options.run, folder / "runs" / str(number), ignore=unread)
    rows, run = write_rows(folder / f"{size}.csv", options.data, count), options.run.absolute()
    model = pick_of(run) if size == "small" else options.large_model
    return Input(size, count, rows, run, folder / "runs", model and model.absolute(), folder)


def measure(command: Command, folder: Path, typed: str = "") -> tuple[float, int]:
    """Seconds, and the most bytes."""
    peak, ended, start = [0], threading.Event(), time.perf_counter()
    pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = psutil.Popen(list(map(str, command)), cwd=folder, text=True, **pipes)

    def watch() -> None:
        while not ended.wait(min(0.1, 0.005 + (time.perf_counter() - start) / 10)):
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak.append(sum(x.memory_info().rss for x in family))

    threading.Thread(target=watch, daemon=True).start()
    output, errors = process.communicate(typed)
    seconds = time.perf_counter() - start
    ended.set()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output[-1000:]}{errors[-2000:]}")
    _, is_a_call, own = output.rpartition(_SECONDS)
    return float(own) if is_a_call else seconds, max(peak)


def main() -> None:
    from cogexp.runtime.llama.jobs import default_threads

    os.environ |= {"WANDB_MODE": "offline", "OMP_NUM_THREADS": str(default_threads())}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("run", type=Path)
    add("data")
    add("parts", nargs="*", default=list(QUICK), help=f"of {', '.join(PARTS)}")
    add("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    add("--rows", type=int, default=10_000, help="of the large input")
    add("--large-model", type=Path, help="a GGUF file: the large input of chat, load and doctor")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"There is no part {unknown.pop()}. The parts: {', '.join(PARTS)}.")
    lines, measure_once = [], cache(measure)
    with TemporaryDirectory() as name:
        folder = Path(name)
        inputs = {size: make_input(size, options, folder / size) for size in ("small", "large")}
        write_rows(folder / "small" / "other.csv", options.data, 100)
        for part in options.parts:
            for size in options.sizes:
                for case in PARTS[part](inputs[size], inputs["small"]):
                    ours, held = measure(case.command, folder, case.typed)
                    theirs, peer_held = measure_once(case.peer_command, folder)
                    own = [case.name, case.input, f"{ours:.2f}", f"{held / 1e6:.0f}"]
                    peer = [case.peer, f"{theirs:.3g}", f"{peer_held / 1e6:.0f}"]
                    lines.append([*own, *peer, f"{ours / theirs:.2f}"])
                    console.say("  ".join(lines[-1]))
    header = ["", "input", "seconds", "MB", "beside", "seconds", "MB", "time ratio"]
    print(console.table(header, lines))


if __name__ == "__main__":
    main()
