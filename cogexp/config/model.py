"""The `model` group."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from cogexp.config import targets
from cogexp.config.rules import Section, number
from cogexp.errors import ConfigError


@dataclass
class ModelConfig(Section):
    prefix: ClassVar[str] = "model."

    name: str | None = None
    revision: str | None = None
    # Values for the transformers config. Without a name, they describe a model to build afresh.
    config: dict[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None
    new_tokenizer_size: int | None = number(None, at_least=260)
    resize_embeddings: bool = False
    lora_rank: int = number(0, at_least=0)
    lora_alpha: float | None = number(None, above=0)
    lora_dropout: float = number(0.0, at_least=0, below=1)
    lora_targets: list[str] = field(default_factory=list)
    lora_embeddings: bool = False
    load_in_4bit: bool = False
    _target_: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # the other keys, for `_target_`

    def __post_init__(self) -> None:
        super().__post_init__()
        ours = [item.name for item in fields(self) if item.name != "arguments"]
        if self._target_:
            targets.check_arguments("model", self._target_, self.arguments, [*ours, "vocab_size"])
        else:
            targets.refuse_unknown("model", self.arguments, ours)
        if not (self.name or self._target_ or "model_type" in self.config):
            raise ConfigError("No model is chosen. Set model.name to a hub id or a folder.")
        if not (self.name or self.tokenizer or self.new_tokenizer_size):
            raise ConfigError(
                "The model has no tokenizer. Set model.tokenizer to a hub id or a folder, "
                "or train one with model.new_tokenizer_size=4096."
            )
        if self.new_tokenizer_size and (self.is_pretrained or self.tokenizer):
            other = "model.name" if self.is_pretrained else "model.tokenizer"
            raise ConfigError(
                f"{other} brings its own tokenizer. Pass model.new_tokenizer_size=null."
            )
        if self.load_in_4bit and not (self.lora_rank and self.is_pretrained):
            raise ConfigError(
                "model.load_in_4bit needs a model.name and a model.lora_rank above 0, "
                "since 4-bit weights cannot be trained."
            )

    @property
    def is_pretrained(self) -> bool:
        return self.name is not None and self._target_ is None

    @property
    def trains_embeddings(self) -> bool:
        """Under LoRA. The rows of added tokens must be learnt."""
        return self.lora_embeddings or self.resize_embeddings
