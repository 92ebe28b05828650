"""What another model makes of the examples, as stages: a teacher's top k, a reference's margins.

Each is computed before training, so that the other model is never in memory beside the student.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cogexp.core.config.training import TrainerConfig
from cogexp.core.sequences import Mapped
from cogexp.core.store import Store, in_parts
from cogexp.data.examples import Example, TopTokens
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.heap import keep_freed_memory, release_memory
from cogexp.training.fast.choice import choose_objective
from cogexp.training.losses import Output, margins
from cogexp.training.objective import rows_of

VERSION = 1
_PART = 256  # examples
# Takes the output of one pass and its examples. Gives an array for each of them.
Reading = Callable[[Output, Sequence[Example]], Sequence[NDArray[Any]]]


def with_top_tokens(
    examples: Sequence[Example],
    key: Any,
    build: Callable[[], Any],
    count: int,
    cfg: TrainerConfig,
    hardware: Hardware,
    store: Store,
) -> Sequence[Example]:
    """`key` stands for the examples and for the teacher that `build` gives."""
    found = _stored(
        "teacher", [key, count], examples, build, partial(_top_tokens, count), cfg, hardware, store
    )
    return Mapped(
        len(examples),
        lambda at: replace(examples[at], teacher=TopTokens(found(at)["id"], found(at)["log_prob"])),
    )


def with_reference(
    pairs: Sequence[Example],
    key: Any,
    build: Callable[[], Any],
    cfg: TrainerConfig,
    hardware: Hardware,
    store: Store,
) -> Sequence[Example]:
    found = _stored("reference", key, pairs, build, _margins, cfg, hardware, store)
    return Mapped(len(pairs), lambda at: replace(pairs[at], reference=float(found(at)[0])))


def _top_tokens(count: int, output: Output, examples: Sequence[Example]) -> list[NDArray[Any]]:
    ids, values, done = [], [], 0
    for log_probs in output.log_probs():
        own = output.labels[done : done + len(log_probs), None]
        first = log_probs.gather(1, own)
        top = log_probs.scatter_(1, own, -torch.inf).topk(min(count, log_probs.shape[1]) - 1)
        ids.append(torch.cat([own, top.indices], 1))
        values.append(torch.cat([first, top.values], 1))
        done += len(log_probs)
    found = np.empty((done, ids[0].shape[1]), [("id", np.int32), ("log_prob", np.float32)])
    found["id"], found["log_prob"] = (torch.cat(x).cpu().numpy() for x in (ids, values))
    return np.split(found, np.cumsum([example.trained.sum() for example in examples])[:-1])


def _margins(output: Output, pairs: Sequence[Example]) -> list[NDArray[Any]]:
    found: list[Tensor] = []

    def keep(log_probs: Tensor, _: slice) -> Tensor:
        found.append(log_probs[:, 0].detach())
        return log_probs.sum()

    output.total(output.labels[:, None], keep, 1.0)
    return list(margins(torch.cat(found), pairs).cpu().numpy()[:, None])


def _stored(
    stage: str,
    key: Any,
    examples: Sequence[Example],
    build: Callable[[], Any],
    read: Reading,
    cfg: TrainerConfig,
    hardware: Hardware,
    store: Store,
) -> Callable[[int], NDArray[Any]]:
    inputs = {"version": VERSION, "of": key, "precision": hardware.precision}

    def make(folder: Path) -> None:
        @cache
        def forward_pass() -> Any:
            keep_freed_memory()
            model = build().to(hardware.device).eval()
            longest = max(len(row.ids) for example in examples for row in example.rows)
            return choose_objective(
                model, hardware, [examples[0]], longest, fast=cfg.fast, training=False
            )

        def write(part: range, path: Path) -> None:
            objective, own = forward_pass(), [examples[at] for at in part]
            found: dict[int, NDArray[Any]] = {}
            with torch.no_grad(), objective.active(), hardware.autocast():
                for group in objective.split(own, cfg.micro_tokens or hardware.micro_tokens):
                    arrays = read(objective.predict(rows_of(group)), group)
                    found |= dict(zip(map(id, group), arrays, strict=True))
            with path.open("wb") as file:
                np.save(file, np.concatenate([found[id(example)] for example in own]))
                np.save(file, np.cumsum([0, *(len(found[id(example)]) for example in own)]))

        work = store.work_folder(stage, inputs)
        in_parts(len(examples), _PART, write, work, folder, f"Asking the {stage}")
        forward_pass.cache_clear()
        release_memory()

    folder = store.get(stage, inputs, make, f"the {stage}'s log-probabilities").path

    @lru_cache(maxsize=256)  # each holds a file open
    def opened(part: int) -> tuple[NDArray[Any], NDArray[Any]]:
        path = folder / f"part-{part}"
        values = np.load(path, mmap_mode="r")
        with path.open("rb") as file:
            file.seek(values.offset + values.nbytes)
            return values, np.load(file)

    def found(at: int) -> NDArray[Any]:
        values, starts = opened(at // _PART)
        return values[starts[at % _PART] : starts[at % _PART + 1]]

    return found
