"""What an examination yields, as values and as text for a terminal."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from cogexp.core import console

# Metadata keys and their new values. None removes a key.
Changes = Mapping[str, Any]

_WIDTH = 100


class Cause(StrEnum):
    """Scripts rely on these names."""

    MISSING_FILE = auto()
    NOT_GGUF = auto()
    TRUNCATED = auto()
    MISSING_SHARD = auto()
    NOT_A_LANGUAGE_MODEL = auto()
    UNSUPPORTED = auto()
    BAD_TENSORS = auto()
    DECODE_ERROR = auto()
    CRASH = auto()
    TIMEOUT = auto()
    NO_CHAT_TEMPLATE = auto()
    WRONG_CHAT_TEMPLATE = auto()
    DOUBLE_BOS = auto()
    WRONG_EOS = auto()
    TOKENIZER_MISMATCH = auto()
    METADATA_MISMATCH = auto()
    QUANTIZATION_DAMAGE = auto()
    GARBLED_OUTPUT = auto()
    EMPTY_OUTPUT = auto()
    WEAK_MODEL = auto()


@dataclass(frozen=True)
class Finding:
    cause: Cause
    evidence: str
    remedy: str
    fault: bool = True  # False for a note, which leaves the file healthy
    likely: bool = False  # the evidence points to this cause, but does not prove it
    repair: Changes = field(default_factory=dict)  # what --fix writes

    def to_json(self) -> dict[str, Any]:
        return {
            "cause": str(self.cause),
            "evidence": self.evidence,
            "remedy": self.remedy,
            "fault": self.fault,
            "likely": self.likely,
            "fixable": bool(self.repair),
        }


@dataclass
class Diagnosis:
    file: str
    findings: list[Finding] = field(default_factory=list)  # faults come before notes
    observations: dict[str, str] = field(default_factory=dict)  # what each step saw, in order
    log: list[str] = field(default_factory=list)  # llama.cpp's, from every step

    @property
    def healthy(self) -> bool:
        return not any(finding.fault for finding in self.findings)

    @property
    def repair(self) -> dict[str, Any]:
        return {key: value for found in self.findings for key, value in found.repair.items()}

    def to_json(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "healthy": self.healthy,
            "findings": [finding.to_json() for finding in self.findings],
            "observations": self.observations,
        }


def quote(text: str, longest: int = 60) -> str:
    """A model's or a file's text, on one line, with its control characters spelled out."""
    kept = text[:longest]
    while len(repr(kept)) > longest + 2:
        kept = kept[:-1]
    return repr(kept) + ("…" if kept != text else "")


def some(items: Sequence[str], most: int = 4) -> str:
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest} more" if rest > 0 else "")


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
