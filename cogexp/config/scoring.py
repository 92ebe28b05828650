"""The keys of `gguf_eval` that decide how files are scored."""

from dataclasses import dataclass
from typing import Any, ClassVar

from cogexp.config.rules import Section, number
from cogexp.errors import ConfigError


@dataclass
class ScoringConfig(Section):
    prefix: ClassVar[str] = "gguf_eval."

    max_examples: int = number(128, at_least=1)
    text: str | None = None
    text_chunks: int = number(16, at_least=1)
    tools: str | None = None  # cases whose calls are judged, in place of the held-out data's
    mcp: str | None = None  # a saved tools/list reply, or the command of a stdio server
    grammar: bool = False
    max_reply_tokens: int | None = number(None, at_least=1)  # None: by the expected answer
    gpu_layers: Any = "auto"
    threads: int | None = number(None, at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        layers = self.gpu_layers
        if layers != "auto" and not (type(layers) is int and layers >= 0):
            raise ConfigError(f"gguf_eval.gpu_layers={layers} must be auto, or a number from 0.")
