"""What each C++ kernel gains end to end, with torch's forms taking its place in turn.

    python scripts/bench_kernels.py DATA_FOLDER dolly orders tuner

The variants take turns on the same steps in bf16, in one process. The learning rate is 0, so that
all see the same weights. The first step is not timed. Run nothing else meanwhile.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from bench_imatrix import Bench
from bench_train import BATCH, CASES, SMOL, Case, load
from torch import Tensor
from transformers import AttentionInterface

from cogexp.core import console
from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.config.training import OptimizerConfig, TrainerConfig
from cogexp.core.libraries import quieten
from cogexp.making.quantize.tuned import rounding, tuner
from cogexp.models.compute import attention, kernels, matmul
from cogexp.models.compute.device import Hardware
from cogexp.training.setup import build_learner, prepare_objective

BF16 = Hardware(torch.device("cpu"), "bf16")
ORDERS = Path(__file__).resolve().parent.parent / "cogexp" / "data" / "rts" / "train.jsonl"
DATA = {"orders": Case(str(ORDERS), 0), **{x: y for x, y in CASES.items() if not y.pairs}}


def sdpa(_: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any) -> Any:
    masks = options["packed_layout"].masks(None, value.dtype)
    return attention.masked_attention(query, key, value, masks, options["scaling"], 0.0), None


VARIANTS: dict[str, list[Any]] = {
    "kernels": [],
    "onednn": [patch.object(matmul, "prefers_kernel", lambda: False)],
    "blocks": [patch.object(attention, "_suits_kernel", lambda *_: False)],
    "sdpa": [
        patch.dict(AttentionInterface._global_mapping, {attention.PACKED: sdpa}),
        patch.dict(attention._BLOCK_QUERIES, cpu=256),  # faster than 64
    ],
}


def compare(name: str, options: argparse.Namespace) -> None:
    options.rows, options.repeat = BATCH * (options.steps + 1), 1
    model, _, examples = load(DATA[name], options, BF16)
    cfg, longest = TrainerConfig(), max(len(example.ids) for example in examples)
    objective = prepare_objective(model, cfg, BF16, examples, longest)
    learner = build_learner(objective, cfg, BF16, OptimizerConfig(), options.steps)
    learner.schedule = torch.optim.lr_scheduler.LambdaLR(learner.optimizer, lambda _: 0)

    seconds: dict[str, list[float]] = {x: [] for x in ("kernels", *options.against)}
    last = {}
    for step in range(options.steps + 1):
        for variant in list(seconds)[:: -1 if step % 2 else 1]:
            with ExitStack() as stack:
                for change in VARIANTS[variant]:
                    stack.enter_context(change)
                started = time.perf_counter()
                last[variant] = learner.learn(examples[step * BATCH :][:BATCH])
                seconds[variant].append(time.perf_counter() - started)

    rows = []
    for variant, (_, *timed) in seconds.items():
        ratios = np.percentile(np.divide(timed, seconds["kernels"][1:]), [50, 25, 75])
        results = (last[variant][key] for key in ("train/loss", "train/grad_norm"))
        rows.append([variant, *(f"{x:.3f}" for x in (np.median(timed), *ratios, *results))])
    header = [name, "seconds", "median ratio", "25%", "75%", "loss", "gradient norm"]
    print(console.table(header, rows), flush=True)


def compare_tuner(data: Path) -> None:
    """One tuning from nothing, in which each matrix is rounded both ways."""
    seconds = {"torch": 0.0, "kernel": 0.0}
    sources = {"torch": SimpleNamespace(available=lambda: False), "kernel": kernels}

    def both(*arguments: Any) -> Any:
        for variant, source in sources.items():
            with patch.object(rounding, "kernels", source):
                started = time.perf_counter()
                rounded = rounding.round_matrix(*arguments)
                seconds[variant] += time.perf_counter() - started
        return rounded

    with tempfile.TemporaryDirectory() as work, patch.object(tuner, "round_matrix", both):
        bench = Bench(data / "wikitext-2", str(SMOL.name), Path(work), 64)
        started = time.perf_counter()
        bench.ours("Q4_0", QuantizingConfig(method="tuned"))
        total = time.perf_counter() - started
    ours, theirs = total - seconds["torch"], total - seconds["kernel"]
    print(f"tuner: {ours:.1f} s, and {theirs:.1f} s with torch's rounding: {theirs / ours:.3f}")


def main() -> None:
    others = list(VARIANTS)[1:]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder with dolly/ and wikitext-2/")
    parser.add_argument("cases", nargs="+", choices=[*DATA, "tuner"])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--against", nargs="+", choices=others, default=others)
    parser.add_argument("--store", type=Path, default=Path("outputs/store"))
    options = parser.parse_args()
    quieten()
    kernels.check()
    for name in options.cases:
        if name == "tuner":
            compare_tuner(options.data)
        else:
            compare(name, options)


if __name__ == "__main__":
    main()
