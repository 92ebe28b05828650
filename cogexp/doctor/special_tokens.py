"""Faults of the tokens that open and end a text."""

import re
from collections import Counter
from itertools import takewhile

from gguf import TokenType

from cogexp.doctor.examined_file import REPLY_TOKENS, TEMPLATE, Chat, ExaminedFile, is_tag
from cogexp.doctor.findings import Cause, Changes, Finding, quote
from cogexp.doctor.talk import OPENINGS, QUESTIONS, Talk
from cogexp.runtime.llama import probe
from cogexp.runtime.llama.header import TOKEN_KEYS, impossible_values
from cogexp.runtime.llama.jobs import Sampling

EOS, ADD_BOS, ADD_EOS = (
    f"tokenizer.ggml.{name}" for name in ("eos_token_id", "add_bos_token", "add_eos_token")
)
_END_KEYS = (EOS, "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
_MAJORITY = len(QUESTIONS) // 2 + 1
_WRITES_BOS = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}|(?<=[\s{])bos_token\s*[+~]")


def ids_exist(examined: ExaminedFile) -> Finding | None:
    """llama.cpp puts its own guess in the place of an id that is out of range."""
    wrong = {key: x for key, x in impossible_values(examined.header).items() if key in TOKEN_KEYS}
    if not wrong:
        return None
    right = _right_end(examined)
    repair = {key: right for key in wrong if key in _END_KEYS and right is not None}
    remedy = f"It should be {_named(examined, right)}." if repair else "Export the model again."
    cause = Cause.WRONG_EOS if wrong.keys() & _END_KEYS else Cause.METADATA_MISMATCH
    return Finding(cause, f"{'; '.join(wrong.values())}.", remedy, repair=repair)


def stops_early(examined: ExaminedFile) -> Finding | None:
    """An end token that is an ordinary piece of text."""
    ends = examined.facts.ends
    ordinary = [token for token in ends if _is_ordinary(examined, token)]
    right = _right_end(examined)
    if not ordinary or right is None:
        return None
    token = ordinary[0]
    keys = [key for key in _END_KEYS if examined.metadata.get(key) in ordinary] or [EOS]
    repair = dict.fromkeys(keys, right)
    # Few replies hold a rare token, but a model goes on with a row of them.
    prompts = [*(examined.chat.questions if examined.chat else OPENINGS), ends[token] * 12]
    before = examined.run("looking for early stops", probe.reply, prompts, Sampling(REPLY_TOKENS))
    after = examined.ask(prompts, repair)
    evidence = f"{keys[0]} ends every text at token {token}, the ordinary {quote(ends[token])}."
    if after is None:
        return Finding(Cause.WRONG_EOS, evidence, "Export the model again.")
    pairs = list(zip(before, after, strict=True))
    cut, whole = next((pair for pair in pairs if pair[0].end_token == token), pairs[0])
    if cut.end_token == token:
        evidence += f" A reply stops there, after {quote(cut.text)}."
    remedy = f"With {_named(examined, right)} in its place, the reply is {quote(whole.text, 90)}."
    return Finding(Cause.WRONG_EOS, evidence, remedy, repair=repair)


def ends_the_prompt(examined: ExaminedFile) -> Finding | None:
    """add_eos_token closes each prompt, so that the model starts on a text of its own."""
    if examined.metadata.get(ADD_EOS) is not True:
        return None
    prompts = examined.chat.questions if examined.chat else list(OPENINGS)
    before = examined.run("writing after EOS", probe.reply, prompts, Sampling(REPLY_TOKENS))
    after = examined.ask(prompts, {ADD_EOS: False})
    pairs = zip(before, after or before, strict=True)
    changed = next((pair for pair in pairs if pair[0].text != pair[1].text), None)
    if changed is None:
        return None
    return Finding(
        Cause.WRONG_EOS,
        f"{ADD_EOS} is true, so every prompt ends in {quote(examined.facts.eos_text)}. "
        f"The model then writes {quote(changed[0].text)}.",
        f"With it false, the same prompt gets {quote(changed[1].text)}.",
        repair={ADD_EOS: False},
    )


def never_stops(examined: ExaminedFile) -> Finding | None:
    """The model ends its turn with a token at which llama.cpp does not stop."""
    chat = examined.chat
    if chat is None:
        return None
    closer = _closer(examined)
    if closer is not None and examined.tokens[closer] in examined.metadata[TEMPLATE]:
        candidates = {closer}
    else:  # the template ends a turn with eos_token, so it cannot tell which token that should be
        kinds = enumerate(examined.token_types)
        candidates = {token for token, kind in kinds if kind == TokenType.CONTROL}
    firsts = [
        next((t for t in reply.tokens if t in candidates), None) for reply in examined.replies
    ]
    for token, count in Counter(first for first in firsts if first is not None).most_common(1):
        after = examined.ask(chat.questions, {EOS: token})
        talk = Talk(chat.questions, after or examined.replies)
        if after and talk.ended >= count >= 2 and talk.real >= _MAJORITY:
            sample = examined.replies[firsts.index(token)].text
            around = sample[max(sample.find(examined.tokens[token]) - 30, 0) :]
            return Finding(
                Cause.WRONG_EOS,
                f"{count} of {len(QUESTIONS)} replies run on past {_named(examined, token)}, as in "
                f"{quote(around, 80)}. {EOS} is {_named(examined, examined.facts.eos)}.",
                f"With {EOS} set to {token}, they stop there: {talk.best()}.",
                repair={EOS: token},
            )
    return None


def stops_by_luck(examined: ExaminedFile) -> Finding | None:
    """llama.cpp knows some end tokens by their spelling. Other programs go by the metadata."""
    closer = _closer(examined)
    stopped = sum(reply.end_token == closer for reply in examined.replies)
    if closer is None or not stopped or closer in map(examined.metadata.get, _END_KEYS):
        return None
    return Finding(
        Cause.WRONG_EOS,
        f"Turns end at {_named(examined, closer)}, but {EOS} is "
        f"{_named(examined, examined.facts.eos)}. This llama.cpp stops at both, as {stopped} "
        "replies did. A program that goes by the key alone would run on.",
        f"If replies run on there, add {quote(examined.tokens[closer])} to its stop words, or set "
        f"{EOS} to {closer}.",
        fault=False,
        repair={EOS: closer},
    )


def one_bos(examined: ExaminedFile) -> Finding | None:
    chat, facts = examined.chat, examined.facts
    if chat is None or not facts.bos_text:
        return None
    written = _leading_bos(examined, chat)
    if written + facts.adds_bos < 2:
        return None
    sampling = Sampling(REPLY_TOKENS)
    doubled = examined.run(
        "chatting with two BOS", probe.reply, chat.questions, sampling, None, True
    )
    twice = Talk(chat.questions, doubled)
    bos = quote(facts.bos_text)
    sources = f"the template writes {written}" + (
        f", and {ADD_BOS} adds 1" if facts.adds_bos else ""
    )
    evidence = (
        f"A prompt starts with {written + facts.adds_bos} of the BOS token {bos}: {sources}. "
        f"That way {twice.summary()}: {twice.worst()}."
    )
    repair, single = _single_bos(examined, chat)
    if single is None:
        return Finding(Cause.DOUBLE_BOS, evidence, f"Take the leading {bos} out of the template.")
    what = " and ".join(
        "the template's BOS taken out" if key == TEMPLATE else f"{key} false" for key in repair
    )
    remedy = f"With {what}, it starts with one, and {single.summary()}: {single.best()}."
    # Llama 3, Gemma and Mistral all ship this way, and llama-server drops one of the two.
    # That is wrong where the token opens each turn, since the template's is then no spare.
    usual = written == 1 and chat.questions[0].count(facts.bos_text) == 1
    if usual and twice.real > single.real - 2:
        evidence += " llama-server drops the spare one; a program that tokenizes by itself may not."
        return Finding(Cause.DOUBLE_BOS, evidence, remedy, fault=False, repair=repair)
    return Finding(Cause.DOUBLE_BOS, evidence, remedy, repair=repair)


def _single_bos(examined: ExaminedFile, chat: Chat) -> tuple[Changes, Talk | None]:
    """The smallest change that leaves one BOS, and the replies with it."""
    template, facts = examined.metadata[TEMPLATE], examined.facts
    shorter = _WRITES_BOS.sub("", template, count=1)
    if shorter == template:
        shorter = template.removeprefix(facts.bos_text)
    trimmed = examined.render(shorter, facts) if shorter != template else None
    for repair in ({TEMPLATE: shorter}, {ADD_BOS: False}, {TEMPLATE: shorter, ADD_BOS: False}):
        new = trimmed if TEMPLATE in repair else chat
        adds = facts.adds_bos and ADD_BOS not in repair
        if isinstance(new, Chat) and _leading_bos(examined, new) + adds == 1:
            replies = examined.ask(new.questions, {ADD_BOS: adds})
            return repair, Talk(new.questions, replies) if replies else None
    return {}, None


def _leading_bos(examined: ExaminedFile, chat: Chat) -> int:
    *pieces, _ = chat.questions[0].split(examined.facts.bos_text)
    return len(list(takewhile(lambda piece: not piece, pieces)))


def _closer(examined: ExaminedFile) -> int | None:
    """The special token with which the template ends an answer."""
    closing = examined.chat.closing.lstrip() if examined.chat else ""
    found = [text for text in examined.special if text and closing.startswith(text)]
    return examined.special[max(found, key=len)] if found else None


def _right_end(examined: ExaminedFile) -> int | None:
    facts = examined.facts
    named = [token for token, text in facts.ends.items() if re.search(r"(?i)end|eo[st]|/s", text)]
    sound = examined.sound_facts.eos if examined.sound_header else None
    candidates = [
        token for token in (sound, _closer(examined), *named, facts.bos) if token is not None
    ]
    return next((token for token in candidates if not _is_ordinary(examined, token)), None)


def _is_ordinary(examined: ExaminedFile, token: int) -> bool:
    kinds = examined.token_types[token : token + 1] or [TokenType.NORMAL]
    spelling = "".join(examined.tokens[token : token + 1])
    return kinds[0] == TokenType.BYTE or (kinds[0] == TokenType.NORMAL and not is_tag(spelling))


def _named(examined: ExaminedFile, token: int | None) -> str:
    if token is None:
        return "not set"
    return f"{quote(''.join(examined.tokens[token : token + 1]))} (token {token})"
