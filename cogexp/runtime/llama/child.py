"""Running llama.cpp in a child process, since a failed assertion there aborts the process.

The child is a new interpreter, not a fork and not multiprocessing's: it starts without torch,
does not import the parent's main module, and may be started by a daemonic worker.
"""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from importlib import import_module
from typing import IO, Any, TypeVar

from cogexp.core.errors import CogexpError, LlamaError

ERROR_MARK = "[error] "
WARNING_MARK = "[warning] "
_FATAL = re.compile(r"GGML_ASSERT\(.*|what\(\):\s*(.*)|\w+\.(?:c|cpp|cu|h):\d+: (.*)")
_FUNCTION_NAME = re.compile(r"^[a-z_0-9]+(\(\))?: ")
_LONGEST_REASON = 300

T = TypeVar("T")

_LOG_BYTES = 1_000_000
_PARENT = "COGEXP_PARENT"
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from cogexp.runtime.llama.child import serve; serve(sys.argv[1].split())"
)

_to_parent: IO[bytes] | None = None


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


class Child:
    """A process that calls functions, one at a time, and keeps what they leave behind.

    It starts with the first call, and anew after one that crashed or was interrupted.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def call(
        self,
        function: Callable[..., T],
        *args: Any,
        doing: str = "working",
        timeout: float | None = None,
        on_progress: Callable[[Any], object] | None = None,
        log: list[str] | None = None,
        **kwargs: Any,
    ) -> T:
        """The result of a module-level function.

        `doing` completes "llama.cpp crashed while ...". `on_progress` gets each value that the
        child passes to `report`. `log` receives the lines of llama.cpp's log, on failure too.
        """
        # Twice, so that the child reads all of it even where it cannot unpickle a part.
        request = pickle.dumps(pickle.dumps((function, args, kwargs)))
        process, expired = self._running(), threading.Event()

        def expire() -> None:
            expired.set()
            process.kill()

        timer = None if timeout is None else threading.Timer(timeout, expire)
        try:
            if timer:
                timer.start()
            kind, value = _converse(process, request, on_progress)
        except BaseException:  # or the next call would read the rest of this one's answer
            self.close()
            raise
        finally:
            if timer:
                timer.cancel()
        if text := _tail(self._log.fileno()):
            self._log.truncate(0)  # or a later crash would be given these reasons
            os.lseek(self._log.fileno(), 0, os.SEEK_SET)  # the child writes at this very offset
        if log is not None:
            log.extend(text.splitlines())
        if kind == "result":
            return value
        if kind == "died" and expired.is_set():
            value = TimedOut(f"llama.cpp was stopped after {timeout:g} s while {doing}.")
        elif kind == "died":
            value = _crash(process.returncode, text, doing)
        if isinstance(value, Failure):
            value.log = text
        raise value

    def start(self, *modules: str) -> None:
        """Ahead of the first call, so that it imports these while the caller does other work."""
        self._running(modules)

    def close(self) -> None:
        if self._process:
            self._end()
            self._process = None

    def _running(self, modules: Sequence[str] = ()) -> subprocess.Popen[bytes]:
        # To a fork of this process, the child seems to have ended. So the fork starts its own.
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`_end` closes it)
            self._process = _start(self._log, modules)
            self._end = weakref.finalize(self, _end, self._process, self._log)
        return self._process


def run_in_child(function: Callable[..., T], *args: Any, **options: Any) -> T:
    """`Child.call`, in a process of its own."""
    with closing(Child()) as child:
        return child.call(function, *args, **options)


def report(value: Any) -> None:
    """In the child: pass a value to the parent's `on_progress`."""
    if _to_parent is not None:
        _send("progress", value)


def log_so_far() -> str:
    """In the child: the end of what llama.cpp has logged."""
    return _tail(2) if _to_parent is not None else ""


def _start(log_file: IO[bytes], modules: Sequence[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", _START, " ".join(modules), *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=log_file,
        # With a backtrace, an abort would wait for a debugger.
        env={**os.environ, "GGML_NO_BACKTRACE": "1", _PARENT: str(os.getpid())},
    )


def _converse(
    child: subprocess.Popen[bytes], request: bytes, on_progress: Callable[[Any], object] | None
) -> tuple[str, Any]:
    assert child.stdin is not None and child.stdout is not None
    with suppress(BrokenPipeError):  # it died early, which the read below finds too
        child.stdin.write(request)
        child.stdin.flush()
    while True:
        try:
            kind, value = pickle.load(child.stdout)
        except (EOFError, pickle.UnpicklingError):
            child.wait()
            return "died", None
        if kind != "progress":
            return kind, value
        if on_progress is not None:
            on_progress(value)


def _end(child: subprocess.Popen[bytes], log_file: IO[bytes]) -> None:
    assert child.stdin is not None and child.stdout is not None
    child.kill()
    child.wait()
    child.stdout.close()
    log_file.close()
    with suppress(BrokenPipeError):  # part of the request was never read
        child.stdin.close()


def _crash(status: int, log: str, doing: str) -> Crash:
    name = {item.value: item.name for item in signal.Signals}.get(-status)
    reason = last_words(log)
    if name == "SIGKILL":
        reason = "the system ended it, most likely for lack of memory"
    elif name == "SIGILL":
        reason = (
            "it was compiled for another processor. Run `PORTABLE=1 scripts/setup` once, on any "
            "machine that shares this environment (docs/clusters.md has the pip command)"
        )
    elif name is None and not reason and log.strip():
        reason = log.strip().splitlines()[-1]
    how = name or f"exit status {status}"
    error = Crash(f"llama.cpp crashed ({how}) while {doing}{f': {reason}' if reason else ''}.")
    error.signal, error.reason = name, reason
    return error


def _tail(descriptor: int) -> str:
    size = os.fstat(descriptor).st_size
    start = max(0, size - _LOG_BYTES)
    return os.pread(descriptor, size - start, start).decode(errors="replace")


def serve(modules: Sequence[str]) -> None:
    """The child's main function."""
    import resource

    global _to_parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent ends this process
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # stray prints join the log
    parent = int(os.environ[_PARENT])
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    for module in modules:
        import_module(module)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        try:
            function, args, kwargs = pickle.loads(pickle.load(sys.stdin.buffer))
            result = function(*args, **kwargs)
            sys.stdout.flush()
            _send("result", result)
        except (CogexpError, OSError) as error:
            _send("error", error)
        except MemoryError:
            _send("error", Crash("llama.cpp's process ran out of memory."))
        except Exception:
            _send("error", RuntimeError(f"In llama.cpp's process:\n{traceback.format_exc()}"))
    os._exit(0)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _send(kind: str, value: Any) -> None:
    assert _to_parent is not None
    _to_parent.write(pickle.dumps((kind, value)))
    _to_parent.flush()
