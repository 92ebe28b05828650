"""Faults that keep llama.cpp from loading a file or decoding with it."""

import math
import re
from dataclasses import replace

from cogexp.core.errors import LlamaError
from cogexp.doctor.examined_file import ExaminedFile, StepFailed
from cogexp.doctor.findings import Cause, Finding, quote, some
from cogexp.doctor.mismatch import describe, model_changes, tokenizer_changes, trials_of
from cogexp.doctor.structure import GET_AGAIN
from cogexp.doctor.talk import TEXT
from cogexp.runtime.llama import probe
from cogexp.runtime.llama.child import Crash, DecodeError, LoadError, TimedOut
from cogexp.runtime.llama.jobs import Runtime, Sampling, llama_version

_NEWER = (
    "Run it in a newer llama.cpp. If the name is misspelt, --reference with the original model "
    "finds the right one."
)
_CONVERT = "Export the model again, or let --reference with the original model supply the values."
# What llama.cpp says when it refuses a file, and what that means. The first match counts.
_REFUSALS = (
    (r"unknown (model architecture|pre-tokenizer|tokenizer)", Cause.UNSUPPORTED, _NEWER),
    (r"unsupported model architecture|invalid ggml type", Cause.UNSUPPORTED, _NEWER),
    (r"split", Cause.MISSING_SHARD, "Download all the shards again, from one source."),
    (r"tensor", Cause.BAD_TENSORS, "Export the model again from its original weights."),
    (r"alloc|memory|buffer", Cause.CRASH, "Free some memory, or use a smaller level."),
    (r"vocabulary", Cause.TOKENIZER_MISMATCH, _CONVERT),
    (r"hyperparameters|key", Cause.METADATA_MISMATCH, _CONVERT),
    (r"", Cause.UNSUPPORTED, "Try a newer llama.cpp, or export the model again."),
)
# Changed one at a time after a failure, each with its name in the programs that people use.
_SETTINGS = {
    "context": "a context of {} tokens (n_ctx, or -c)",
    "batch": "a batch of {} tokens (n_batch, or -b)",
    "gpu_layers": "{} layers on the GPU (n_gpu_layers, or -ngl)",
    "flash_attention": "flash attention set to {} (flash_attn, or -fa)",
    "threads": "{} thread (n_threads, or -t)",
}
_REPLY_TOKENS = 128
_SMALLEST_CONTEXT = 256  # llama.cpp rounds every context up to a multiple of this
_SMALLEST_TOY_CONTEXT = 32
_KEYS_TRIED_ALONE = 4


def loads(examined: ExaminedFile) -> Finding | None:
    try:
        examined.facts  # noqa: B018
    except StepFailed as failed:
        error = failed.error
        if isinstance(error, TimedOut):
            raise
        examined.observe("loads", "no")
        if isinstance(error, LoadError):
            cause, remedy = next(row[1:] for row in _REFUSALS if re.search(row[0], error.reason))
            reason = re.sub(r" +", " ", error.reason.removeprefix("error loading model: "))
            finding = Finding(cause, f"{llama_version()} refuses it: {reason}.", remedy)
        else:
            finding = Finding(Cause.CRASH, str(error), _CONVERT)
        return _cure_from_reference(examined, finding) or finding
    examined.observe("loads", "yes")
    return None


def _cure_from_reference(examined: ExaminedFile, finding: Finding) -> Finding | None:
    sound = examined.sound_header
    if sound is None:
        return None
    tokenizer = tokenizer_changes(examined.header, sound)
    changes = model_changes(examined.header, sound) | tokenizer
    for trial in trials_of(changes, _KEYS_TRIED_ALONE):
        if examined.attempt("loading it with other metadata", probe.load, examined.changed(trial)):
            cause = Cause.METADATA_MISMATCH
            if finding.cause == Cause.UNSUPPORTED:
                cause = finding.cause
            elif trial.keys() <= tokenizer.keys():
                cause = Cause.TOKENIZER_MISMATCH
            evidence = f"{describe(examined.header, trial)}. {finding.evidence}"
            return Finding(cause, evidence, "It loads with the reference's values.", repair=trial)
    return None


def finite_tensors(examined: ExaminedFile) -> Finding | None:
    bad = list(map(quote, examined.facts.not_finite))
    examined.observe("tensors", f"{len(bad)} not finite" if bad else "all finite")
    if not bad:
        return None
    return Finding(
        Cause.BAD_TENSORS,
        f"NaN or infinity is in {len(bad)} of {len(examined.tensors)} tensors: {some(bad, 8)}.",
        f"{GET_AGAIN} If they match, training diverged, or values overflowed F16: export as BF16.",
    )


