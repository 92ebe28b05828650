"""A user's tokenized data set or DataLoader, as the loop's examples."""

import math
from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from cogexp.core import console
from cogexp.core.errors import DataError
from cogexp.data.examples import Example
from cogexp.training.guards import check_fits_model
from cogexp.training.loop import reseed
from cogexp.training.objective import IGNORED

_LOADING = 2**31  # sets the loader's random numbers apart from any process's


def read_examples(dataset: Any, name: str, max_length: int) -> list[Example]:
    if isinstance(dataset, Mapping):
        raise DataError(f'{name} has the parts {list(dataset)}. Pass one, as in {name}["train"].')
    if isinstance(dataset, DataLoader):
        rows: Any = (row for batch in dataset for row in _rows(batch))
    elif hasattr(dataset, "__iter__"):
        rows = dataset
    else:  # a torch data set need not raise IndexError at its end
        rows = (dataset[index] for index in range(len(dataset)))
    read = [_example(row, f"{name}, row {number}") for number, row in enumerate(rows)]
    fitted = [_fitted(example, max_length) for example in read]
    examples = [example for rows in fitted for example in rows]
    if not examples:
        raise DataError(f"{name} has no row with {_usable(max_length)}.")
    if lost := sum(_trained(rows) < _trained([x]) for x, rows in zip(read, fitted, strict=True)):
        console.warn(_left_out(f"{lost} rows of {name}", max_length))
    if empty := sum(not example.trained.any() for example in read):
        console.warn(f"{empty} rows of {name} have no token to train on.")
    return examples


class LoaderBatches:
    """A step takes `accumulation` of the loader's batches, in the loader's own order."""

    def __init__(
        self, loader: DataLoader, accumulation: int, max_length: int, seed: int, model: Any
    ) -> None:
        self.loader = loader
        self.accumulation = accumulation
        self.max_length = max_length
        self.seed = seed
        self.model = model
        self._has_warned = False
        try:
            self.steps_per_epoch = math.ceil(len(loader) / accumulation)
        except TypeError as error:
            raise DataError("The DataLoader has no length, which the schedule needs.") from error

    def from_step(self, done: int) -> Iterator[list[Example]]:
        # A loader's place cannot be saved, so a resume draws the earlier batches again.
        return islice(self._steps(), done, None)

    def _steps(self) -> Iterator[list[Example]]:
        for epoch in count():
            reseed(self.seed, epoch, _LOADING)
            if hasattr(self.loader.sampler, "set_epoch"):
                self.loader.sampler.set_epoch(epoch)
            batches = iter(self.loader)
            for step in range(self.steps_per_epoch):
                reseed(self.seed, epoch, _LOADING, step + 1)
                source = f"the DataLoader's step {step + 1}"
                rows = [row for batch in islice(batches, self.accumulation) for row in _rows(batch)]
                read = [_example(row, source) for row in rows]
                examples = [row for whole in read for row in _fitted(whole, self.max_length)]
                if not examples:
                    raise DataError(f"In {source}, no row has {_usable(self.max_length)}.")
                if _trained(examples) < _trained(read) and not self._has_warned:
                    console.warn(_left_out(f"rows from {source} on", self.max_length))
                    self._has_warned = True
                check_examples(self.model, examples)
                yield examples


def check_examples(model: Any, examples: list[Example]) -> None:
    largest = max(int(example.ids.max()) for example in examples)
    check_fits_model(model, largest, max(len(example.ids) for example in examples))


def _rows(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping) and "input_ids" in batch:
        keys = [key for key in ("input_ids", "attention_mask", "labels") if key in batch]
        # torch's default collation turns rows given as lists into one tensor for each position.
        columns = [_stacked(batch[key]) for key in keys]
        return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(batch, list | tuple) and len(batch) == 1 and isinstance(batch[0], torch.Tensor):
        return list(batch[0])
    if isinstance(batch, torch.Tensor):
        return list(batch)
    raise DataError(
        f"The DataLoader gave a {type(batch).__name__}. It must give dicts with input_ids, "
        "and optionally attention_mask and labels."
    )


def _stacked(column: Any) -> Any:
    by_position = isinstance(column, list) and isinstance(column[0], torch.Tensor)
    if by_position and len({len(part) for part in column}) == 1:
        return torch.stack(column, dim=1)
    return column


def _example(row: Any, source: str) -> Example:
    if isinstance(row, torch.Tensor | np.ndarray | list):
        row = {"input_ids": row}
    if not isinstance(row, Mapping) or "input_ids" not in row:
        raise DataError(f"{source} has no input_ids. Tokenize it with prepare_dataset first.")
    ids = _array(row["input_ids"])
    labels = _array(row.get("labels", ids))
    present = _array(row.get("attention_mask", np.ones_like(ids))).astype(bool)
    if not len(ids) == len(labels) == len(present) or (ids < 0).any():
        raise DataError(
            f"{source}: input_ids, labels and attention_mask must be equally long, "
            "and ids cannot be negative."
        )
    ids, labels = ids[present], labels[present]
    trained = labels != IGNORED
    if (labels[trained] != ids[trained]).any():
        raise DataError(
            f"{source}: each label must equal its input id, or be {IGNORED}. Do not shift them."
        )
    trained[:1] = False
    return Example(ids.astype(np.int32), trained, source)


def _array(values: Any) -> Any:
    return np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values).reshape(-1)


def _fitted(example: Example, max_length: int) -> list[Example]:
    """Plain text goes on in further rows. A chat keeps the answers that end within the length."""
    ids, trained = example.ids, example.trained
    if len(ids) <= max_length:
        pieces = [slice(None)]
    elif trained[1:].all():  # a row's first token is not trained, so rows overlap by one
        pieces = [slice(at, at + max_length) for at in range(0, len(ids) - 1, max_length - 1)]
    else:
        pieces = [slice(np.flatnonzero(~trained[: max_length + 1])[-1])]
    rows = [Example(ids[piece], trained[piece].copy(), example.source) for piece in pieces]
    for row in rows:
        row.trained[:1] = False
    return [row for row in rows if row.trained.any()]


def _trained(examples: list[Example]) -> int:
    return sum(int(example.trained.sum()) for example in examples)


def _usable(max_length: int) -> str:
    return f"a token to train on, in an answer that ends within max_seq_len={max_length}"


def _left_out(rows: str, max_length: int) -> str:
    return (
        f"In {rows}, answers that do not end within max_seq_len={max_length} are left out. "
        "Raise it to train them."
    )
