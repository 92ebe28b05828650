"""The `objective` group: what the loss is."""

from dataclasses import dataclass
from typing import ClassVar

from cogexp.config.rules import Section, number, one_of
from cogexp.errors import ConfigError


@dataclass
class ObjectiveConfig(Section):
    prefix: ClassVar[str] = "objective."

    name: str = one_of("sft", "distill", "dpo")
    teacher: str | None = None  # a hub id, a model folder, a run folder or a GGUF file
    top_k: int = number(32, at_least=2, at_most=1024)
    teacher_weight: float = number(0.75, above=0, at_most=1)  # the rest is on the row's own tokens
    beta: float = number(0.1, above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name == "distill" and not self.teacher:
            raise ConfigError(
                "objective=distill needs objective.teacher: a hub id, a model folder, "
                "a run folder or a GGUF file."
            )
