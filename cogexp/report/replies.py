"""What the file to ship really says, beside what it should say."""

from dataclasses import dataclass

from cogexp.report.ranking import Ranking
from cogexp.report.rows import Row
from cogexp.results import ExampleResult


@dataclass(frozen=True)
class Replies:
    file: Row
    examples: list[ExampleResult]

    @property
    def judged(self) -> bool:
        return any(example.correct is not None for example in self.examples)

    @property
    def all_empty(self) -> bool:
        return not any((example.reply or "").strip() for example in self.examples)

    @property
    def not_known_right(self) -> list[ExampleResult]:
        return [example for example in self.examples if not example.correct]


def find_replies(ranking: Ranking) -> Replies | None:
    """Those of the pick, or of the best file where there is no pick."""
    file = ranking.pick or ranking.best
    if file is None:
        return None
    examples = [example for example in file.examples.values() if example.reply is not None]
    return Replies(file, examples) if examples else None
