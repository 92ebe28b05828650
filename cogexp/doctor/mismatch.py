"""Comparing a file's tokenizer and metadata with the reference's."""

import math
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gguf import TokenType

from cogexp.doctor.examined_file import TEMPLATE, Chat, ExaminedFile, array
from cogexp.doctor.findings import Cause, Changes, Finding, quote, some
from cogexp.doctor.talk import TEXT
from cogexp.making.export.splitting import AWKWARD, differs_in_space_only, parting, real_ids
from cogexp.runtime.llama import probe
from cogexp.runtime.llama.header import Array, Header

Split = list[tuple[int, str]]

_TEXTS = [unicodedata.normalize("NFC", text) for text in (*AWKWARD, TEXT)]
_NO_EFFECT = 1e-7  # KL divergence; the same arithmetic twice gives exactly 0
_EXPORT = "Export the model again from the reference."
_MOST_TOKENS_TRIED = 50
_TOKENIZER = "tokenizer.ggml."
# These concern the ends of a text, not how it splits.
_MARKING = ("_token_id", "add_bos_token", "add_eos_token", "add_sep_token")


def same_model(examined: ExaminedFile) -> Finding | None:
    reference = examined.reference
    if reference is None or reference.shards is None:
        return None
    if examined.sound_header:
        examined.sound_facts  # noqa: B018  (a reference that does not load must not pass for a fault)
        return None
    theirs = sum(shard.parameters for shard in reference.shards)
    return Finding(
        Cause.METADATA_MISMATCH,
        f"The reference is another model, so nothing was compared: it is "
        f"{quote(reference.shards[0].architecture)} with {theirs:,} weights, and this file is "
        f"{quote(examined.header.architecture)} with {examined.parameters:,}.",
        "Give --reference the model that this file was made from.",
        fault=False,
    )


def same_tokens(examined: ExaminedFile) -> Finding | None:
    if examined.reference and examined.reference.shards is None:
        return _against_tokenizer(examined)
    sound = examined.sound_header
    if sound is None:
        return None
    changes = tokenizer_changes(examined.header, sound)
    examined.observe("tokenizer", "as the reference's")
    if not changes:
        return None
    texts = _TEXTS + _telling_texts(examined)
    wanted = examined.in_child("tokenizing with the reference", probe.split, examined.sound, texts)
    evidence = _first_difference(texts, examined.run("tokenizing", probe.split, texts), wanted)
    if evidence is None:
        return None
    examined.observe("tokenizer", "differs")
    for trial in trials_of(changes):
        tokens = trial.get("tokenizer.ggml.tokens")
        if isinstance(tokens, Array) and len(tokens) != examined.facts.vocabulary:
            continue  # they would no longer fit the embeddings
        subject = examined.changed(trial, weights=False)
        if examined.attempt("tokenizing anew", probe.split, subject, texts) == wanted:
            return Finding(
                Cause.TOKENIZER_MISMATCH,
                f"{evidence} {describe(examined.header, trial)}.",
                f"With the reference's values, all {len(texts)} test texts split alike.",
                repair=trial,
            )
    evidence = f"{evidence} {describe(examined.header, changes)}."
    return Finding(Cause.TOKENIZER_MISMATCH, evidence, _EXPORT)


def _telling_texts(examined: ExaminedFile) -> list[str]:
    """The text of the tokens and merges on which the headers disagree: few others would show it."""
    assert examined.sound_header is not None
    tokens, kinds, merges = (
        array(examined.sound_header, f"tokenizer.ggml.{name}")
        for name in ("tokens", "token_type", "merges")
    )
    ours = zip(examined.tokens, examined.token_types, strict=False)
    theirs = zip(tokens, kinds, strict=False)
    texts = [
        b[0] for a, b in zip(ours, theirs, strict=False) if a != b and b[1] != TokenType.UNUSED
    ]
    kept = set(array(examined.header, "tokenizer.ggml.merges"))
    lost = [merge.replace(" ", "") for merge in merges if merge not in kept]
    spaces = str.maketrans("Ġ▁Ċ", "  \n")
    return [text.translate(spaces) for part in (texts, lost) for text in part[:_MOST_TOKENS_TRIED]]


def _against_tokenizer(examined: ExaminedFile) -> Finding | None:
    assert examined.reference is not None
    tokenizer = examined.reference.tokenizer
    found = examined.run("tokenizing", probe.split, _TEXTS)
    real = real_ids(tokenizer, _TEXTS)
    wanted = [[(token, tokenizer.decode([token])) for token in ids] for ids in real]
    evidence = _first_difference(_TEXTS, found, wanted)
    ours = [[token for token, _ in split] for split in found]
    if evidence and differs_in_space_only(tokenizer, _TEXTS, ours):
        evidence = None  # no GGUF of this tokenizer would do better
    examined.observe("tokenizer", "differs" if evidence else "as the reference's")
    return Finding(Cause.TOKENIZER_MISMATCH, evidence, _EXPORT) if evidence else None


def _first_difference(texts: list[str], found: list[Split], wanted: list[Split]) -> str | None:
    for text, ours, theirs in zip(texts, found, wanted, strict=True):
        ids = [[token for token, _ in split] for split in (ours, theirs)]
        if ids[0] == ids[1]:
            continue
        at = parting(*ids)
        shown = [[piece for _, piece in split[at : at + 3]] for split in (ours, theirs)]
        a, b = shown if shown[0] != shown[1] else [side[at : at + 3] for side in ids]
        return f"{quote(text)} splits differently: {a} here, and {b} in the reference."
    return None


