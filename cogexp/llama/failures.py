"""The ways in which llama.cpp fails. It gives its reasons only in its log."""

import re

from cogexp.errors import LlamaError

ERROR_MARK = "[error] "
WARNING_MARK = "[warning] "
_FATAL = re.compile(r"GGML_ASSERT\(.*|what\(\):\s*(.*)|\w+\.(?:c|cpp|cu|h):\d+: (.*)")
_FUNCTION_NAME = re.compile(r"^[a-z_0-9]+(\(\))?: ")
_LONGEST_REASON = 300


class Failure(LlamaError):
    reason = ""  # llama.cpp's own words, where it had any
    log = ""


class LoadError(Failure):
    """llama.cpp would not load the file, or would not make a context for it."""


class DecodeError(Failure):
    code = 0  # from llama_decode: -1 for an invalid batch, 1 for a full cache


class Crash(Failure):
    signal: str | None = None  # such as "SIGABRT"; None if the process ended with a status


class TimedOut(Failure):
    """The child process was ended at its time limit."""


def first_error(log: str) -> str:
    """The first error in a log. Those after it only report that their callee failed."""
    for line in log.splitlines():
        if line.startswith(ERROR_MARK):
            return _FUNCTION_NAME.sub("", line.removeprefix(ERROR_MARK)).strip()[:_LONGEST_REASON]
    return ""


def last_words(log: str) -> str:
    """Why a process died: a failed assertion, an uncaught exception, or else its last error."""
    for line in reversed(log.splitlines()):
        if match := _FATAL.search(line):
            return (match[1] or match[2] or match[0]).strip()[:_LONGEST_REASON]
        if line.startswith(ERROR_MARK):
            return first_error(line)
    return ""
