"""All that one file is asked: the jobs for llama.cpp, and the lines that their outcomes fill."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cogexp.evaluate.estimates import over_examples, over_tokens, perplexity, share
from cogexp.evaluate.measure import Measured
from cogexp.evaluate.predictions import Sums
from cogexp.evaluate.questions import Question
from cogexp.evaluate.verdicts import NO_CALL, STEPS
from cogexp.llama.jobs import Job
from cogexp.llama.weights import Weights
from cogexp.results import ExampleResult, QuantResult, TextScore


@dataclass
class _Item:
    line: ExampleResult
    scoring: int | None  # the index of its job
    question: Question | None
    replying: Sequence[int]


@dataclass
class Sheet:
    jobs: list[Job] = field(default_factory=list)
    _items: list[_Item] = field(default_factory=list)

    def add(
        self, line: ExampleResult, scoring: Job | None = None, question: Question | None = None
    ) -> None:
        """With both, the question's prompt must start the scored tokens, and they share a pass."""
        first = len(self.jobs)
        asked = question.jobs() if question else []
        if scoring and asked:
            self.jobs += [replace(asked[0], ids=scoring.ids, scored=scoring.scored), *asked[1:]]
        else:
            self.jobs += [scoring] if scoring else asked
        replying = range(first, first + len(asked))
        self._items.append(_Item(line, first if scoring else None, question, replying))

    def lines(self, measured: Measured) -> list[ExampleResult]:
        for item in self._items:
            line = item.line
            if item.scoring is not None:
                loss = measured.sums[item.scoring].loss
                line.tokens = loss.count
                line.loss = loss.total / loss.count if math.isfinite(loss.total) else None
                if self.jobs[item.scoring].prompt_length:
                    line.reply = measured.replies[item.scoring].text
            if item.question:
                item.question.fill(line, [measured.replies[index] for index in item.replying])
        return [item.line for item in self._items]


def summarize(weights: Weights, measured: Measured, lines: list[ExampleResult]) -> QuantResult:
    speed = measured.speed
    result = QuantResult(
        level=weights.level,
        bytes=weights.bytes,
        bits_per_weight=weights.bits_per_weight,
        fallback_tensors=weights.fallback_tensors,
        tokens_per_s=speed.tokens_per_s,
        prompt_tokens_per_s=speed.prompt_tokens_per_s,
        threads=speed.threads,
        memory_gb=speed.memory_gb,
        text=_text_score(measured.text) if measured.text else None,
    )
    if scored := [sums for sums in measured.sums if sums.loss.count]:
        _add_losses(result, scored)
    if judged := [line for line in lines if line.correct is not None]:
        _add_verdicts(result, judged)
    return result


def _add_losses(result: QuantResult, examples: list[Sums]) -> None:
    result.examples = len(examples)
    loss = over_examples([sums.loss for sums in examples])
    result.eval_loss, result.eval_loss_stderr = loss
    result.perplexity, result.perplexity_stderr = perplexity(loss)
    kld, result.kld_stderr = over_examples([sums.kld for sums in examples])
    result.kld = _not_negative(kld)
    agreement = over_examples([sums.agreement for sums in examples])
    result.top1_agreement, result.top1_agreement_stderr = agreement


def _text_score(sums: Sums) -> TextScore:
    kld, kld_stderr = over_tokens(sums.kld)
    return TextScore(
        sums.loss.count,
        *perplexity(over_tokens(sums.loss)),
        _not_negative(kld),
        kld_stderr,
        *over_tokens(sums.agreement),
    )


def _not_negative(kld: float | None) -> float | None:
    """An estimate of a divergence near 0 can fall just below it."""
    return None if kld is None else max(kld, 0.0)


def _add_verdicts(result: QuantResult, lines: list[ExampleResult]) -> None:
    strict = share([bool(line.correct) for line in lines])
    result.tool_cases = strict.count
    result.tool_accuracy, result.tool_accuracy_interval = strict.share, strict.interval
    lenient = share([bool(line.correct_lenient) for line in lines])
    result.tool_accuracy_lenient = lenient.share
    result.tool_accuracy_lenient_interval = lenient.interval
    if held := [line.correct_grammar for line in lines if line.correct_grammar is not None]:
        grammar = share(held)
        result.tool_accuracy_grammar = grammar.share
        result.tool_accuracy_grammar_interval = grammar.interval
    if due := [line for line in lines if line.call_due]:
        for count, step in enumerate(STEPS, 1):
            result.tool_steps[step] = share([x.failed_step not in STEPS[:count] for x in due])
        result.valid_json = result.tool_steps[STEPS[0]].share
    if not_due := [bool(line.correct) for line in lines if not line.call_due]:
        result.tool_steps[NO_CALL] = share(not_due)
