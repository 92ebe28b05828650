"""The checks in their order, for any file or a run's collapsed level, and a repaired copy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cogexp.core import console
from cogexp.core.errors import ConfigError
from cogexp.core.metrics import METRICS, Metric
from cogexp.core.results import QuantResult
from cogexp.doctor import damage, loading, mismatch, output, special_tokens, templates
from cogexp.doctor.examined_file import ExaminedFile, Settings, StepFailed
from cogexp.doctor.findings import Cause, Diagnosis, Finding, quote
from cogexp.doctor.reference import Reference
from cogexp.doctor.structure import read_structure
from cogexp.runtime.llama.child import TimedOut
from cogexp.runtime.llama.header import bits_per_weight
from cogexp.runtime.llama.rewrite import write_copy

_LEAST_ACCURACY_LOST = 0.2

__all__ = ["Settings", "collapsed", "examine", "explain_collapse", "opened"]

Check = Callable[[ExaminedFile], Finding | None]

# The first fault ends the examination, since whatever follows would only show its symptoms.
# So each check may take for granted that those above it have passed.
CHECKS: Sequence[Check] = (
    loading.loads,
    loading.finite_tensors,
    mismatch.same_model,
    loading.decodes,
    output.writes,
    mismatch.same_tokens,
    mismatch.same_network,
    damage.same_tensors,
    damage.same_predictions,
    output.chats,
    special_tokens.ids_exist,
    special_tokens.stops_early,
    special_tokens.ends_the_prompt,
    templates.template_renders,
    special_tokens.one_bos,
    special_tokens.never_stops,
    templates.template_present,
    templates.template_fits,
    special_tokens.stops_by_luck,
    mismatch.same_chat,
    output.garbled,
    output.empty,
    output.calls_tools,
)

_MOST_ROUNDS = 6


def collapsed(quant: QuantResult, reference: QuantResult) -> bool:
    """Whether a level has lost most of what the reference can do, and not merely some of it."""
    return bool(_losses(quant, reference))


def held_out_damage(
    quant: QuantResult, quants: Sequence[QuantResult], examined: ExaminedFile
) -> Finding:
    """The last check of a collapsed level: with all else ruled out, rounding did it."""
    reference, *levels = quants
    worst = damage.worst_tensors(damage.deviations(examined.shards, examined.sound_shards))
    evidence = (
        f"On the held-out examples, {' and '.join(_losses(quant, reference))}. Its tokenizer and "
        f"metadata equal {reference.level}'s, and its tensors are finite. {worst}"
    )
    holding = [level for level in levels if not collapsed(level, reference)]
    if not holding:
        remedy = (
            f"No quantized level of this run holds up. Use {reference.level}, or add a higher one."
        )
        return Finding(Cause.QUANTIZATION_DAMAGE, evidence, remedy)
    best = min(holding, key=lambda level: level.bytes)
    score = ""
    if (metric := _task_metric(reference)) and metric.of(best) is not None:
        score = f", with a {metric.title} of {metric.of(best):.0%}"
    elif best.eval_loss is not None:
        score = f", with a loss of {best.eval_loss:.2f}"
    remedy = f"{best.level} is the smallest level of this run that holds up{score}."
    return Finding(Cause.QUANTIZATION_DAMAGE, evidence, remedy)


def _losses(quant: QuantResult, reference: QuantResult) -> list[str]:
    found = []
    ours, theirs = quant.eval_loss, reference.eval_loss
    if theirs is not None and ours is None:
        found.append("its loss is not a number")
    elif theirs is not None and ours is not None and ours - theirs > damage.DAMAGED_KLD:
        found.append(f"its loss is {ours:.2f} ({reference.level}: {theirs:.2f})")
    elif quant.kld is not None and quant.kld > damage.DAMAGED_KLD:
        found.append(f"its KL divergence from {reference.level} is {quant.kld:.2f}")
    if (metric := _task_metric(reference)) and metric.of(quant) is not None:
        ours, theirs = metric.of(quant), metric.of(reference)
        if theirs - ours >= max(theirs / 2, _LEAST_ACCURACY_LOST):
            found.append(f"its {metric.title} is {ours:.0%} ({reference.level}: {theirs:.0%})")
    return found


def _task_metric(reference: QuantResult) -> Metric | None:
    return METRICS.get(next(iter(reference.scores), ""))


def examine(
    file: str | Path,
    reference: str | Path | Reference | None = None,
    settings: Settings | None = None,
) -> Diagnosis:
    """`reference` is a better GGUF of the same model, or the original's folder or hub id."""
    return _examine(file, reference, settings or Settings(), CHECKS)


