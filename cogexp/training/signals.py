"""Holding Ctrl-C and SIGTERM back until a step is over, so that it can be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cogexp.training import processes


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """The event is set by the first signal. A second Ctrl-C stops at once."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def handle(number: int, frame: Any) -> None:
        # torchrun passes on a signal that its workers have already had from the terminal.
        if asked.is_set() and number == signal.SIGINT and processes.count() == 1:
            raise KeyboardInterrupt
        if not asked.is_set():  # print is not safe in a signal handler
            os.write(2, b"\nSaving a checkpoint after this step. Ctrl-C again stops at once.\n")
        asked.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
