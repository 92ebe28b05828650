"""The `shrink` keys: what a smaller model keeps of the trained one."""

from dataclasses import dataclass
from typing import ClassVar

from cogexp.config.rules import Section, number
from cogexp.errors import ConfigError


@dataclass
class ShrinkConfig(Section):
    prefix: ClassVar[str] = "shrink."

    vocabulary: bool = False
    # BPE learnt its merges from the commonest down. With these, a new word takes a few pieces.
    common_tokens: int = number(1000, at_least=0)
    layers: int | None = number(None, at_least=1)
    mlp: int | None = number(None, at_least=32)
    hidden: int | None = number(None, at_least=32)
    effort: float = number(1.0, at_least=0)  # scales the training after each cut
    search: bool = False
    minutes: float | None = number(None, above=0)  # for a search, with the training before it

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.search and self.prunes:
            raise ConfigError(
                "+experiment=smallest chooses shrink.layers, shrink.mlp and shrink.hidden itself. "
                "Leave them out, or use them with +experiment=instruct."
            )
        if self.minutes and not self.search:
            raise ConfigError("shrink.minutes limits a search. Add +experiment=smallest.")
        for key, width in {"mlp": self.mlp, "hidden": self.hidden}.items():
            if width and width % 32:
                raise ConfigError(
                    f"shrink.{key}={width} could not be quantized. Use a multiple of 32, "
                    "and for the K-quants one of 256."
                )

    @property
    def prunes(self) -> bool:
        return bool(self.layers or self.mlp or self.hidden)

    @property
    def is_wanted(self) -> bool:
        return self.vocabulary or self.prunes or self.search
