"""What a scorer is given, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.store import Store
from cogexp.data.frames import plain
from cogexp.evaluate.cases import Case
from cogexp.evaluate.task import Chosen, Task, name_of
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
        return plain(self.raw, self.ended)

    @property
    def expected(self) -> str:
        return plain(self.answer)


@dataclass
class Mark:
    values: dict[str, float]  # by metric. One that is missing does not apply to the row
    correct: bool | None = None
    reason: str | None = None
    details: dict[str, Any] = field(default_factory=dict)  # other fields of the example's line
    # Of an F1, which is pooled over the rows: by label, how many are right and how many wrong.
    counts: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    failed: bool = False  # the scorer could not mark the reply, and the values are the worst


class Scorer:
    metrics: tuple[str, ...] = ()  # the first is the one to pick by
    is_quick: ClassVar[bool] = True  # so it also scores the replies under a grammar
    lower_is_better: Sequence[str] = ()
    is_a_cost = False  # lower is better, in all its metrics
    reward = ""  # the metric that is learnt from, under objective=grpo

    def __init__(self, chosen: Chosen, task: Task, cfg: ScoringConfig, store: Store) -> None:
        self.name, self.task, self.cfg, self.store = name_of(chosen), task, cfg, store
        self.prepare()

    def prepare(self) -> None:
        """Runs before any training, so it is the place to refuse what cannot work."""

    def serve_as_reward(self, name: str) -> None:
        self.reward, self.metrics = name, tuple(dict.fromkeys([name, *self.metrics]))

    def identity(self) -> Any:
        """What its marks depend on beside the rows, for the fingerprint of a training."""
        return None

    def applies(self, attempt: Attempt) -> bool:
        """Turns with tools are left to `tool_calls`, where that scorer is at work too."""
        if not attempt.case.is_answered:
            return False
        return attempt.case.expected is None or "tool_calls" not in self.task.chosen(self.cfg)

    def mark(self, attempt: Attempt) -> Mark:
        raise NotImplementedError

    def mark_all(self, attempts: Sequence[Attempt]) -> list[Mark]:
        return [self.mark(attempt) for attempt in attempts]

    def unmarked(self, reason: str) -> Mark:
        """Leaving such a reply out would raise the score of a file that gives many."""
        return Mark(dict.fromkeys(self.metrics, 0), False, reason, failed=True)

    def grammar(self) -> str | None:
        """In llama.cpp's GBNF, for `gguf_eval.grammar`."""
        return None


def f1_of(right: int, wrong: int) -> float:
    """`wrong` counts both what is missing and what is too much."""
    return 2 * right / (2 * right + wrong) if wrong else 1.0