def same_network(examined: ExaminedFile) -> Finding | None:
    sound = examined.sound_header
    if sound is None:
        return None
    changes = model_changes(examined.header, sound)
    # Converters differ in which defaults they spell out, so a key that one side lacks counts
    # only if giving it to that side changes its predictions.
    extra = {key: examined.metadata[key] for key, value in changes.items() if value is None}
    lacking = {key: value for key, value in changes.items() if key not in examined.metadata}
    for side, keys in ((examined.sound, extra), (examined.subject, lacking)):
        if keys and not _matters(examined, side, keys):
            changes = {key: value for key, value in changes.items() if key not in keys}
    if not changes:
        return None
    before = examined.divergence.kld
    subject = examined.changed(changes)
    after = examined.attempt("comparing it anew", probe.diverge, subject, examined.sound, TEXT)
    evidence = f"{describe(examined.header, changes)}."
    if after is None:
        remedy = f"It does not run with the reference's values. {_EXPORT}"
        return Finding(Cause.METADATA_MISMATCH, evidence, remedy)
    remedy = (
        f"With the reference's values, its KL divergence from the reference goes from {before:.3f} "
        f"to {after.kld:.3f} on a short text."
    )
    return Finding(Cause.METADATA_MISMATCH, evidence, remedy, repair=changes)


def _matters(examined: ExaminedFile, side: probe.Subject, keys: Changes) -> bool:
    if any(isinstance(value, Array) or len(str(value)) > 30 for value in keys.values()):
        return True  # llama.cpp cannot override these
    with_keys = replace(side, overrides=keys)
    effect = examined.attempt(
        "trying keys that one file lacks", probe.diverge, with_keys, side, TEXT
    )
    return effect is None or effect.kld > _NO_EFFECT


def same_chat(examined: ExaminedFile) -> Finding | None:
    """What is left once the chat itself has shown no fault: the ends of a text, and the prompt."""
    sound = examined.sound_header
    if sound is None:
        return None
    ours, theirs, chat = examined.facts, examined.sound_facts, examined.chat
    # Some converters name the end of a turn as EOS, and others the end of a text.
    ends_turn = bool(chat and ours.eos_text and ours.eos_text in chat.closing)
    differs = {
        "eos_token_id": ours.eos != theirs.eos and not (ends_turn and ours.ends == theirs.ends),
        "bos_token_id": ours.bos != theirs.bos and ours.adds_bos,
        "add_bos_token": ours.adds_bos != theirs.adds_bos,
    }
    keys = [f"tokenizer.ggml.{name}" for name, does in differs.items() if does]
    changes = changes_in(keys, examined.header, sound)
    evidence = describe(examined.header, changes)
    prompts = chat.questions if chat else [TEXT[:40]]
    template = sound.metadata.get(TEMPLATE)
    if not changes and isinstance(template, str) and template != examined.metadata.get(TEMPLATE):
        due = examined.render(template, theirs)
        if isinstance(due, Chat) and due.questions != prompts:
            changes, written = {TEMPLATE: template}, quote(prompts[0], 90) if chat else "nothing"
            evidence = (
                f"{TEMPLATE} writes {written}, and the reference's {quote(due.questions[0], 90)}"
            )
            prompts = due.questions
    if not changes:
        return None
    replies = examined.ask(prompts[:1], {key: changes[key] for key in changes.keys() - {TEMPLATE}})
    if replies is None:
        return Finding(Cause.METADATA_MISMATCH, f"{evidence}.", _EXPORT)
    remedy = f"With the reference's values it writes {quote(replies[0].text)}."
    return Finding(Cause.METADATA_MISMATCH, f"{evidence}.", remedy, repair=changes)


def trials_of(changes: Changes, most_alone: int | None = None) -> list[Changes]:
    """Each change alone, then all together, so that a repair changes no more than it must."""
    alone: list[Changes] = [{key: value} for key, value in changes.items()]
    return alone[:most_alone] + ([changes] if len(changes) > 1 else [])


def model_changes(header: Header, sound: Header) -> dict[str, Any]:
    """In the keys that describe the network."""
    prefix = f"{sound.architecture}."
    keys = [key for key in sound.metadata | header.metadata if key.startswith(prefix)]
    return changes_in(["general.architecture", *keys], header, sound)


def tokenizer_changes(header: Header, sound: Header) -> dict[str, Any]:
    """In the keys that decide how text splits."""
    keys = [key for key in sound.metadata | header.metadata if key.startswith(_TOKENIZER)]
    return changes_in([key for key in keys if not key.endswith(_MARKING)], header, sound)


def changes_in(keys: Iterable[str], header: Header, sound: Header) -> dict[str, Any]:
    theirs = {key: sound.metadata.get(key) for key in keys}
    return {key: new for key, new in theirs.items() if not _same(header.metadata.get(key), new)}


def describe(header: Header, changes: Changes) -> str:
    return some([_difference(key, header.metadata.get(key), new) for key, new in changes.items()])


def _difference(key: str, ours: Any, theirs: Any) -> str:
    name = key if key.isprintable() and len(key) < 80 else quote(key)
    if _show(ours) == _show(theirs):
        return f"{name} differs from the reference's"
    return f"{name} is {_show(ours)} ({_show(theirs)} in the reference)"


def _show(value: Any) -> str:
    if isinstance(value, Array):
        return f"a list of {len(value):,}"
    if isinstance(value, str):
        return quote(value, 40)
    if isinstance(value, float):
        return f"{value:.8g}"
    return "absent" if value is None else str(value).lower()


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Array) and isinstance(theirs, Array):
        return (ours.kind == theirs.kind and ours.raw() == theirs.raw()) or (
            ours.read() == theirs.read()
        )
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-6)
    return type(ours) is type(theirs) and ours == theirs