def explain_collapse(
    file: Path,
    reference: Path,
    quant: QuantResult,
    quants: Sequence[QuantResult],
    threads: int | None = None,
) -> list[dict[str, Any]]:
    """Findings for a run's collapsed level. `quants` are all its results, the reference first.

    The held-out scores take the place of the doctor's own text and questions, which say little
    about a model's task.
    """
    checks = (
        loading.loads,
        loading.finite_tensors,
        mismatch.same_tokens,
        mismatch.same_network,
        damage.same_tensors,
        partial(held_out_damage, quant, quants),
    )
    diagnosis = _examine(file, reference, Settings(threads=threads), checks)
    return [finding.to_json() for finding in diagnosis.findings]


def _examine(
    file: str | Path,
    reference: str | Path | Reference | None,
    settings: Settings,
    checks: Sequence[Check],
) -> Diagnosis:
    diagnosis = Diagnosis(str(file))
    with opened(reference) as sound, TemporaryDirectory(prefix="cogexp-") as scratch:
        shards = read_structure(Path(file).expanduser())
        if isinstance(shards, Finding):
            diagnosis.findings.append(shards)
            return diagnosis
        examined = ExaminedFile(shards, settings, diagnosis, Path(scratch), sound)
        examined.observe("architecture", quote(examined.header.architecture, 28).strip("'"))
        examined.observe(
            "weights", f"{examined.parameters:,} at {bits_per_weight(shards):.2f} bits"
        )
        _run(examined, checks)
    diagnosis.findings.sort(key=lambda finding: not finding.fault)
    return diagnosis


def _run(examined: ExaminedFile, checks: Sequence[Check]) -> None:
    findings = examined.diagnosis.findings
    try:
        with console.progress(
            f"Examining {quote(examined.header.path.name)}", len(checks), "check"
        ) as bar:
            for check in checks:
                if finding := check(examined):
                    findings.append(finding)
                    if finding.fault:
                        return
                bar.update()
    except StepFailed as failed:
        findings.append(loading.failure(examined, failed))
    except TimedOut as error:
        findings.append(loading.timeout(examined, error))


@contextmanager
def opened(reference: str | Path | Reference | None) -> Iterator[Reference | None]:
    """Opening a reference once lets several files share its export."""
    if isinstance(reference, str | Path):
        with Reference(reference) as sound:
            yield sound
    else:
        yield reference


@dataclass(frozen=True)
class Repair:
    original: Diagnosis
    copy: Diagnosis | None  # None if other metadata would repair nothing: no file is written then
    keys: list[str]  # those that differ in the copy


def fix(
    file: str | Path,
    target: Path,
    reference: str | Path | Reference | None = None,
    settings: Settings | None = None,
) -> Repair:
    """One fault hides those behind it, so this goes on for as long as the copy shows a new one."""
    # Nothing is ever overwritten, so no link or second name can lead back to the original.
    if target.exists() or target.is_symlink():
        raise ConfigError(f"--fix {target}: that exists already. Name a new file.")
    changes: dict[str, Any] = {}
    with opened(reference) as sound:
        original = latest = examine(file, sound, settings)
        shards = read_structure(Path(file).expanduser())
        for _ in range(_MOST_ROUNDS):
            if isinstance(shards, Finding) or changes | latest.repair == changes:
                break
            changes |= latest.repair
            write_copy(shards, changes, target)
            latest = examine(target, sound, settings)
    return Repair(original, latest if changes else None, list(changes))
