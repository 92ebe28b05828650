"""Writing a repaired copy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cogexp.core.errors import ConfigError
from cogexp.doctor.examine import examine, opened
from cogexp.doctor.examined_file import Settings
from cogexp.doctor.findings import Diagnosis, Finding
from cogexp.doctor.reference import Reference
from cogexp.doctor.structure import read_structure
from cogexp.runtime.llama.rewrite import write_copy

_MOST_ROUNDS = 6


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
