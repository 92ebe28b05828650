"""What the file to ship really says, beside what it should say."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from cogexp.report.ranking.rows import Row
from cogexp.report.ranking.verdicts import Ranking
from cogexp.results import ExampleResult


@dataclass(frozen=True)
class Replies:
    file: Row
    examples: list[ExampleResult]
    reference: Row | None  # None where the file is that itself

    @property
    def judged(self) -> bool:
        return any(example.correct is not None for example in self.examples)

    @property
    def all_empty(self) -> bool:
        return not any((example.reply or "").strip() for example in self.examples)

    @property
    def mostly_cut_off(self) -> bool:
        return 2 * sum(example.ended is False for example in self.examples) > len(self.examples)

    @property
    def are_calls(self) -> bool:
        return "tool_accuracy" in self.file.scores.scores

    @property
    def not_known_right(self) -> list[ExampleResult]:
        return across_answers([example for example in self.examples if not example.correct])

    @property
    def confusions(self) -> list[tuple[str, str, int, int]]:
        """A label, the reply given in its place, how often, and how often that label was due."""
        labelled = [x for x in self.examples if "label_accuracy" in x.scores]
        due = Counter(example.expected for example in labelled)
        pairs = Counter(
            (x.expected or "", (x.reply or "").strip())
            for x in labelled
            if not x.scores["label_accuracy"]
        )
        return [(label, reply, count, due[label]) for (label, reply), count in pairs.most_common()]

    @property
    def by_field(self) -> list[tuple[str, int, float, float | None]]:
        """A key, the rows whose answer or reply has it, and the share right here and in F16."""
        ours, theirs = _field_verdicts(self.file), _field_verdicts(self.reference)
        return [
            (key, len(right), fmean(right), fmean(theirs[key]) if key in theirs else None)
            for key, right in sorted(ours.items(), key=lambda item: -len(item[1]))
        ]


def across_answers(examples: list[ExampleResult]) -> list[ExampleResult]:
    """Files are often sorted by label, so each answer comes once before any comes twice."""
    seen: Counter[str | None] = Counter()

    def turn(example: ExampleResult) -> int:
        seen[example.expected] += 1
        return seen[example.expected]

    return sorted(examples, key=turn)


def _field_verdicts(file: Row | None) -> dict[str, list[bool]]:
    found: dict[str, list[bool]] = {}
    for example in file.examples.values() if file else ():
        for key, right in example.fields.items():
            found.setdefault(key, []).append(right)
    return found


def find_replies(ranking: Ranking) -> Replies | None:
    """Those of the pick, or of the best file where there is no pick."""
    file = ranking.pick or ranking.best
    if file is None:
        return None
    examples = [example for example in file.examples.values() if example.reply is not None]
    reference = ranking.reference_of(file)
    return Replies(file, examples, None if reference is file else reference) if examples else None
