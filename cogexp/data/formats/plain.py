"""Plain text, cut into passages that join up to the whole file again."""

import re
from collections.abc import Iterator

from cogexp.data.formats.decoding import TextFile
from cogexp.data.rows import Row

_SHORTEST, _LONGEST = 1000, 4000
# A passage ends at the best of these that it can: a paragraph, a line, a word.
_BREAKS = [re.compile(pattern) for pattern in (r"\n *\n(?=.*\S)", r"\n(?=.*\S)", r" (?=\S)")]


def read(file: TextFile) -> Iterator[Row]:
    line, continues, text = 1, False, ""
    with file.open() as stream:
        while text := text + stream.read(_LONGEST - len(text)):
            end = len(text) if len(text) < _LONGEST else _break_in(text)
            passage, text = text[:end], text[end:]
            yield Row(f"line {line}", {"text": passage}, continues)
            line, continues = line + passage.count("\n"), continues or not passage.isspace()


def read_lines(file: TextFile) -> Iterator[Row]:
    """For a file of prompts."""
    with file.open() as stream:
        for number, line in enumerate(stream, 1):
            yield Row(f"line {number}", {"text": line.strip()})


def _break_in(text: str) -> int:
    for pattern in _BREAKS:
        if match := pattern.search(text, _SHORTEST):
            return match.end()
    return len(text)
