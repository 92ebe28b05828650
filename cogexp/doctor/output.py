"""Output that is broken or weak, once no experiment has found a fault in the file."""

import math
from dataclasses import replace

from cogexp.data.bundled import RTS_TOOLS
from cogexp.doctor import damage
from cogexp.doctor.damage import DAMAGED_KLD, main_bits
from cogexp.doctor.examined_file import ExaminedFile
from cogexp.doctor.findings import Cause, Finding, quote, some
from cogexp.doctor.structure import GET_AGAIN
from cogexp.doctor.talk import EMPTY, OPENINGS, ORDERS, QUESTIONS, defect
from cogexp.evaluate.cases import Case, Expected, schemas_of
from cogexp.evaluate.tool_calls.calls import Call, CallFormat
from cogexp.evaluate.tool_calls.formats import call_grammar
from cogexp.evaluate.tool_calls.verdicts import Verdict, judge
from cogexp.runtime.llama import probe
from cogexp.runtime.llama.header import bits_per_weight
from cogexp.runtime.llama.jobs import Reply, Sampling

# In bits a byte on the bundled text, where GPT-2 and SmolLM2-135M need about 0.9.
_POOR, _GARBLED = 1.2, 1.8
_FEW_BITS = 4
_SETTLE = "--reference with the original model, or with a better GGUF of it, would settle why."
_LIKE_REFERENCE = "The reference predicts much the same, so look at the model, not at this file."

_FORMAT = CallFormat("tool", "args")  # as the game's prompt asks
_GREEDY = Sampling(max_tokens=64)
_TEMPERATURE = 0.7


def writes(examined: ExaminedFile) -> None:
    reading = examined.reading
    if examined.is_task_model:
        examined.observe("plain text", "none: it is a task model")
        return
    examined.observe("loss", f"{reading.loss:.2f} ({reading.bits_per_byte:.2f} bits a byte)")
    examined.observe("plain text", quote(reading.continuations[-1].text, 28))


def chats(examined: ExaminedFile) -> None:
    chat = examined.chat
    if talk := examined.talk:
        examined.observe("chat", talk.summary())
        examined.observe("first reply", quote(examined.replies[0].text, 28))
    if prompt := (chat and chat.own) or examined.settings.prompt:
        [reply] = examined.run("answering --prompt", probe.reply, [prompt], Sampling(64))
        no_room = reply.stop == probe.NO_ROOM
        examined.observe("your prompt", "too long to answer" if no_room else quote(reply.text, 200))


def garbled(examined: ExaminedFile) -> Finding | None:
    reading, talk = examined.reading, examined.talk
    if talk and (talk.convinces or talk.ended == len(QUESTIONS)) and math.isfinite(reading.loss):
        return None  # training on one task can cost a model its prose
    guessing = math.log(examined.facts.vocabulary)
    if examined.is_large:
        broken = not reading.bits_per_byte <= _GARBLED
    else:  # a small model may know another kind of text, so a high loss alone shows nothing
        limit = (0.8 if talk and not talk.real else 0.97) * guessing
        broken = not reading.loss <= limit and all(map(defect, reading.continuations))
    symptom = (
        f"Its loss on a plain English text is {reading.loss:.2f}, or {reading.bits_per_byte:.2f} "
        f"bits a byte (guessing gives a loss of {guessing:.2f}), and it continues "
        f"{quote(OPENINGS[-1])} with {quote(reading.continuations[-1].text)}."
    )
    if not math.isfinite(reading.loss):
        symptom = "Its logits are not numbers, although all its tensors are finite."
    if broken and (zeros := damage.blank(examined.shards)):
        evidence = f"These tensors hold only zeros: {some(list(map(quote, zeros)))}. {symptom}"
        return Finding(Cause.BAD_TENSORS, evidence, GET_AGAIN)
    compared = examined.sound_header is not None and examined.divergence.kld <= DAMAGED_KLD
    poor = broken or (examined.is_large and reading.bits_per_byte > _POOR)
    if poor and not compared and main_bits(examined.shards) < _FEW_BITS:
        return Finding(
            Cause.QUANTIZATION_DAMAGE,
            f"Likely, since no other cause showed: it holds {bits_per_weight(examined.shards):.2f} "
            f"bits a weight, and much of it is in types of under {_FEW_BITS} bits. {symptom}",
            "--reference with the original model would prove it, and find a level that holds up.",
            likely=True,
        )
    if not broken or (_all_empty(examined) and _is_silent(examined)):
        return None
    return Finding(Cause.GARBLED_OUTPUT, symptom, _LIKE_REFERENCE if compared else _SETTLE)


def empty(examined: ExaminedFile) -> Finding | None:
    if not _all_empty(examined):
        return None
    replies = examined.replies or examined.reading.continuations
    end = next((reply.end_token for reply in replies if reply.end_token is not None), None)
    how = (
        "are white space" if end is None else f"stop at once, at {quote(examined.facts.ends[end])}"
    )
    evidence = f"All {len(replies)} replies {how}."
    if examined.chat:
        plain = quote(examined.reading.continuations[-1].text)
        evidence += f" No known chat format does better. With no template it writes {plain}."
    return Finding(
        Cause.EMPTY_OUTPUT, evidence, _LIKE_REFERENCE if examined.sound_header else _SETTLE
    )


def _is_silent(examined: ExaminedFile) -> bool:
    return all(defect(reply) == EMPTY for reply in examined.reading.continuations)


def _all_empty(examined: ExaminedFile) -> bool:
    if examined.chat:
        return all(defect(reply) == EMPTY for reply in examined.replies)
    # A small model may well take an unknown opening for a whole text.
    return _is_silent(examined) and (
        examined.is_large or examined.reading.loss > math.log(examined.facts.vocabulary)
    )


def calls_tools(examined: ExaminedFile) -> Finding | None:
    chat = examined.chat
    if chat is None or examined.is_task_model:  # which knows no tools but its own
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
    if (talk := examined.talk) and talk.real < len(talk.replies) / 2:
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
