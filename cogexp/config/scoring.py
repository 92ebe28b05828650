"""The keys of `gguf_eval` that decide how files are scored."""

from dataclasses import dataclass
from typing import Any, ClassVar

from cogexp.config.rules import Section, number


@dataclass
class ScoringConfig(Section):
    prefix: ClassVar[str] = "gguf_eval."

    max_examples: int = number(128, at_least=1)
    text: str | None = None
    tools: str | None = None
    gpu_layers: Any = "auto"
    threads: int | None = number(None, at_least=1)
