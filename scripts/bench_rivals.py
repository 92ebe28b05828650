"""A task model for labels beside its rivals, on the same rows.

    python scripts/bench_rivals.py --train train.csv --test test.csv --run RUN
    python scripts/bench_rivals.py --train train.csv --test test.csv --rivals tf-idf minilm

The rivals are no dependencies of cogexp, and ask for another transformers. Make an environment for
them, with `pip install .` and then `pip install fasttext "model2vec[train,distill]" setfit`.

Test rows that ask what a training row does are left out. A size is that of fastText's quantized
file, and otherwise of the weights in fp16 with the vocabulary. A time to train is without imports
and downloads. All test rows are asked in one call. Run nothing else meanwhile.
"""

import argparse
import pickle
import random
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sklearn.metrics import accuracy_score, f1_score

import cogexp
from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.libraries import quieten
from cogexp.data.records.reading import read_path
from cogexp.runtime.llama.jobs import default_threads


@dataclass
class Task:
    texts: list[str]
    labels: list[str]
    options: argparse.Namespace
    folder: Path


@dataclass
class Trained:
    predict: Callable[[list[str]], Sequence[Any]]
    size: int
    seconds: float | None


def tf_idf(task: Task) -> Trained:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    start = time.perf_counter()
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    features, classifier = make_union(words, letters), LogisticRegression(C=20, max_iter=200)
    model = make_pipeline(features, classifier).fit(task.texts, task.labels)
    terms = pickle.dumps(list(features.get_feature_names_out()))
    size = len(terms) + 2 * classifier.coef_.size
    return Trained(model.predict, size, time.perf_counter() - start)


