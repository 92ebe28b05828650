"""The user's own function, `score(reply, expected, record)`."""

import copy
import ctypes
import importlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from cogexp.core import console
from cogexp.core.config import targets
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ConfigError, ScorerError, first_line
from cogexp.core.metrics import GENERAL, GRAMMAR, METRICS
from cogexp.core.store import Store
from cogexp.evaluate.scorers.base import Attempt, Mark, Scorer
from cogexp.evaluate.task import Chosen, Task


class Function(Scorer):
    is_quick = False
    _is_a_reward = False

    def __init__(
        self, chosen: Chosen, task: Task, cfg: ScoringConfig, store: Store, taken: set[str]
    ) -> None:
        """`taken` has the names of the metrics of all the user's functions, and grows."""
        super().__init__(chosen, task, cfg, store)
        try:
            with _printing_to_stderr():
                self._function = chosen if callable(chosen) else _imported(chosen)
            inspect.signature(self._function).bind("reply", "expected", {})
        except (Exception, SystemExit) as error:  # importing runs the user's code
            where = ", in a module in the working folder, on PYTHONPATH or installed"
            raise ConfigError(
                f"The scorer {self.name} cannot be used: {_described(error)}. It must be a "
                f"function (reply, expected, record){'' if callable(chosen) else where}."
            ) from error
        wrapped = getattr(self._function, "func", None)  # by functools.partial
        higher = getattr(wrapped, "higher_is_better", True)
        self.is_a_cost = not getattr(self._function, "higher_is_better", higher)
        self._taken, self._metrics = taken, dict[str, str]()
        self.lower_is_better: list[str] = []

    def serve_as_reward(self, name: str) -> None:
        """Its first value is the reward, whose name only the first reply shows."""
        self._is_a_reward = True

    def identity(self) -> Any:
        """A partial, say, belongs to another module than the one that names it."""
        named = targets.module_key(sys.modules.get(self.name.rpartition(".")[0]))
        return sorted({*named, *targets.source_key({targets.TARGET: self.name})})

    def applies(self, attempt: Attempt) -> bool:
        return True

    def mark_all(self, attempts: Sequence[Attempt]) -> list[Mark]:
        """A value that is missing for a reply is asked for the expected answer too.

        If it is missing there as well, it does not apply to that row, under any file. Otherwise
        the reply is at fault, and to leave it out would reward it.
        """
        with _printing_to_stderr():
            said = [{} if x.trouble else self._values(x, x.reply) for x in attempts]
            names, given = set[str]().union(*said), list(map(_present, said))
            due = [
                _present(self._values(x, x.expected)) if not values or names - values.keys() else {}
                for x, values in zip(attempts, given, strict=True)
            ]
        unbounded = {name for x in (*given, *due) for name in x if not 0 <= x[name] <= 1}
        return [self._mark(*row, unbounded) for row in zip(attempts, given, due, strict=True)]

    def _mark(
        self, attempt: Attempt, given: dict[str, Any], due: dict[str, Any], unbounded: set[str]
    ) -> Mark:
        missing = [name for name in due if name not in given]
        for name in unbounded.intersection(missing):
            raise self._error(
                attempt,
                f"gave no {name} for a reply, though it does for the expected answer. It is no "
                "share, so it has no worst value: return a number for such replies",
            )
        worst = {name: type(due[name])(self.is_a_cost) for name in missing}
        values = {name: (given | worst)[name] for name in due | given}
        first: Any = next(iter(values.values()), None)
        is_verdict = isinstance(first, bool | np.bool_) and not self.is_a_cost
        reason = f"the scorer gave no {', '.join(missing)}" if missing else None
        return Mark(values, bool(first) if is_verdict else None, reason, failed=bool(missing))

    def _values(self, attempt: Attempt, reply: str) -> dict[str, Any]:
        record = copy.deepcopy(attempt.case.record)  # every file is scored on the same one
        try:
            returned = self._function(reply, attempt.expected, record)
        except (Exception, SystemExit) as error:
            raise self._error(attempt, f"raised {_described(error)}") from error
        own = self.name.rpartition(".")[2]
        named = returned if isinstance(returned, Mapping) else {own: returned}
        for name, value in _present(named).items():
            if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
                raise self._error(attempt, f"gave {name}={value!r:.60}, which is no number or bool")
        if self._is_a_reward:
            self._check_reward(attempt, reply, named)
        if returned is None:  # it may stand for a whole dict
            return {}
        return {self._metric(str(name)): value for name, value in named.items()}

    def _check_reward(self, attempt: Attempt, reply: str, named: Mapping[Any, Any]) -> None:
        """A reply that went without one would be neither learnt from nor counted."""
        first, value = next(iter(named.items()), ("", None))
        if value is None:
            raise self._error(
                attempt, f"gave no reward for {reply[:80]!r}. Return a number for every reply"
            )
        self.reward = self.reward or self._metric(str(first))
        if self._metric(str(first)) != self.reward:
            raise self._error(
                attempt, f"gave {first} first, and before that {self.reward}. Keep to one order"
            )

    def _metric(self, name: str) -> str:
        """A name that no built-in metric has, and no other function's."""
        if name not in self._metrics:
            free = name
            while free in self._taken or _is_built_in(free):
                free = f"own_{free}"
            if free != name:
                console.say(f"Another metric is called {name}, so that of {self.name} is {free}.")
            self._taken.add(free)
            self._metrics[name] = free
            self.lower_is_better += [free] * self.is_a_cost
        return self._metrics[name]

    def _error(self, attempt: Attempt, what: str) -> ScorerError:
        return ScorerError(f"{attempt.case.source}: the scorer {self.name} {what.rstrip('.')}.")


def _is_built_in(name: str) -> bool:
    return name.removeprefix(GENERAL).removesuffix(GRAMMAR) in METRICS


def _present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _imported(path: str) -> Callable[..., Any]:
    """In a notebook, the module may have been edited since it was first imported."""
    name, _, function = path.rpartition(".")
    if str(Path.cwd()) not in sys.path:  # `python -m` puts it there, and a script does not
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    known = name in sys.modules
    module = importlib.import_module(name)
    is_own = Path(getattr(module, "__file__", None) or "/").is_relative_to(Path.cwd())
    if known and is_own and name != "__main__":
        module = importlib.reload(module)
    return getattr(module, function)


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Standard output holds results alone. C code and child processes write to its descriptor."""

    def flush() -> None:
        for stream in filter(None, (sys.stdout, sys.__stdout__)):
            stream.flush()
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)

    flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        flush()
        os.dup2(saved, 1)
        os.close(saved)
