"""The keys of `gguf_eval` that decide how files are scored."""

from dataclasses import dataclass
from typing import Any, ClassVar

from cogexp.config.rules import Section, number
from cogexp.errors import ConfigError


@dataclass
class ScoringConfig(Section):
    prefix: ClassVar[str] = "gguf_eval."

    max_examples: int | None = number(None, at_least=1)  # None: 128 to 1,000, by their length
    scorers: Any = "auto"  # or a list of scorers' names, and of import paths
    judge: str | None = None  # a GGUF file, or the URL of an OpenAI-compatible server
    judge_model: str | None = None  # for a server that has several
    rubric: str | None = None  # what the judge goes by: a text, or a file that holds it
    general: str | None = None  # data that is unrelated to the task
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
        if not all(isinstance(name, str) for name in self.named_scorers):
            raise ConfigError(f"gguf_eval.scorers={self.scorers} must be auto, or a list of names.")

    @property
    def named_scorers(self) -> list[str]:
        """They may include "auto"."""
        listed = self.scorers if isinstance(self.scorers, list | tuple) else [self.scorers]
        return [name for name in listed if name is not None]
