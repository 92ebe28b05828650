"""Rows of token ids, and sequences that are not held in memory."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


class Mapped(Sequence[T]):
    """Items that are made from their index when they are asked for."""

    def __init__(self, count: int, make: Callable[[int], T]) -> None:
        self._indices, self._make = range(count), make

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self._make(at) for at in self._indices[index]]
        return self._make(self._indices[index])


def spooled(items: Iterable[T]) -> Sequence[T]:
    """The items in a temporary file, which lasts as long as the result."""
    file, starts = tempfile.TemporaryFile(), array("Q", [0])  # noqa: SIM115

    def item(at: int) -> Any:
        return pickle.loads(os.pread(file.fileno(), starts[at + 1] - starts[at], starts[at]))

    weakref.finalize(item, file.close)
    for each in items:
        starts.append(starts[-1] + file.write(pickle.dumps(each)))
    file.flush()
    return Mapped(len(starts) - 1, item)
