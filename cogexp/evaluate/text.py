"""Cutting a text file into llama-perplexity's chunks, without ever holding all of it."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from cogexp.core.errors import DataError

_BLOCK = 32_768  # characters tokenized at once
_OVERLAP = 256
# The last place where one word ends and one space leads to the next: no token spans it.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)

Tokenize = Callable[[str], list[int]]


def check_text(path: Path) -> None:
    if not path.is_file():
        raise DataError(f"{path}: there is no such text file.")
    if not sum(map(len, _blocks(path))):  # all of it, since any part may not be UTF-8
        raise DataError(f"{path} is empty.")


def chunks(path: Path, tokenize: Tokenize, length: int, bos: int | None) -> Iterator[list[int]]:
    """Runs of `length` tokens, without the rest. `bos` starts the text, and overwrites the first
    token of each later chunk."""
    waiting = [] if bos is None else [bos]
    for ids in _tokens(path, tokenize):
        waiting += ids
        whole = len(waiting) - len(waiting) % length
        for start in range(0, whole, length):
            yield [waiting[start] if bos is None else bos, *waiting[start + 1 : start + length]]
        del waiting[:whole]


def scored_positions(length: int) -> range:
    """The second half only, so that each prediction has half a chunk of context."""
    return range(length // 2 + 1, length)


def _tokens(path: Path, tokenize: Tokenize) -> Iterator[list[int]]:
    """Each block is tokenized behind the end of the last, as some tokenizers mark a start."""
    before = ""
    for block in _blocks(path):
        known, ids = tokenize(before), tokenize(before + block)
        yield ids[len(known) :] if ids[: len(known)] == known else tokenize(block)
        before = block[-_OVERLAP:]


def _blocks(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8", newline="") as file:
            text = file.read(_BLOCK)
            while more := file.read(_BLOCK):
                gap = _LAST_GAP.match(text)
                cut = gap.end() if gap else len(text)
                yield text[:cut]
                text = text[cut:] + more
            yield text.removesuffix("\n")  # as llama-perplexity reads a file
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text: {error.reason}.") from error
