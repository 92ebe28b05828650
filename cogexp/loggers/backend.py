"""What a tracking service must do. A new service is one such class and a line in `opening.py`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class RunInfo:
    folder: Path
    config: Mapping[str, Any]
    name: str | None
    group: str | None
    job_type: str


class Backend(Protocol):
    """Any method may raise: `Logger` keeps that from the run."""

    def metrics(self, values: Mapping[str, Any], step: int) -> None: ...

    def summary(self, values: Mapping[str, Any]) -> None: ...

    def table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None: ...

    def html(self, name: str, html: str, step: int | None) -> None: ...

    def image(self, name: str, png: bytes) -> None: ...

    def upload(self, kind: str, name: str, path: Path) -> None: ...

    def finish(self, failed: bool) -> None: ...

    def whereabouts(self) -> str | None:
        """A line that tells the user where to see the finished run."""


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as they are typed on the command line: {"optimizer.lr": 1e-4}."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
