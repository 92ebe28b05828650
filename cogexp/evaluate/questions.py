"""Turning cases into prompts for llama.cpp, and its replies into lines of examples.jsonl."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cogexp.chat.renderer import Renderer, encode
from cogexp.chat.sandbox import TemplateRefusal
from cogexp.errors import DataError
from cogexp.evaluate.calls import CallFormat
from cogexp.evaluate.cases import Case
from cogexp.evaluate.formats import template_format
from cogexp.evaluate.giving_up import GiveUp
from cogexp.evaluate.grammar import call_grammar
from cogexp.evaluate.verdicts import NO_CALL, STEPS, Verdict, judge
from cogexp.llama.jobs import Job, Reply
from cogexp.results import ExampleResult

SAMPLE_TOKENS = 48  # of a reply that is only shown
_SPARE_TOKENS = 48  # beyond twice the expected call, or four times in a wordy dialect
_NO_CALL_TOKENS = 64
UNREADABLE_FORMAT = (
    "The chat template writes tool calls in a form that cogexp cannot read, so none are judged."
)


@dataclass(frozen=True)
class Question:
    case: Case
    prompt: list[int]
    format: CallFormat | None  # None: the reply is not judged
    expected: str
    max_tokens: int
    may_give_up: bool = False
    too_long: str | None = None  # why the model cannot be asked
    grammar: str | None = None

    def jobs(self) -> list[Job]:
        """The job for a free reply, then that for a reply under the grammar, if there is one."""
        if self.too_long:
            return []
        job = Job(self.prompt, prompt_length=len(self.prompt), max_tokens=self.max_tokens)
        due = tuple(item.call.name for item in self.case.expected or ())
        free = replace(job, is_over=GiveUp(due)) if self.may_give_up else job
        return [free, replace(job, grammar=self.grammar)] if self.grammar else [free]

    def fill(self, line: ExampleResult, replies: Sequence[Reply]) -> None:
        """Add the replies to `jobs` to a line, with their verdicts."""
        line.source = line.source or self.case.source
        line.prompt, line.expected = self.case.messages[-1].get("content"), self.expected
        line.reply = replies[0].text if replies else None
        if self.format is None:
            return
        verdict = self._verdict(replies[0] if replies else None)
        line.correct, line.correct_lenient = verdict.correct, verdict.lenient
        line.failed_step, line.reason = verdict.failed_step, verdict.reason
        line.call_due = bool(self.case.expected)
        if self.grammar:
            line.grammar_reply = replies[1].text if replies else None
            line.correct_grammar = self._verdict(replies[1] if replies else None).correct

    def _verdict(self, reply: Reply | None) -> Verdict:
        assert self.format is not None
        if reply is None or reply.stop == "invalid":
            step = STEPS[0] if self.case.expected else NO_CALL
            return Verdict(step, self.too_long or "the model's logits are not numbers", False)
        return judge(self.case, self.format, reply.text, ended=reply.stop == "end")


@dataclass(frozen=True)
class Asking:
    context: int  # the most tokens that the model can hold
    grammar: bool = False
    max_tokens: int | None = None  # None: by the expected answer


def pose(
    cases: Sequence[Case], tokenizer: Any, template_kwargs: Mapping[str, Any], asking: Asking
) -> list[Question]:
    """Cases that need the template's format are not judged if it cannot be read."""
    if not cases:
        return []
    render = Renderer(tokenizer, template_kwargs)
    judged = [case for case in cases if case.expected is not None]
    native = native_format(render) if any(case.format is None for case in judged) else None
    # Decided for the whole suite, so that a grammar tells nothing about one case's answer.
    optional = any(not case.expected for case in judged)
    several = any(len(case.expected or ()) > 1 for case in judged)
    questions = []
    for case in cases:
        try:
            prompt = encode(tokenizer, render(case.messages, case.tools, prompt=True))
        except TemplateRefusal as error:
            raise DataError(f"{case.source or f'Case {case.id}'}: {error}.") from error
        form = None if case.expected is None else case.format or native
        question = _question(case, prompt, form, tokenizer, asking)
        if form and asking.grammar and case.schemas and not form.dialect:
            grammar = call_grammar(case.schemas, form, optional, several)
            question = replace(question, grammar=grammar)
        questions.append(question)
    return questions


def native_format(render: Renderer) -> CallFormat | None:
    try:
        return template_format(lambda chat, tools, prompt: render(chat, tools, prompt=prompt))
    except TemplateRefusal:
        return None


def _question(
    case: Case, prompt: list[int], form: CallFormat | None, tokenizer: Any, asking: Asking
) -> Question:
    expected, limit = case.answer, SAMPLE_TOKENS
    if form and case.expected:
        if case.format is None:
            expected = f"{expected}\n{form.write([item.call for item in case.expected])}".lstrip()
        limit = (4 if form.dialect else 2) * len(encode(tokenizer, expected)) + _SPARE_TOKENS
    elif form:
        limit = _NO_CALL_TOKENS
    if form and case.thoughts:
        limit += 2 * len(encode(tokenizer, case.thoughts))
    too_long = None
    if len(prompt) >= asking.context:
        too_long = f"the prompt has {len(prompt)} tokens, and the context holds {asking.context}"
    limit = min(asking.max_tokens or limit, asking.context - len(prompt))
    may_give_up = form is not None and not (form.opening or case.thoughts or asking.max_tokens)
    return Question(case, prompt, form, expected, limit, may_give_up, too_long)
