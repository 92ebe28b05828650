"""The reply's last number is the answer's."""

from decimal import Decimal

from cogexp.evaluate.scorers import Attempt, Mark, Scorer
from cogexp.evaluate.task import NUMBER


class Number(Scorer):
    metrics = ("number_accuracy",)

    def mark(self, attempt: Attempt) -> Mark:
        given, due = _last_number(attempt.reply), _last_number(attempt.expected)
        if due is None:
            return Mark({}, reason="the expected answer has no number")
        reason = "it gives no number" if given is None else f"it ends on {given}, not {due}"
        if not attempt.ended:  # its last number so far is not its final one
            given, reason = None, "the reply was cut off"
        right = given == due
        return Mark({"number_accuracy": right}, right, None if right else reason)


def _last_number(text: str) -> Decimal | None:
    found = NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "").replace("−", "-")) if found else None
