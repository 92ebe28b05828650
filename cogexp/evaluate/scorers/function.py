"""The user's own function, `score(reply, expected, record)`."""

import copy
import importlib
import inspect
import math
import sys
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from cogexp.core.errors import ConfigError, ScorerError, first_line
from cogexp.evaluate.scorers import Attempt, Mark, Scorer


class Function(Scorer):
    is_quick = False

    def prepare(self) -> None:
        module, _, name = self.name.rpartition(".")
        if str(Path.cwd()) not in sys.path:  # `python -m` puts it there, and a script does not
            sys.path.append(str(Path.cwd()))
        try:
            self._function = getattr(_freshly_imported(module), name) if module else self.chosen
            inspect.signature(self._function).bind("reply", "expected", {})
        except Exception as error:  # importing runs the user's code
            raise ConfigError(
                f"The scorer {self.name} cannot be used: {type(error).__name__}: "
                f"{first_line(error)}. It must be a function (reply, expected, record), in a "
                "module in the working folder, on PYTHONPATH or installed."
            ) from error
        self._metric = name
        self._is_a_cost = not getattr(self._function, "higher_is_better", True)
        self.lower_is_better: list[str] = []

    def applies(self, attempt: Attempt) -> bool:
        return True

    def mark(self, attempt: Attempt) -> Mark:
        record = copy.deepcopy(attempt.case.record)  # every file is scored on the same one
        try:
            returned = self._function(attempt.reply, attempt.expected, record)
        except Exception as error:
            raise self._error(
                attempt, f"raised {type(error).__name__}: {first_line(error)}"
            ) from error
        named = returned if isinstance(returned, Mapping) else {self._metric: returned}
        values = {str(name): value for name, value in named.items() if value is not None}
        for name, value in values.items():
            if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
                raise self._error(attempt, f"gave {name}={value!r:.60}, which is no number or bool")
            if self._is_a_cost and name not in self.lower_is_better:
                self.lower_is_better.append(name)
        first: Any = next(iter(values.values()), None)
        is_verdict = isinstance(first, bool | np.bool_) and not self._is_a_cost
        return Mark(values, bool(first) if is_verdict else None, None if values else "it gave None")

    def _error(self, attempt: Attempt, what: str) -> ScorerError:
        return ScorerError(f"{attempt.case.source}: the scorer {self.name} {what.rstrip('.')}.")


def _freshly_imported(name: str) -> Any:
    """In a notebook, the module may have been edited since it was first imported."""
    importlib.invalidate_caches()
    known = name in sys.modules
    module = importlib.import_module(name)
    is_own = Path(getattr(module, "__file__", None) or "/").is_relative_to(Path.cwd())
    return importlib.reload(module) if known and is_own and name != "__main__" else module
