"""What kind of task the answers show, and so which scorers suit it."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from cogexp.core.config.shipping import ScoringConfig
from cogexp.data.examples import Record, Split, sample_indices
from cogexp.evaluate.cases import cases_of
from cogexp.evaluate.tool_calls.suites import DESCRIBED
from cogexp.runtime.chat.renderer import without_thoughts

NUMBER = re.compile(
    r"(?:(?<![\w.)])[-−])?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])[-−]?\.\d+"
)
ROWS_READ = 5000
_MOST = 0.9  # a few odd answers do not change the kind
_MOST_LABELS, _LONGEST_LABEL, _FEW_NUMBERS = 5000, 100, 12
_SHORT_WORDS = 5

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

    @property
    def commonest(self) -> str | None:
        return next((text for text, count in self.answers.most_common(1) if count > 1), None)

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
    """From a sample of the rows, and one row for each answer where they are few."""
    if split.answers is None:
        return task_from([])
    sample = sample_indices(len(split.records), ROWS_READ, split.answers, split.labelled)
    _, kinds, counts = np.unique(split.answers, return_inverse=True, return_counts=True)
    # Each row stands for its share of all those with its answer.
    weights = counts[kinds[sample]] / np.bincount(kinds[sample])[kinds[sample]]
    return task_from([split.records[at] for at in sample], split.labelled, weights.tolist())


def task_from(
    records: Sequence[Record], labelled: bool = False, weights: Sequence[float] = ()
) -> Task:
    shares: dict[str, float] = defaultdict(float)
    calling = 0
    for at, chat in enumerate(cases_of(records, DESCRIBED)):
        if any(case.expected is not None for case in chat):
            calling += 1
        elif chat:
            shares[plain(chat[-1].answer)] += weights[at] if weights else 1
    if not shares:
        why = "the answers are tool calls" if calling else "the data is plain text"
        return Task("tool_calls" if calling else None, why, has_calls=bool(calling))
    answers = Counter({text: round(count) for text, count in shares.items()})
    kind, why = _kind(answers, labelled)
    why = f"some answers are tool calls, and otherwise {why}" if calling else why
    return Task(kind, why, answers, bool(calling))


def plain(reply: str) -> str:
    """Without thoughts, and without the space around it."""
    return without_thoughts(reply).strip()


def _kind(answers: Counter[str], labelled: bool) -> tuple[str, str]:
    rows = answers.total()

    def mostly(holds: Any) -> bool:
        return sum(count for text, count in answers.items() if holds(text)) >= _MOST * rows

    if mostly(_is_json):
        return "json", "the answers are JSON"
    short = len(answers) <= _MOST_LABELS and max(map(len, answers)) <= _LONGEST_LABEL
    few = 2 <= len(answers) <= rows / 2 and mostly(lambda text: answers[text] > 1)
    numeric = mostly(_ends_in_a_number)
    if short and (labelled or (few and not (numeric and len(answers) > _FEW_NUMBERS))):
        return "label", f"the answers are {len(answers):,} labels"
    if numeric:
        return "number", "the answers end in a number"
    if mostly(lambda text: len(text.split()) <= _SHORT_WORDS and len(text) <= _LONGEST_LABEL):
        return "exact", "the answers are a few words each"
    return "text", "the answers are free text"


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False


def _ends_in_a_number(text: str) -> bool:
    """A date or a code does too, but its last digits are not the answer."""
    word = "".join(text.split()[-1:]).strip("$€£%*(){}").removeprefix("\\boxed{").rstrip(".!}$")
    return NUMBER.fullmatch(word) is not None
