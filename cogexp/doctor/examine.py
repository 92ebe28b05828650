"""The examination: the checks in their order. A new diagnosis is one function in CHECKS."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cogexp import console
from cogexp.doctor import ability, damage, loading, mismatch, output, special_tokens, templates
from cogexp.doctor.collapse import collapsed, held_out_damage
from cogexp.doctor.examined_file import ExaminedFile, Settings, StepFailed
from cogexp.doctor.findings import Diagnosis, Finding, quote
from cogexp.doctor.reference import Reference
from cogexp.doctor.structure import read_structure
from cogexp.llama.failures import TimedOut
from cogexp.llama.header import bits_per_weight
from cogexp.results import QuantResult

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
    ability.calls_tools,
)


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
