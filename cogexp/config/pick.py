"""The `pick` keys: what counts as good enough to ship."""

from dataclasses import dataclass
from typing import ClassVar

from cogexp.config.rules import Section, number


@dataclass
class PickConfig(Section):
    prefix: ClassVar[str] = "pick."

    accuracy_tolerance: float = number(0.05, above=0, below=1)
    loss_tolerance: float = number(0.05, above=0)
    max_mb: float | None = number(None, above=0)
