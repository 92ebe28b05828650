"""Failures that a user can act on. Entry points print these as one message, with no traceback."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches

LESS_DISK = (
    "Free some space (`cogexp store --prune`), lower trainer.keep_checkpoints, "
    "or put store and hydra.run.dir on another disk."
)
_UNUSABLE_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.EIO)
_LISTED = 25  # more names than this are no help in one line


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


class Unsupported(ExportError):
    """This model cannot be stated in GGUF. Known before any training."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This model cannot be exported to GGUF: {reason}. Pass gguf_eval=none to train "
            "without exporting."
        )


class NeedsConverter(Unsupported):
    """cogexp's own writer cannot state it, but llama.cpp's converter may."""


class LlamaError(CogexpError):
    """llama.cpp refused a file or a request, crashed, or ran out of time."""


class ScorerError(CogexpError):
    """A user's scorer failed on a reply."""


def suggest(word: str, valid: Iterable[str], prefix: str = "") -> str:
    """Names the valid word nearest to `word`, and all the others too if it is not very near."""
    by_lower = {name.lower(): name for name in valid}
    if near := get_close_matches(word.lower(), by_lower, n=1, cutoff=0.5):
        return f"Did you mean {prefix}{by_lower[near[0]]}?"
    far = get_close_matches(word.lower(), by_lower, n=1, cutoff=0)
    nearest = f"The nearest is {prefix}{by_lower[far[0]]}. " if far and prefix else ""
    listed = f"Choose from: {', '.join(by_lower.values())}."
    return nearest if nearest and len(by_lower) > _LISTED else nearest + listed


def disk_trouble(error: BaseException) -> CogexpError | None:
    """What to tell a training's user, if `error` comes from a disk that cannot be written."""
    number = getattr(error, "errno", None)
    # Libraries written in Rust keep only the system's words.
    if number in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(error):
        return CogexpError(f"The disk is full. {LESS_DISK}")
    if number == errno.EFBIG or "File too large" in str(error):
        return CogexpError(
            "A file has outgrown the size that this system allows. Raise the limit (`ulimit -f`), "
            "or put store and hydra.run.dir on another file system."
        )
    if isinstance(error, OSError) and number in _UNUSABLE_PLACE:
        return CogexpError(
            f"{error.filename or 'A file'}: {error.strerror}. Check the path and its permissions, "
            "or put store and hydra.run.dir (in a sweep, hydra.sweep.dir) elsewhere."
        )
    return None


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, for quoting in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def hub_reason(error: BaseException) -> str:
    """Why the Hub refused. Its client puts the server's words last, behind a request's id."""
    cause: BaseException | None = error
    while cause is not None:
        if (response := getattr(cause, "response", None)) is not None:
            said = getattr(cause, "server_message", None) or response.reason_phrase
            return f"HTTP {response.status_code}: {' '.join(said.split())}".rstrip(".")
        error, cause = cause, cause.__cause__
    return first_line(error).rstrip(".")