def fast_text(task: Task, autotune: bool) -> Trained:
    """With the settings of its tutorial, or with its own search for the best file of 1 MB."""
    import fasttext

    def plain(text: str) -> str:
        return " ".join(re.findall(r"\w+|[^\w\s]", text.lower()))

    def written(name: str, some: list[str]) -> str:
        (task.folder / name).write_text("".join(some), encoding="utf-8")
        return str(task.folder / name)

    start, names = time.perf_counter(), sorted(set(task.labels))
    pairs = zip(task.texts, task.labels, strict=True)
    lines = [f"__label__{names.index(label)} {plain(text)}\n" for text, label in pairs]
    random.Random(0).shuffle(lines)  # it learns in the file's order
    usual = {"thread": default_threads(), "verbose": 0}  # by itself it leaves a core free
    if autotune:
        model = fasttext.train_supervised(
            written("train", lines[len(lines) // 10 :]),
            autotuneValidationFile=written("validation", lines[: len(lines) // 10]),
            autotuneDuration=task.options.autotune_seconds,
            autotuneModelSize="1M",
            **usual,
        )
    else:
        rows = written("train", lines)
        model = fasttext.train_supervised(
            rows, lr=1.0, epoch=25, wordNgrams=2, bucket=200_000, dim=50, **usual
        )
        model.quantize(rows, qnorm=True, retrain=True, cutoff=100_000, **usual)
    model.save_model(str(file := task.folder / "model.ftz"))

    def predict(asked: list[str]) -> list[str]:
        found, _ = model.predict(list(map(plain, asked)))
        return [names[int(best.removeprefix("__label__"))] for (best,) in found]

    return Trained(predict, file.stat().st_size, time.perf_counter() - start)


def model2vec(task: Task) -> Trained:
    from model2vec import StaticModel
    from model2vec.distill import distill
    from model2vec.train import StaticModelForClassification

    if task.options.static_model == "distil":
        static = distill(task.options.encoder)
    else:
        static = StaticModel.from_pretrained(task.options.static_model)
    start = time.perf_counter()
    model = StaticModelForClassification.from_static_model(model=static)
    pipeline = model.fit(task.texts, task.labels).to_pipeline()
    size = size_of(model, static.tokenizer)
    return Trained(pipeline.predict, size, time.perf_counter() - start)


def set_fit(task: Task) -> Trained:
    """With its paper's 20 rounds of pairs. Its default, all pairs, takes days on 10,000 rows."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(task.options.encoder)
    start, rounds, batch = time.perf_counter(), 20, 16
    arguments = TrainingArguments(
        output_dir=str(task.folder),
        batch_size=batch,
        num_iterations=rounds,
        max_steps=min(2 * rounds * len(task.texts) // batch, task.options.setfit_steps),
        save_strategy="no",
        report_to="none",
        show_progress_bar=False,
    )
    rows = Dataset.from_dict({"text": task.texts, "label": task.labels})
    Trainer(model=model, args=arguments, train_dataset=rows).train()
    size = size_of(model.model_body, model.model_body.tokenizer) + 2 * model.model_head.coef_.size
    return Trained(model.predict, size, time.perf_counter() - start)


def encoder(task: Task) -> Trained:
    """Mean pooling under a linear head, with every weight trained: 4 epochs, or 400 steps."""
    import torch
    from transformers import AutoModel, AutoTokenizer, get_linear_schedule_with_warmup

    from cogexp.models.compute.device import choose_hardware

    torch.manual_seed(0)
    names, hardware = sorted(set(task.labels)), choose_hardware("auto", "auto")
    tokenizer = AutoTokenizer.from_pretrained(task.options.encoder)
    body = AutoModel.from_pretrained(task.options.encoder)
    head = torch.nn.Linear(body.config.hidden_size, len(names))
    model = torch.nn.ModuleList([body, head]).to(hardware.device)

    def logits(some: list[str]) -> Any:
        batch = tokenizer(some, padding=True, truncation=True, return_tensors="pt")
        batch = batch.to(hardware.device)
        with hardware.autocast():
            mask = batch["attention_mask"][..., None]
            return head((body(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).float().cpu()

    start, count = time.perf_counter(), len(task.texts)
    epochs = task.options.epochs or max(4, 400 * 32 // count)
    steps = [part.tolist() for _ in range(epochs) for part in torch.randperm(count).split(32)]
    groups = [{"params": body.parameters(), "lr": 1e-4}, {"params": head.parameters(), "lr": 3e-3}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(steps) // 20, len(steps))
    model.train()
    for rows in steps:
        wanted = torch.tensor([names.index(task.labels[at]) for at in rows])
        given = logits([task.texts[at] for at in rows])
        torch.nn.functional.cross_entropy(given, wanted).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()

    @torch.no_grad()
    def predict(asked: list[str]) -> list[str]:
        order = torch.tensor(list(map(len, asked))).argsort()  # so that batches need little padding
        found = torch.cat([logits([asked[at] for at in part]) for part in order.split(64)])
        return [names[at] for at in found.argmax(1)[order.argsort()]]

    return Trained(predict, size_of(model, tokenizer), time.perf_counter() - start)


RIVALS = {
    "tf-idf": tf_idf,
    "fasttext": partial(fast_text, autotune=False),
    "fasttext-autotuned": partial(fast_text, autotune=True),
    "model2vec": model2vec,
    "setfit": set_fit,
    "minilm": encoder,
}


def size_of(model: Any, tokenizer: Any) -> int:
    vocabulary = "\n".join(tokenizer.get_vocab()).encode()
    return 2 * sum(x.numel() for x in model.parameters()) + len(vocabulary)


def read(path: str) -> list[tuple[str, str]]:
    chats = (record["messages"] for record in read_path(DataConfig(path)))
    return [(chat[-2]["content"], chat[-1]["content"]) for chat in chats]


def cells(name: str, model: Trained, test: list[tuple[str, str]]) -> list[str]:
    asked, expected = map(list, zip(*test, strict=True))
    model.predict(asked[:8])  # to warm up
    start = time.perf_counter()
    replies = list(map(str, model.predict(asked)))
    rate = len(asked) / (time.perf_counter() - start)
    macro = f1_score(expected, replies, labels=sorted(set(expected)), average="macro")
    seconds = "" if model.seconds is None else f"{model.seconds:.0f}"
    scores = [f"{accuracy_score(expected, replies):.2%}", f"{macro:.2%}"]
    row = [name, f"{model.size / 1e6:.2f}", *scores, seconds, f"{rate:,.0f}"]
    console.say("  ".join(row))  # a later rival may fail, or be stopped
    return row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--train", required=True)
    add("--test", required=True)
    add("--run", help="a run on the same training rows, for its pick")
    add("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS))
    add("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--static-model", default="minishlab/potion-base-8M", help="or distil, from the encoder")
    add("--autotune-seconds", type=int, default=300, help="of fastText's search")
    add("--setfit-steps", type=int, default=2000, help="at most")
    add("--epochs", type=int, help="of minilm")
    options = parser.parse_args()
    quieten()
    texts, labels = map(list, zip(*read(options.train), strict=True))
    seen = set(texts)
    test = [(text, label) for text, label in read(options.test) if text not in seen]
    rows = []
    if options.run:
        with cogexp.load(options.run) as model:
            pick = Trained(model.predict, model.path.stat().st_size, None)
            rows.append(cells("task model", pick, test))
    for name in options.rivals:
        with TemporaryDirectory() as folder:
            rows.append(cells(name, RIVALS[name](Task(texts, labels, options, Path(folder))), test))
    print(f"{len(texts):,} training rows, {len(test):,} test rows")
    print(console.table(["", "MB", "accuracy", "macro F1", "seconds to train", "rows/s"], rows))


if __name__ == "__main__":
    main()
