"""Diagnoses as text for a terminal."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from cogexp import console
from cogexp.doctor.findings import Diagnosis, Finding

_WIDTH = 100


def show(diagnoses: Sequence[Diagnosis]) -> str:
    """A column for each file, so that one that fails stands next to one that works."""
    names = [Path(diagnosis.file).name for diagnosis in diagnoses]
    if len(set(names)) < len(names) or not all(names):
        names = [diagnosis.file for diagnosis in diagnoses]
    names = [" ".join(name.splitlines()) for name in names]
    fullest_first = sorted(diagnoses, key=lambda diagnosis: -len(diagnosis.observations))
    steps = dict.fromkeys(step for diagnosis in fullest_first for step in diagnosis.observations)
    rows = [[step, *(each.observations.get(step, "-") for each in diagnoses)] for step in steps]
    rows.append(["verdict", *map(_verdict, diagnoses)])
    parts = [console.table(["", *names], rows, left=len(names) + 1)]
    parts += [
        _paragraph(name, finding)
        for name, diagnosis in zip(names, diagnoses, strict=True)
        for finding in diagnosis.findings
    ]
    return console.printable("\n\n".join(parts))


def _verdict(diagnosis: Diagnosis) -> str:
    return "healthy" if diagnosis.healthy else _title(diagnosis.findings[0])


def _title(finding: Finding) -> str:
    marks = ["a note"] * (not finding.fault) + ["likely"] * finding.likely
    return finding.cause + (f" ({', '.join(marks)})" if marks else "")


def _paragraph(name: str, finding: Finding) -> str:
    lines = [f"{name}: {_title(finding)}"]
    for label, text in (("Evidence:", finding.evidence), ("Remedy:", finding.remedy)):
        first = f"  {label:<10}"
        lines += textwrap.wrap(
            text,
            _WIDTH,
            initial_indent=first,
            subsequent_indent=" " * len(first),
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines)
