"""A file's score through a stock llama-server, by scikit-learn or json.loads.

    python scripts/bench_task.py --run RUN                       # the pick, on the run's own rows
    python scripts/bench_task.py --run RUN --test test.csv       # the pick, on the whole file
    python scripts/bench_task.py --gguf A.gguf B.gguf --test test.csv

With --train, test rows that ask what a training row does are left out.
Files get plain requests, one row at a time. Speeds count only if nothing else runs meanwhile.
"""

import argparse
import csv
import json
import math
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from cogexp.core.config.data import DataConfig
from cogexp.core.results import read_examples, read_result
from cogexp.data.records.reading import read_path
from cogexp.runtime.llama.files import fallback_reply

Rows = list[list[dict[str, str]]]  # chats, each with its answer last


@contextmanager
def server(path: Path) -> Iterator[Any]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(messages: list[dict[str, str]], sure: bool = False) -> tuple[str, float]:
        """With `sure`, the reply's confidence too."""
        body = json.dumps({"messages": messages} | ({"logprobs": True} if sure else {})).encode()
        with direct.open(f"http://127.0.0.1:{port}/v1/chat/completions", body) as reply:
            choice = json.load(reply)["choices"][0]
        tokens = choice["logprobs"]["content"] if sure else []
        return choice["message"]["content"], math.exp(sum(x["logprob"] for x in tokens))

    command = ["llama-server", "-m", str(path), "--port", str(port), "--log-disable"]
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield ask
        finally:
            process.terminate()


def as_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def scores(expected: list[str], replies: list[str]) -> str:
    if isinstance(as_json(expected[0]), dict):
        same = [as_json(a) == as_json(b) for a, b in zip(expected, replies, strict=True)]
        return f"JSON match {sum(same) / len(same):.2%}"
    if isinstance(as_json(expected[0]), list):
        due, given = ([set(as_json(x) or ()) for x in texts] for texts in (expected, replies))
        columns = MultiLabelBinarizer().fit(due + given).transform
        micro = f1_score(columns(due), columns(given), average="micro")
        return f"match {accuracy_score(columns(due), columns(given)):.2%}, micro F1 {micro:.2%}"
    macro = f1_score(expected, replies, labels=sorted(set(expected)), average="macro")
    return f"accuracy {accuracy_score(expected, replies):.2%}, macro F1 {macro:.2%}"


def calibration(rights: Any, confidences: Any) -> str:
    bins = np.minimum(10 * confidences, 9).astype(int)
    error = np.abs(np.bincount(bins, rights - confidences)).sum() / len(rights)
    so_far = rights[np.argsort(-confidences)].cumsum() / np.arange(1, len(rights) + 1)
    share = (np.flatnonzero(so_far >= 0.98).max(initial=-1) + 1) / len(rights)
    return f"calibration error {error:.3f}, {share:.1%} answered at 98% right"


def serve(path: Path, rows: Rows, off_topic: list[str], sure: bool) -> None:
    with server(path) as ask:
        start = time.perf_counter()
        replies, confidences = zip(*(ask(chat[:-1], sure) for chat in rows), strict=True)
        rate = len(rows) / (time.perf_counter() - start)
        others = [ask([{"role": "user", "content": text}])[0] for text in off_topic]
    expected = [chat[-1]["content"] for chat in rows]
    print(
        f"{path}: {path.stat().st_size / 1e6:.2f} MB, {scores(expected, list(replies))} on "
        f"{len(rows)} rows, {rate:.1f} replies/s"
    )
    pairs = zip(expected, replies, strict=True)
    rights = np.array([(as_json(a) or a) == (as_json(b) or b) for a, b in pairs])
    fallback = fallback_reply(path)
    answered = np.array(replies) != fallback
    if fallback:
        caught = f"; {others.count(fallback) / len(others):.1%} off topic caught" if others else ""
        print(f"  {answered.mean():.1%} answered, {rights[answered].mean():.2%} right{caught}")
    if sure:
        print(f"  {calibration(rights[answered], np.array(confidences)[answered])}")


def pick_of(run: Path) -> Path:
    result = read_result(run)
    if result.pick is None:
        raise SystemExit(f"{run} has no pick.")
    for name, part in (("the pick", result.pick), ("its teacher", result.teacher)):
        if part:
            figures = (f"{key} {x.value:.2%} of {x.n}" for key, x in part.scores.items())
            print(f"cogexp, {name}: {', '.join(figures)}")
    return run / result.pick.path


def scored_rows(run: Path) -> Rows:
    """Of one question and one answer."""
    result = read_result(run)
    assert result.pick
    file = next(x for x in result.quants if x.path == result.pick.path)
    return [
        [
            {"role": "user", "content": x.prompt or ""},
            {"role": "assistant", "content": x.expected or ""},
        ]
        for x in read_examples(run)
        if (x.level, x.shape, x.split) == (file.level, file.shape, result.pick.split)
    ]


def read(path: str) -> Rows:
    return [record["messages"] for record in read_path(DataConfig(path))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    parser.add_argument("--train")
    parser.add_argument("--test")
    parser.add_argument("--every", type=int, default=1, help="take every Nth test row")
    parser.add_argument("--confidence", action="store_true", help="ask for logprobs too")
    parser.add_argument("--off-topic", type=Path, help="a CSV of one column, with a header")
    options = parser.parse_args()
    if not (options.test or options.run):
        parser.error("give --test or --run")
    files = [*([pick_of(options.run)] if options.run else []), *options.gguf]
    train = read(options.train) if options.train else []
    seen = {chat[-2]["content"] for chat in train}
    test = read(options.test) if options.test else scored_rows(options.run)
    test = [chat for chat in test if chat[-2]["content"] not in seen][:: options.every]
    lines = options.off_topic.read_text().splitlines()[1:] if options.off_topic else []
    for path in files:
        serve(path, test, [row[0] for row in csv.reader(lines)], options.confidence)


if __name__ == "__main__":
    main()
