"""What a sound file's model cannot do, and whether a setting helps."""

from dataclasses import replace

from cogexp.data.bundled import RTS_TOOLS
from cogexp.doctor.examined_file import ExaminedFile
from cogexp.doctor.findings import Cause, Finding, quote
from cogexp.doctor.replies import Talk
from cogexp.doctor.samples import ORDERS
from cogexp.evaluate.cases import Case, Expected, schemas_of
from cogexp.evaluate.tool_calls.calls import Call, CallFormat
from cogexp.evaluate.tool_calls.grammar import call_grammar
from cogexp.evaluate.tool_calls.verdicts import Verdict, judge
from cogexp.llama import probe
from cogexp.llama.jobs import Reply
from cogexp.llama.runtime import Sampling

_FORMAT = CallFormat("tool", "args")  # as the game's prompt asks
_GREEDY = Sampling(max_tokens=64)
_TEMPERATURE = 0.7


def calls_tools(examined: ExaminedFile) -> Finding | None:
    chat = examined.chat
    if chat is None:
        return None
    replies = examined.run("asking for a tool call", probe.reply, chat.orders, _GREEDY)
    verdicts = _verdicts(replies)
    right = sum(verdict.correct for verdict in verdicts)
    examined.observe("tool calls", f"{right} of {len(ORDERS)} right")
    if right == len(ORDERS):
        return None
    order, reply, verdict = next(
        row for row in zip(ORDERS, replies, verdicts, strict=True) if not row[2].correct
    )
    outcome = f"gets {quote(reply.text)}: {verdict.reason}"
    if reply.stop == probe.NO_ROOM:
        outcome = f"does not fit its context of {examined.facts.context} tokens"
    evidence = (
        f"No fault shows in the file, but the model gets {right} of {len(ORDERS)} tool calls "
        f"right, which matters only if it is meant to call tools. {quote(order)} {outcome}."
    )
    talk = Talk(chat.questions, examined.replies)
    if talk.real < len(talk.replies) / 2:
        evidence += f" In chat, {talk.summary()}, and no known format does clearly better."
    return Finding(
        Cause.WEAK_MODEL, evidence, _what_helps(examined, chat.orders, right), fault=False
    )


def _what_helps(examined: ExaminedFile, prompts: list[str], right: int) -> str:
    context = 2 * examined.runtime.context
    stated = {f"{examined.header.architecture}.context_length": context}
    roomy = examined.changed(stated if examined.facts.context < context else {})
    roomy = replace(roomy, runtime=replace(examined.runtime, context=context))
    grammar = call_grammar(schemas_of(RTS_TOOLS), _FORMAT, optional=False, several=False)
    warm = replace(_GREEDY, temperature=_TEMPERATURE)
    trials = {
        f"a temperature of {_TEMPERATURE}": (examined.subject, warm, None),
        f"a context of {context}": (roomy, _GREEDY, None),
        "a grammar": (examined.subject, _GREEDY, grammar),
    }
    outcomes, helps = [], []
    for name, (subject, sampling, rules) in trials.items():
        replies = examined.attempt(f"trying {name}", probe.reply, subject, prompts, sampling, rules)
        count = sum(verdict.correct for verdict in _verdicts(replies)) if replies else None
        outcomes.append(f"{name} does not run" if count is None else f"{name} gives {count}")
        helps += [name] if count and count > right else []
    advice = f"Use {' or '.join(helps)}." if helps else "None of them helps."
    rest = "Beyond that, fine-tune it on the task, or take a larger model."
    return f"Right calls, of {len(ORDERS)}: {', '.join(outcomes)}. {advice} {rest}"


def _verdicts(replies: list[Reply]) -> list[Verdict]:
    schemas = schemas_of(RTS_TOOLS)
    cases = [Case("", [], None, [Expected(Call(*call))], schemas) for call in ORDERS.values()]
    return [
        judge(case, _FORMAT, reply.text, ended=reply.stop == "end")
        for case, reply in zip(cases, replies, strict=True)
    ]