def decodes(examined: ExaminedFile) -> Finding | None:
    """Replay the user's request, or an ordinary one where the file states a tiny context.

    The other experiments keep within their context, so they would never meet this failure.
    """
    settings, stated = examined.settings, examined.facts.context
    too_small = stated <= _SMALLEST_CONTEXT if examined.is_large else stated < _SMALLEST_TOY_CONTEXT
    if not (too_small or settings.prompt or settings.context or settings.batch):
        return None
    text = (examined.chat and examined.chat.own) or settings.prompt or TEXT
    [tokens] = examined.run("tokenizing the request", probe.split, [text])
    needed = len(tokens) + 1 + _REPLY_TOKENS
    enough = max(1 << (needed - 1).bit_length(), 2 * _SMALLEST_CONTEXT)
    # With no --context: the file's own, as llama.cpp takes it, but no more than the request needs.
    context = settings.context or min(max(stated, 1), enough)
    runtime = {"context": context, "batch": settings.batch or Runtime.batch, "sequences": 1}
    try:
        examined.run("decoding a request", probe.hold, text, _REPLY_TOKENS, **runtime)
    except StepFailed as failed:
        finding = failure(examined, failed, enough)
        key = f"{examined.header.architecture}.context_length"
        evidence = (
            f"{finding.evidence} The request was {len(tokens)} tokens and {_REPLY_TOKENS} for the "
            f"reply, with a context of {context} and a batch of {runtime['batch']}; "
            f"{key} is {stated}."
        )
        finding = replace(finding, evidence=evidence)
        if too_small:
            return _raise_context(examined, finding, key)
        if needed > stated:
            remedy = f"Shorten the request: the model was trained on {stated} tokens at most."
            return replace(
                finding, remedy=f"{remedy} {finding.remedy.removesuffix(GET_AGAIN)}".strip()
            )
        return finding
    examined.observe("request", f"{needed} tokens decoded")
    return None


def _raise_context(examined: ExaminedFile, finding: Finding, key: str) -> Finding:
    """Offer to state a longer context, if the model reads as well with it as it did without."""
    sound = examined.sound_header
    longer = examined.sound_facts.context if sound else 0
    repair = {key: longer if longer > examined.facts.context else Runtime.context}
    arguments = (TEXT, (), Sampling())
    reading = examined.attempt("reading on", probe.read, examined.changed(repair), *arguments)
    # A small model's loss swings too much from one passage to the next to be held to its own.
    limit = (
        examined.reading.loss + 0.5 if examined.is_large else math.log(examined.facts.vocabulary)
    )
    if reading is None or not reading.loss <= limit:
        return finding
    remedy = (
        f"{finding.remedy} With {key} set to {repair[key]}, its loss on a longer text is "
        f"{reading.loss:.2f}, so it reads well past what it states."
    )
    return replace(finding, remedy=remedy, repair=repair)


def failure(examined: ExaminedFile, failed: StepFailed, context: int | None = None) -> Finding:
    """Name a step's failure, and look for one setting that cures it."""
    error, runtime = failed.error, failed.runtime
    if isinstance(error, TimedOut):
        return timeout(examined, error)
    trials = {
        "context": context or (2 * runtime.context if isinstance(error, DecodeError) else 512),
        "batch": 32,
        "gpu_layers": 0,
        "flash_attention": False,
        "threads": 1,
    }
    trials = {name: value for name, value in trials.items() if getattr(runtime, name) != value}
    tried = [_SETTINGS[name].format(value) for name, value in trials.items()]
    remedy = f"None of these cures it: {'; '.join(tried)}. {GET_AGAIN}"
    for words, (name, value) in zip(tried, trials.items(), strict=True):
        try:
            failed.retry(replace(runtime, **{name: value}))  # type: ignore[arg-type]
        except LlamaError as again:
            examined.diagnosis.log.append(str(again))
        else:
            remedy = f"It runs with {words}."
            break
    if isinstance(error, DecodeError):
        logged = re.findall(r"decode: (.*)", error.log)
        reason = error.reason + (f" ({logged[-1]})" if error.code == 1 and logged else "")
        return Finding(Cause.DECODE_ERROR, f"llama_decode returned {error.code}: {reason}.", remedy)
    return Finding(
        Cause.CRASH if isinstance(error, Crash) else Cause.DECODE_ERROR, str(error), remedy
    )


def timeout(examined: ExaminedFile, error: TimedOut) -> Finding:
    lines = error.log.strip().splitlines()
    last = f" The last line of its log: {quote(lines[-1], 100)}." if lines else ""
    return Finding(
        Cause.TIMEOUT,
        f"{error}{last}",
        f"Run again with --timeout {max(4 * examined.timeout, 60):g}. If the machine is busy, or "
        "the file is larger than the free memory, fewer --threads or a smaller level may do more.",
    )
