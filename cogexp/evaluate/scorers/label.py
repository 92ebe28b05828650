"""Classification: the reply is exactly the right label, as a program would compare it."""

from collections import Counter
from collections.abc import Sequence

from cogexp.evaluate.grammar import choice_grammar
from cogexp.evaluate.scorers import Attempt, Mark, Scorer


class Label(Scorer):
    metrics = ("label_accuracy", "label_macro_f1", "label_valid")

    def mark_all(self, attempts: Sequence[Attempt]) -> list[Mark]:
        pairs = [(attempt.expected, attempt.reply) for attempt in attempts]
        labels = self.task.answers.keys() | {due for due, _ in pairs}
        return [
            Mark(
                {
                    "label_accuracy": given == due,
                    "label_macro_f1": f1,
                    "label_valid": given in labels,
                },
                given == due,
                None if given in labels else "it is none of the labels",
            )
            for (due, given), f1 in zip(pairs, _macro_f1_by_row(pairs, labels), strict=True)
        ]

    def grammar(self) -> str | None:
        return choice_grammar(sorted(self.task.answers)) if self.task.answers else None


def _macro_f1_by_row(pairs: Sequence[tuple[str, str]], labels: set[str]) -> list[float]:
    """Macro F1 is no mean over rows, so each gets the whole figure plus its own influence on it.

    These average to macro F1 exactly, and their spread is that of the figure.
    """
    seen = Counter(label for pair in pairs for label in pair if label in labels)
    right = Counter(due for due, given in pairs if due == given)
    f1 = {label: 2 * right[label] / count for label, count in seen.items()}
    macro, scale = sum(f1.values()) / max(len(f1), 1), len(pairs) / max(len(f1), 1)
    return [
        macro + scale * sum(((due == given) - f1[x]) / seen[x] for x in (due, given) if x in f1)
        for due, given in pairs
    ]
