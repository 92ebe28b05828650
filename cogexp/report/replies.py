"""What a file really says, beside what it should say and what its reference says."""

import re
from collections import Counter
from dataclasses import dataclass
from difflib import SequenceMatcher

from cogexp.core.results import ExampleResult, Quality, Score
from cogexp.select.rows import Row
from cogexp.select.verdicts import Ranking

_LONGEST_REPLY = 1200
_WORDS = re.compile(r"\w+|\s+|.", re.DOTALL)

Marked = list[tuple[str, bool]]  # pieces of text, and whether the other reply lacks each


@dataclass(frozen=True)
class Difference:
    before: ExampleResult  # the reference's
    after: ExampleResult

    @property
    def effect(self) -> str:
        pair = self.before.correct, self.after.correct
        return "broken" if pair == (True, False) else "mended" if pair == (False, True) else "other"

    def marked(self) -> tuple[Marked, Marked]:
        old, new = (_WORDS.findall(clip(side.reply or "")) for side in (self.before, self.after))
        steps = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        return (
            [("".join(old[i:j]), step != "equal") for step, i, j, _, _ in steps if j > i],
            [("".join(new[i:j]), step != "equal") for step, _, _, i, j in steps if j > i],
        )


@dataclass(frozen=True)
class FileDifferences:
    file: Row
    reference: Row
    compared: int
    differences: list[Difference]  # broken calls first

    def count(self, effect: str) -> int:
        return sum(difference.effect == effect for difference in self.differences)


def find_differences(ranking: Ranking) -> list[FileDifferences]:
    """For each quantized file that has replies, the pick first."""
    found = []
    for file in sorted(ranking.files, key=lambda row: row is not ranking.pick):
        reference = ranking.reference_of(file)
        if reference is None or reference is file:
            continue
        pairs = [
            Difference(before, after)
            for key, after in file.examples.items()
            if (before := reference.examples.get(key)) and None not in (before.reply, after.reply)
        ]
        differing = [pair for pair in pairs if pair.before.reply != pair.after.reply]
        differing.sort(key=lambda pair: pair.effect)
        if pairs:
            found.append(FileDifferences(file, reference, len(pairs), differing))
    return found


def clip(text: str, longest: int = _LONGEST_REPLY) -> str:
    return text if len(text) <= longest else text[:longest] + "…"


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
        return across_answers([x for x in self.examples if not (x.correct or x.fell_back)])

    @property
    def confusions(self) -> list[tuple[str, str, int, int]]:
        """A label, the reply given in its place, how often, and how often that label was due."""
        labelled = [x for x in self.examples if "label_accuracy" in x.scores and not x.fell_back]
        due = Counter(example.expected for example in labelled)
        pairs = Counter(
            (x.expected or "", (x.reply or "").strip())
            for x in labelled
            if not x.scores["label_accuracy"]
        )
        return [(label, reply, count, due[label]) for (label, reply), count in pairs.most_common()]

    @property
    def by_field(self) -> list[tuple[str, str, Score, Score | None]]:
        """A key, a value of it or "", and the score here and in the reference."""
        theirs = _field_scores(self.reference.scores) if self.reference else {}
        ours = _field_scores(self.file.scores)
        return [(*place, score, theirs.get(place)) for place, score in ours.items()]

    @property
    def missed_values(self) -> list[tuple[str, str, Score]]:
        """Values that the file mostly misses, which a field's own accuracy can hide."""
        missed = [(key, value, x) for key, value, x, _ in self.by_field if value and x.high < 0.5]
        return sorted(missed, key=lambda item: item[2].high)


def across_answers(examples: list[ExampleResult]) -> list[ExampleResult]:
    """Files are often sorted by label, so each answer comes once before any comes twice."""
    seen: Counter[str | None] = Counter()

    def turn(example: ExampleResult) -> int:
        seen[example.expected] += 1
        return seen[example.expected]

    return sorted(examples, key=turn)


def _field_scores(quality: Quality) -> dict[tuple[str, str], Score]:
    return {
        (key, value): score
        for key, field in sorted(quality.fields.items(), key=lambda item: -item[1].accuracy.n)
        for value, score in {"": field.accuracy, **field.recall}.items()
    }


def find_replies(ranking: Ranking) -> Replies | None:
    """Those of the pick, or of the best file where there is no pick."""
    file = ranking.pick or ranking.best
    if file is None:
        return None
    examples = [example for example in file.examples.values() if example.reply is not None]
    reference = ranking.reference_of(file)
    return Replies(file, examples, None if reference is file else reference) if examples else None
