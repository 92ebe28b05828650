"""The `pick` keys: what counts as good enough to ship."""

from dataclasses import dataclass
from typing import ClassVar

from cogexp.config.rules import Section, number


@dataclass
class PickConfig(Section):
    prefix: ClassVar[str] = "pick."

    # A whole interval must fit inside these, and on 128 examples even files that agree
    # throughout have one that is about 0.04 wide. With more examples, they can be tighter.
    accuracy_tolerance: float = number(0.08, above=0, below=1)
    loss_tolerance: float = number(0.1, above=0, below=100)  # nats a token
    max_mb: float | None = number(None, above=0)
