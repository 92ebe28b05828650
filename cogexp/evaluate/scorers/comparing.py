"""The scorers that compare a reply with its answer in a few lines."""

from collections.abc import Sequence

from cogexp.core.results import NO_CALL, TOOL_STEPS
from cogexp.data.frames import (
    decimal_mark_of,
    label_counts,
    labels_in,
    last_number,
    listed_labels,
    without_zero_decimals,
)
from cogexp.evaluate.grammar import choice_grammar, json_grammar
from cogexp.evaluate.scorers.base import Attempt, Mark, Scorer, f1_of
from cogexp.evaluate.tool_calls.calls import show
from cogexp.evaluate.tool_calls.verdicts import Verdict, judge

_SPARE_LABELS = 2  # that a grammar allows beyond the longest list in training


class Exact(Scorer):
    metrics = ("exact_match",)

    def mark(self, attempt: Attempt) -> Mark:
        right = attempt.reply.split() == attempt.expected.split()
        return Mark({"exact_match": right}, right)


class Text(Scorer):
    """Free text, by the character n-grams that it shares with the answer."""

    metrics = ("chrf",)

    def mark_all(self, attempts: Sequence[Attempt]) -> list[Mark]:
        from sacrebleu.metrics import CHRF

        score = CHRF().sentence_score
        return [Mark({"chrf": score(x.reply, [x.expected]).score / 100}) for x in attempts]


class Number(Scorer):
    """The reply's last number is the answer's."""

    metrics = ("number_accuracy",)

    def prepare(self) -> None:
        self._decimal_mark = decimal_mark_of(self.task.answers)

    def mark(self, attempt: Attempt) -> Mark:
        given, due = (last_number(x, self._decimal_mark) for x in (attempt.reply, attempt.expected))
        if due is None and attempt.reply != attempt.expected:
            return self.unmarked("the expected answer has no number")
        reason = "it gives no number" if given is None else f"it ends on {given}, not {due}"
        right = given == due
        if not attempt.ended:  # its last number so far is not its final one
            right, reason = False, "the reply was cut off"
        return Mark({"number_accuracy": right}, right, None if right else reason)


class Label(Scorer):
    """The reply is exactly the right label, as a program would compare it."""

    metrics = ("label_accuracy", "label_macro_f1", "label_valid")

    def mark_all(self, attempts: Sequence[Attempt]) -> list[Mark]:
        known = [*self.task.answers, *(attempt.expected for attempt in attempts)]
        labels, marks = set(map(without_zero_decimals, known)), []
        for attempt in attempts:
            due, given = map(without_zero_decimals, (attempt.expected, attempt.reply))
            right, valid = given == due, given in labels
            values = dict(zip(Label.metrics, map(float, (right, right, valid)), strict=True))
            counts = {x: [int(right), int(not right)] for x in (due, given) if x in labels}
            reason = None if valid else "it is none of the labels"
            marks.append(Mark(values, right, reason, counts={"label_macro_f1": counts}))
        return marks

    def grammar(self) -> str | None:
        return choice_grammar(sorted(self.task.answers)) if self.task.answers else None


class Labels(Scorer):
    """The reply is a JSON list of exactly the right labels, in any order."""

    metrics = ("labels_match", "labels_micro_f1")

    def mark(self, attempt: Attempt) -> Mark:
        listed = listed_labels(attempt.reply)
        if listed is None and attempt.reply == attempt.expected:  # an answer that is one bare label
            listed = [attempt.reply]
        given, due = set(listed or ()), set(labels_in(attempt.expected))
        counts, valid = [len(given & due), len(given ^ due)], listed is not None
        faults = [f"it lacks {show(x)}" for x in sorted(due - given)]
        faults += [f"it adds {show(x)}" for x in sorted(given - due)]
        return Mark(
            {"labels_match": valid and not faults, "labels_micro_f1": valid and f1_of(*counts)},
            valid and not faults,
            ("; ".join(faults) or None) if valid else "it is not a JSON list of labels",
            counts={"labels_micro_f1": {"": counts}},
        )

    def grammar(self) -> str | None:
        if not (labels := sorted(label_counts(self.task.answers))):
            return None
        most = max(len(labels_in(answer)) for answer in self.task.answers) + _SPARE_LABELS
        schema = {"type": "array", "items": {"enum": labels}, "maxItems": min(most, len(labels))}
        return json_grammar(schema, any("\n" in answer for answer in self.task.answers))


class ToolCalls(Scorer):
    """The right calls in the format that was asked for, or rightly none."""

    metrics = ("tool_accuracy", "tool_accuracy_lenient", *TOOL_STEPS, NO_CALL)

    def applies(self, attempt: Attempt) -> bool:
        return attempt.format is not None

    def mark(self, attempt: Attempt) -> Mark:
        assert attempt.format is not None
        due = bool(attempt.case.expected)
        if attempt.trouble:
            verdict = Verdict(TOOL_STEPS[0] if due else NO_CALL, attempt.trouble, lenient=False)
        else:
            verdict = judge(attempt.case, attempt.format, attempt.raw, attempt.ended)
        values: dict[str, float] = {
            "tool_accuracy": verdict.correct,
            "tool_accuracy_lenient": verdict.lenient,
        }
        steps = TOOL_STEPS if due else (NO_CALL,)
        values |= {step: verdict.failed_step not in steps[:at] for at, step in enumerate(steps, 1)}
        details = {"correct_lenient": verdict.lenient, "failed_step": verdict.failed_step}
        return Mark(values, verdict.correct, verdict.reason, details | {"call_due": due})
