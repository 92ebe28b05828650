"""The `pick` keys: what counts as good enough to ship."""

from dataclasses import dataclass
from typing import ClassVar

from cogexp.config.rules import Section, number, one_of


@dataclass
class PickConfig(Section):
    prefix: ClassVar[str] = "pick."

    metric: str = "auto"
    against: str = one_of("best", "full")
    accuracy_tolerance: float | None = number(None, above=0, below=1)  # None: by the examples
    loss_tolerance: float = number(0.1, above=0, below=100)  # nats a token
    max_mb: float | None = number(None, above=0)

    def share_tolerance(self, examples: int) -> float:
        """A whole interval must fit inside it, and few examples make wide intervals.

        On 128, even files that agree throughout have one that is about 0.04 wide.
        """
        fitting = round(0.08 * (128 / max(examples, 1)) ** (2 / 3) * 200) / 200
        return self.accuracy_tolerance or min(max(fitting, 0.02), 0.08)
