"""Writing a repaired copy."""

from pathlib import Path
from typing import Any

from cogexp.doctor.examine import examine, opened
from cogexp.doctor.findings import Diagnosis, Finding
from cogexp.doctor.patient import Settings
from cogexp.doctor.reference import Reference
from cogexp.doctor.rewrite import write_copy
from cogexp.doctor.structure import read_structure
from cogexp.errors import CogexpError, ConfigError

_MOST_ROUNDS = 6


def check_target(target: Path) -> None:
    """Nothing is ever overwritten, so no link or second name can lead back to the original."""
    if target.exists() or target.is_symlink():
        raise ConfigError(f"--fix {target}: that exists already. Name a new file.")


def fix(
    diagnosis: Diagnosis,
    target: Path,
    reference: str | Path | Reference | None = None,
    settings: Settings | None = None,
) -> tuple[list[Finding], Diagnosis]:
    """Write the copy. Gives the findings that it repairs, and the copy's own diagnosis.

    One fault hides those behind it, so this goes on for as long as the copy shows a new one.
    """
    check_target(target)
    shards = read_structure(Path(diagnosis.file).expanduser())
    if isinstance(shards, Finding) or not diagnosis.repair:
        raise CogexpError(f"{diagnosis.file} has no fault that other metadata would repair.")
    changes: dict[str, Any] = {}
    repaired: list[Finding] = []
    with opened(reference) as sound:
        for _ in range(_MOST_ROUNDS):
            if changes | diagnosis.repair == changes:
                break
            changes |= diagnosis.repair
            repaired += [finding for finding in diagnosis.findings if finding.repair]
            write_copy(shards, changes, target)
            diagnosis = examine(target, sound, settings)
    return repaired, diagnosis
