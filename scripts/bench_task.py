"""A file's score through a stock llama-server, by scikit-learn or json.loads, and its rivals'.

    python scripts/bench_task.py --run RUN                       # the pick, on the run's own rows
    python scripts/bench_task.py --run RUN --test test.csv       # the pick, on the whole file
    python scripts/bench_task.py --gguf A.gguf B.gguf --test test.csv
    python scripts/bench_task.py --train train.csv --test test.csv --rivals tf-idf minilm

With --train, test rows that ask what a training row does are left out. The rivals take labels.
Files get plain requests, one row at a time. Speeds count only if nothing else runs meanwhile.
"""

import argparse
import json
import pickle
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from cogexp.core.config.data import DataConfig
from cogexp.core.results import read_examples, read_result
from cogexp.data.records.reading import read_path

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Rows = list[list[dict[str, str]]]  # chats, each with its answer last


@contextmanager
def server(path: Path) -> Iterator[Any]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(messages: list[dict[str, str]]) -> str:
        body = json.dumps({"messages": messages}).encode()
        with direct.open(f"http://127.0.0.1:{port}/v1/chat/completions", body) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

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


def serve(path: Path, rows: Rows) -> None:
    with server(path) as ask:
        start = time.perf_counter()
        replies = [ask(chat[:-1]) for chat in rows]
        rate = len(rows) / (time.perf_counter() - start)
    found = scores([chat[-1]["content"] for chat in rows], replies)
    print(
        f"{path}: {path.stat().st_size / 1e6:.2f} MB, {found} on {len(rows)} rows, "
        f"{rate:.1f} replies/s",
        flush=True,
    )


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


def tf_idf(texts: list[str], labels: list[str], asked: list[str]) -> tuple[list[str], int]:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    features = make_union(words, letters)
    classifier = LogisticRegression(C=20, max_iter=200)
    replies = make_pipeline(features, classifier).fit(texts, labels).predict(asked)
    terms = pickle.dumps(list(features.get_feature_names_out()))
    return list(replies), len(terms) + 2 * classifier.coef_.size


def encoder(texts: list[str], labels: list[str], asked: list[str]) -> tuple[list[str], int]:
    """Mean pooling under a linear head, with every weight trained for 4 epochs."""
    import torch
    from transformers import AutoModel, AutoTokenizer, get_linear_schedule_with_warmup

    from cogexp.models.compute.device import choose_hardware

    torch.manual_seed(0)
    names, hardware = sorted(set(labels)), choose_hardware("auto", "auto")
    tokenizer, body = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    head = torch.nn.Linear(body.config.hidden_size, len(names))
    model = torch.nn.ModuleList([body, head]).to(hardware.device)

    def logits(some: list[str]) -> Any:
        batch = tokenizer(some, padding=True, truncation=True, return_tensors="pt").to(
            hardware.device
        )
        with hardware.autocast():
            mask = batch["attention_mask"][..., None]
            return head((body(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).float().cpu()

    steps = [part.tolist() for _ in range(4) for part in torch.randperm(len(texts)).split(32)]
    groups = [{"params": body.parameters(), "lr": 1e-4}, {"params": head.parameters(), "lr": 3e-3}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(steps) // 20, len(steps))
    model.train()
    for rows in steps:
        wanted = torch.tensor([names.index(labels[at]) for at in rows])
        torch.nn.functional.cross_entropy(logits([texts[at] for at in rows]), wanted).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        found = torch.cat([logits(asked[at : at + 64]) for at in range(0, len(asked), 64)])
    return [names[at] for at in found.argmax(1)], 2 * sum(x.numel() for x in model.parameters())


def read(path: str) -> Rows:
    return [record["messages"] for record in read_path(DataConfig(path))]


def main() -> None:
    rivals = {"tf-idf": tf_idf, "minilm": encoder}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    parser.add_argument("--train")
    parser.add_argument("--test")
    parser.add_argument("--every", type=int, default=1, help="take every Nth test row")
    parser.add_argument("--rivals", nargs="*", choices=rivals, default=[])
    options = parser.parse_args()
    if not (options.test or options.run) or (options.rivals and not options.train):
        parser.error("give --test or --run, and with --rivals, --train")
    files = [*([pick_of(options.run)] if options.run else []), *options.gguf]
    train = read(options.train) if options.train else []
    seen = {chat[-2]["content"] for chat in train}
    test = read(options.test) if options.test else scored_rows(options.run)
    test = [chat for chat in test if chat[-2]["content"] not in seen][:: options.every]
    for path in files:
        serve(path, test)
    for name in options.rivals:
        (texts, labels), (asked, expected) = (
            [[chat[at]["content"] for chat in rows] for at in (-2, -1)] for rows in (train, test)
        )
        replies, size = rivals[name](texts, labels, asked)
        print(f"{name}: {size / 1e6:.1f} MB in fp16, {scores(expected, replies)}", flush=True)


if __name__ == "__main__":
    main()
