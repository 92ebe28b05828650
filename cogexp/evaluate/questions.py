"""Cases as one file is asked them: each with its prompt, and a limit on its reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cogexp.core.results import OFF_TOPIC, ExampleResult
from cogexp.data.examples import Record, sample_indices
from cogexp.evaluate.cases import Case
from cogexp.evaluate.rows import Row
from cogexp.evaluate.scorers import Attempt
from cogexp.evaluate.task import Task
from cogexp.evaluate.tool_calls.calls import CallFormat
from cogexp.evaluate.tool_calls.formats import LostCall, LostJson, call_grammar, template_format
from cogexp.evaluate.tool_calls.suites import features_of
from cogexp.runtime.asking import FileTokenizer, Prompt, Said, prompt_for, renderer_for
from cogexp.runtime.chat.amend import amend_template
from cogexp.runtime.chat.renderer import Renderer, TemplateRefusal, encode, without_thoughts
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.jobs import Job, Reply

_SPARE_TOKENS = 48  # beyond twice the expected answer, or four times a call in a wordy dialect
_NO_CALL_TOKENS = 64
# Jinja's sandbox does not stop a template that loops for ever.
_SECONDS, _SECONDS_A_CASE = 120, 0.5
_UNREADABLE = Prompt(
    trouble="the chat template writes tool calls in a form that cogexp cannot read",
    cause="unreadable_calls",
)


@dataclass(frozen=True)
class Question:
    case: Case
    prompt: Prompt
    format: CallFormat | None  # None: no call is judged
    expected: str
    max_tokens: int
    is_over: Callable[[str, int], bool] | None = None
    grammar: str | None = None

    def job(self, held: bool = False) -> Job | None:
        """For a free reply, or one that is `held` to the grammar. None where there is none."""
        if held:
            return self.prompt.job(self.max_tokens, grammar=self.grammar) if self.grammar else None
        return self.prompt.job(self.max_tokens, is_over=self.is_over)

    def attempt(self, reply: Reply | None) -> Attempt:
        said = Said.of(self.prompt, reply)
        return Attempt(self.case, self.expected, said.text, said.ended, self.format, said.trouble)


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
    thinking: bool = True
    judges_calls: bool = True
    fallback: str | None = None


def off_topic_rows(records: Sequence[Record], limit: int) -> list[Row]:
    """Only a file with a fallback is asked these."""
    rows = []
    for at in sample_indices(len(records), limit):
        record, source = records[at], f"off-topic row {at + 1}"
        case = Case(str(at), record["messages"], record.get("tools"), source=source, record=record)
        rows.append(
            Row(ExampleResult("", f"{OFF_TOPIC}:{at}", split=OFF_TOPIC, source=source), case)
        )
    return rows


def pose_for_file(
    path: Path, cases: Sequence[Case], asking: Asking
) -> tuple[list[Question], list[str]]:
    """The questions, and what had to be added to the file's template for them."""
    timeout = _SECONDS + _SECONDS_A_CASE * len(cases)
    doing = f"rendering the chat template of {path}"
    return run_in_child(_pose_for_file, path, cases, asking, doing=doing, timeout=timeout)


def _pose_for_file(
    path: Path, cases: Sequence[Case], asking: Asking
) -> tuple[list[Question], list[str]]:
    from cogexp.runtime.llama.vocabulary import Vocabulary

    with Vocabulary(path) as vocabulary:
        tokenizer = FileTokenizer(vocabulary)
        changes = amend_template(tokenizer, features_of(cases))
        return pose(cases, tokenizer, asking), changes


def pose(cases: Sequence[Case], tokenizer: Any, asking: Asking) -> list[Question]:
    calling = [case for case in cases if case.expected is not None]
    is_native = any(case.format is None for case in calling)
    native = native_format(renderer_for(tokenizer, asking.thinking)) if is_native else None
    # Decided for all cases, so that neither a grammar nor a limit tells anything of one's answer.
    optional = any(not case.expected for case in calling)
    several = any(len(case.expected or ()) > 1 for case in calling)
    labels = asking.task.answers if asking.task.kind == "label" else ()
    longest_label = max((len(encode(tokenizer, label)) for label in labels), default=0)
    questions = []
    for case in cases:
        chat = {"messages": case.messages, "tools": case.tools}
        prompt = prompt_for(chat, tokenizer, asking.context, asking.thinking)
        form = None if case.expected is None else case.format or native
        if case.expected is not None and not form and asking.judges_calls:
            prompt, form = _UNREADABLE, CallFormat()
        question = _question(case, prompt, form, tokenizer, asking, longest_label)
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
    prompt: Prompt,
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
    if asking.fallback is not None:  # it need not look like an answer
        limit = max(limit, len(encode(tokenizer, asking.fallback)) + 2)
    if case.thoughts or asking.max_tokens or asking.fallback is not None:
        is_over = None
    return Question(case, prompt, form, expected, asking.max_tokens or limit, is_over)
