"""Failures that a user can act on. Entry points print these as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class CogexpError(Exception):
    """Says where the problem is, what caused it, and what to do."""


class ConfigError(CogexpError):
    """A key, a value or a command-line option is wrong."""


class DataError(CogexpError):
    """A data file, or one of its rows, cannot be used."""


class ModelError(CogexpError):
    """A model or its tokenizer cannot be loaded."""


class TrainingError(CogexpError):
    """Training cannot start or go on."""


class ExportError(CogexpError):
    """A model cannot be written as GGUF, or the written file differs from the model."""


class LlamaError(CogexpError):
    """llama.cpp refused a file or a request, crashed, or ran out of time."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid word nearest to `word`, or all of them if none is near."""
    by_lower = {name.lower(): name for name in valid}
    near = get_close_matches(word.lower(), by_lower, n=1, cutoff=0.5)
    if near:
        return f"Did you mean {by_lower[near[0]]}?"
    return f"Choose from: {', '.join(by_lower.values())}."


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, for quoting in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
