"""Function calling: the right calls in the format that was asked for, or rightly none."""

from cogexp.core.results import NO_CALL, TOOL_STEPS
from cogexp.evaluate.scorers import Attempt, Mark, Scorer
from cogexp.evaluate.tool_calls.verdicts import Verdict, judge


class ToolCalls(Scorer):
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
