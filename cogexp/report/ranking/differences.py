"""The examples on which a quantized file's reply differs from its reference's."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from cogexp.report.ranking.rows import Row
from cogexp.report.ranking.verdicts import Ranking
from cogexp.results import ExampleResult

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
