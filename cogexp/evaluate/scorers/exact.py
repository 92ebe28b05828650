"""The reply is the answer, word for word."""

from cogexp.evaluate.scorers import Attempt, Mark, Scorer


class Exact(Scorer):
    metrics = ("exact_match",)

    def mark(self, attempt: Attempt) -> Mark:
        right = attempt.reply.split() == attempt.expected.split()
        return Mark({"exact_match": right}, right)
