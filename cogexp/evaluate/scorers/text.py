"""Free text, by the character n-grams that it shares with the answer."""

from sacrebleu.metrics import CHRF

from cogexp.evaluate.scorers import Attempt, Mark, Scorer

_CHRF = CHRF()


class Text(Scorer):
    metrics = ("chrf",)

    def mark(self, attempt: Attempt) -> Mark:
        return Mark({"chrf": _CHRF.sentence_score(attempt.reply, [attempt.expected]).score / 100})
