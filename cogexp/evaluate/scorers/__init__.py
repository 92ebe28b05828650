"""Ways to judge a reply. A new scorer is one class, and one entry in SCORERS."""

from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ConfigError, suggest
from cogexp.core.store import Store
from cogexp.evaluate.scorers.base import Attempt, Mark, Scorer
from cogexp.evaluate.scorers.comparing import Exact, Label, Labels, Number, Text, ToolCalls
from cogexp.evaluate.scorers.function import Function
from cogexp.evaluate.scorers.json import Json
from cogexp.evaluate.scorers.judge import Judge
from cogexp.evaluate.task import Task

__all__ = ["SCORERS", "Attempt", "Mark", "Scorer", "load_scorers"]

SCORERS: dict[str, type[Scorer]] = {
    "tool_calls": ToolCalls,
    "labels": Labels,
    "json": Json,
    "label": Label,
    "number": Number,
    "exact": Exact,
    "text": Text,
    "judge": Judge,
}


def load_scorers(task: Task, cfg: ScoringConfig, store: Store) -> list[Scorer]:
    scorers: list[Scorer] = []
    taken: set[str] = set()
    for chosen in task.chosen(cfg):
        if callable(chosen) or "." in chosen:
            scorers.append(Function(chosen, task, cfg, store, taken))
        elif chosen in SCORERS:
            scorers.append(SCORERS[chosen](chosen, task, cfg, store))
        else:
            raise ConfigError(
                f"There is no scorer {chosen}. {suggest(chosen, SCORERS)} A function of your own "
                "is named by its import path, as in my_task.score."
            )
    return scorers
