"""What kind of task the answers show, and so which scorers suit it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cogexp.core.config.shipping import ScoringConfig
from cogexp.data.examples import Record, Split, is_answered, survey
from cogexp.data.frames import kind_of, plain
from cogexp.evaluate.cases import cases_of
from cogexp.evaluate.tool_calls.suites import DESCRIBED

Chosen = str | Callable[..., Any]  # a scorer's name, an import path, or a user's function itself


@dataclass(frozen=True)
class Task:
    """`kind` follows from the answers alone. So do the replies, whatever then scores them."""

    kind: str | None = None  # a scorer's name; None for plain text
    why: str = ""
    answers: Counter[str] = field(default_factory=Counter)  # of the chats that offer no tools
    has_calls: bool = False

    def chosen(self, cfg: ScoringConfig) -> list[Chosen]:
        auto = ["tool_calls"] * (self.has_calls or bool(cfg.tools)) + [self.kind] * bool(self.kind)
        auto += ["judge"] * bool(cfg.judge)
        named = [one for name in cfg.named_scorers for one in (auto if name == "auto" else [name])]
        return [one for at, one in enumerate(named) if one and one not in named[:at]]

    def scorers(self, cfg: ScoringConfig) -> list[str]:
        return list(map(name_of, self.chosen(cfg)))

    def announcement(self, cfg: ScoringConfig) -> str:
        names = ", ".join(self.scorers(cfg)) or "none"
        if "auto" not in cfg.named_scorers:
            return f"Scorers: {names}, as gguf_eval.scorers says."
        return f"Scorers: {names}, since {self.why} (gguf_eval.scorers chooses others)."


def name_of(scorer: Chosen) -> str:
    if isinstance(scorer, partial):
        return name_of(scorer.func)
    if isinstance(scorer, str):
        return scorer
    return getattr(scorer, "__name__", type(scorer).__name__).replace("<lambda>", "score")


def task_of(split: Split) -> Task:
    """By the user's own answers, wherever there are any."""
    if split.answers is None:
        return task_from([])
    records, answers = split.own or (split.records, split.answers)
    weights = survey(answers)
    return task_from([records[at] for at in weights], split.labelled, list(weights.values()))


def task_from(
    records: Sequence[Record], labelled: bool = False, weights: Sequence[float] = ()
) -> Task:
    shares: dict[str, float] = defaultdict(float)
    calling = 0
    for at, chat in enumerate(cases_of(records, DESCRIBED)):
        if any(case.expected is not None for case in chat):
            calling += 1
        elif chat and chat[-1].is_answered:
            shares[plain(chat[-1].answer)] += weights[at] if weights else 1
    if not shares:
        why = "the answers are tool calls" if calling else "the data is plain text"
        why = why if calling or all(map(is_answered, records)) else "the rows have no answers"
        return Task("tool_calls" if calling else None, why, has_calls=bool(calling))
    answers = Counter({text: round(count) for text, count in shares.items()})
    kind, why = kind_of(answers, labelled)
    why = f"some answers are tool calls, and otherwise {why}" if calling else why
    return Task(kind, why, answers, bool(calling))
