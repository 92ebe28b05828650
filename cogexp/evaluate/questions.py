"""Turning cases into prompts for llama.cpp, each with a limit on its reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cogexp.core.errors import DataError
from cogexp.core.results import ExampleResult
from cogexp.evaluate.cases import Case
from cogexp.evaluate.scorers import Attempt
from cogexp.evaluate.task import Task
from cogexp.evaluate.tool_calls.calls import CallFormat
from cogexp.evaluate.tool_calls.early_stop import LostCall, LostJson
from cogexp.evaluate.tool_calls.formats import call_grammar, template_format
from cogexp.runtime.chat.renderer import Renderer, TemplateRefusal, encode, without_thoughts
from cogexp.runtime.llama.jobs import Job, Reply

SAMPLE_TOKENS = 48  # of a reply that is only shown
_SPARE_TOKENS = 48  # beyond twice the expected answer, or four times a call in a wordy dialect
_NO_CALL_TOKENS = 64
UNREADABLE_FORMAT = (
    "The chat template writes tool calls in a form that cogexp cannot read, so none are judged."
)


@dataclass(frozen=True)
class Question:
    case: Case
    prompt: list[int]
    format: CallFormat | None  # None: no call is judged
    expected: str
    max_tokens: int
    is_over: Callable[[str, int], bool] | None = None
    too_long: str | None = None  # why the model cannot be asked
    grammar: str | None = None

    def job(self, held: bool = False) -> Job | None:
        """For a free reply, or one that is `held` to the grammar. None where there is none."""
        if self.too_long or (held and not self.grammar):
            return None
        job = Job(self.prompt, prompt_length=len(self.prompt), max_tokens=self.max_tokens)
        return replace(job, grammar=self.grammar) if held else replace(job, is_over=self.is_over)

    def attempt(self, reply: Reply | None) -> Attempt:
        if reply is None or reply.stop == "invalid":
            trouble = self.too_long or "the model's logits are not numbers"
            return Attempt(self.case, self.expected, "", False, self.format, trouble)
        return Attempt(self.case, self.expected, reply.text, reply.stop == "end", self.format)


@dataclass
class Answered:
    line: ExampleResult
    free: Attempt | None = None
    held: Attempt | None = None  # to the grammar


@dataclass(frozen=True)
class Asking:
    context: int  # the most tokens that the model can hold
    task: Task
    max_tokens: int | None = None  # None: by the expected answer
    with_grammar: bool = False
    grammar: str | None = None  # for the cases that offer no tools


def pose(cases: Sequence[Case], tokenizer: Any, asking: Asking) -> list[Question]:
    """Cases that need the template's format of call are not judged if it cannot be read."""
    if not cases:
        return []
    render = Renderer(tokenizer)
    calling = [case for case in cases if case.expected is not None]
    native = native_format(render) if any(case.format is None for case in calling) else None
    # Decided for all cases, so that neither a grammar nor a limit tells anything of one's answer.
    optional = any(not case.expected for case in calling)
    several = any(len(case.expected or ()) > 1 for case in calling)
    labels = asking.task.answers if asking.task.kind == "label" else ()
    longest_label = max((len(encode(tokenizer, label)) for label in labels), default=0)
    questions = []
    for case in cases:
        try:
            text = render(case.messages, case.tools, prompt=True)
        except TemplateRefusal as error:
            raise DataError(f"{case.source or f'Case {case.id}'}: {error}.") from error
        form = None if case.expected is None else case.format or native
        question = _question(case, encode(tokenizer, text), form, tokenizer, asking, longest_label)
        if asking.with_grammar and case.expected is None:
            question = replace(question, grammar=asking.grammar)
        elif asking.with_grammar and form and case.schemas and not form.dialect:
            question = replace(
                question, grammar=call_grammar(case.schemas, form, optional, several)
            )
        questions.append(question)
    return questions


def native_format(render: Renderer) -> CallFormat | None:
    try:
        return template_format(lambda chat, tools, prompt: render(chat, tools, prompt=prompt))
    except TemplateRefusal:
        return None


def _question(
    case: Case,
    prompt: list[int],
    form: CallFormat | None,
    tokenizer: Any,
    asking: Asking,
    longest_label: int,
) -> Question:
    expected = case.answer
    if form and case.expected and case.format is None:
        expected = f"{expected}\n{form.write([item.call for item in case.expected])}".lstrip()
    length = len(encode(tokenizer, expected))
    is_over: Callable[[str, int], bool] | None = None
    if form:
        limit = (4 if form.dialect else 2) * length + _SPARE_TOKENS
        limit = limit if case.expected else _NO_CALL_TOKENS
        if not form.opening:
            is_over = LostCall(tuple(item.call.name for item in case.expected or ()))
    elif longest_label and without_thoughts(expected) == expected:
        limit = max(longest_label, length) + 2
    else:
        limit = 2 * length + _SPARE_TOKENS
        is_over = LostJson() if asking.task.kind == "json" else None
    if case.thoughts:
        limit += 2 * len(encode(tokenizer, case.thoughts)) + _SPARE_TOKENS * (not form)
    if case.thoughts or asking.max_tokens:
        is_over = None
    too_long = None
    if len(prompt) >= asking.context:
        too_long = f"the prompt has {len(prompt)} tokens, and the context holds {asking.context}"
    limit = min(asking.max_tokens or limit, asking.context - len(prompt))
    return Question(case, prompt, form, expected, limit, is_over, too_long)
