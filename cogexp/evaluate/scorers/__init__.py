"""Ways to judge a reply. A scorer is one module here, named as users name it, with one class."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar

from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ConfigError, suggest
from cogexp.core.store import Store
from cogexp.evaluate.cases import Case
from cogexp.evaluate.task import Chosen, Task, name_of, plain
from cogexp.evaluate.tool_calls.calls import CallFormat


@dataclass(frozen=True)
class Attempt:
    """A model's reply to one case."""

    case: Case
    answer: str  # the expected turn, with any calls written out
    raw: str
    ended: bool = True  # False where it was cut off
    format: CallFormat | None = None  # in which calls are asked for
    trouble: str | None = None  # why there is no reply

    @property
    def reply(self) -> str:
        return plain(self.raw)

    @property
    def expected(self) -> str:
        return plain(self.answer)


@dataclass
class Mark:
    values: dict[str, float]  # by metric; empty where the scorer itself failed
    correct: bool | None = None
    reason: str | None = None
    details: dict[str, Any] = field(default_factory=dict)  # other fields of the example's line


class Scorer:
    metrics: ClassVar[tuple[str, ...]] = ()  # the first is the one to pick by
    is_quick: ClassVar[bool] = True  # so it may also score replies that no model gave
    lower_is_better: Sequence[str] = ()

    def __init__(self, chosen: Chosen, task: Task, cfg: ScoringConfig, store: Store) -> None:
        self.chosen, self.name = chosen, name_of(chosen)
        self.task, self.cfg, self.store = task, cfg, store
        self.prepare()

    def prepare(self) -> None:
        """Runs before any training, so it is the place to refuse what cannot work."""

    def applies(self, attempt: Attempt) -> bool:
        """Turns with tools are left to `tool_calls`, where that scorer is at work too."""
        return attempt.case.expected is None or "tool_calls" not in self.task.scorers(self.cfg)

    def mark(self, attempt: Attempt) -> Mark:
        raise NotImplementedError

    def mark_all(self, attempts: Sequence[Attempt]) -> list[Mark]:
        return [self.mark(attempt) for attempt in attempts]

    def grammar(self) -> str | None:
        """In llama.cpp's GBNF, for `gguf_eval.grammar`."""
        return None


def load_scorers(task: Task, cfg: ScoringConfig, store: Store) -> list[Scorer]:
    return [_class_of(name)(name, task, cfg, store) for name in task.chosen(cfg)]


def _class_of(chosen: Chosen) -> type[Scorer]:
    name = "." if callable(chosen) else chosen
    known = [item.name for item in pkgutil.iter_modules(__path__) if item.name != "function"]
    if "." not in name and name not in known:
        raise ConfigError(
            f"There is no scorer {name}. {suggest(name, known)} A function of your own is named "
            "by its import path, as in my_task.score."
        )
    module = import_module(f"{__name__}.{'function' if '.' in name else name}")
    return next(item for item in Scorer.__subclasses__() if item.__module__ == module.__name__)
