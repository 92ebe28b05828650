"""What a person reads while a command runs.

Notes, warnings and progress go to standard error, so that standard output holds results alone.
"""

import io
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# C0 and C1 controls but for tab and newline, and the marks that reorder text on screen.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LOGGED_BARS = 30

_muted = False
_said: set[str] | None = None
_kept: list[list[str]] = []


def mute() -> None:
    """Silence notes and bars in this process: among many, only the first one speaks."""
    global _muted
    _muted = True


def survive_any_encoding() -> None:
    """Have standard output spell out what its encoding lacks, as standard error does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def drop_repeats() -> None:
    """From now on give each note once: the jobs of a sweep have most of theirs in common."""
    global _said
    _said = _said or set()


def allow_repeats() -> None:
    global _said
    _said = None


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would otherwise obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str, again: bool = False) -> None:
    """`again` holds out against `drop_repeats`."""
    if _said is not None:
        if text in _said and not again:
            return
        _said.add(text)
    if not _muted:
        tqdm.write(printable(text), file=sys.stderr)


@contextmanager
def keeping_warnings(kept: list[str]) -> Iterator[None]:
    """Add the block's warnings to `kept`, each once."""
    _kept.append(kept)
    try:
        yield
    finally:
        _kept.pop()


def warn(text: str) -> None:
    for kept in _kept:
        if text not in kept:
            kept.append(text)
    say(f"Warning: {text}", again=True)


def fail(text: str) -> None:
    tqdm.write(printable(f"Error: {text}"), file=sys.stderr)


def progress(
    description: str, total: int | None, unit: str, hidden: bool = False, **options: Any
) -> tqdm:
    """A bar that vanishes when done. Without a terminal it updates rarely, to keep logs short."""
    pause = 0.2 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        file=sys.stderr,
        leave=False,
        dynamic_ncols=True,
        mininterval=pause,
        maxinterval=max(2 * pause, 10),
        miniters=1,
        delay=pause,
        disable=_muted or hidden,
        **options,
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned plain text. The first `left` columns align left, the others right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    """A count of bytes in decimal units, as file managers and the Hub show them."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"
