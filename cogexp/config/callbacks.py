"""The `callbacks` group: what watches the training."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from cogexp.config import targets
from cogexp.config.rules import Section, number
from cogexp.errors import ConfigError


@dataclass
class EvalConfig(Section):
    prefix: ClassVar[str] = "callbacks.eval."

    every: int = number(200, at_least=0)  # 0 measures only before and after


@dataclass
class EarlyStoppingConfig(Section):
    prefix: ClassVar[str] = "callbacks.early_stopping."

    patience: int = number(0, at_least=0)  # 0 is off
    min_delta: float = number(0.0, at_least=0)


@dataclass
class SamplesConfig(Section):
    prefix: ClassVar[str] = "callbacks.samples."

    prompts: list[str] = field(default_factory=list)
    every: int = number(100, at_least=1)
    max_new_tokens: int = number(64, at_least=1)
    num_beams: int = number(1, at_least=1)
    temperature: float = number(0.0, at_least=0)  # 0 takes the likeliest token
    top_k: int = number(0, at_least=0)
    top_p: float = number(1.0, above=0, at_most=1)
    repetition_penalty: float = number(1.0, above=0)


@dataclass
class CognitiveStateConfig(Section):
    prefix: ClassVar[str] = "callbacks.cognitive_state."

    log_every: int = number(100, at_least=0)  # 0 is off


@dataclass
class CallbacksConfig(Section):
    prefix: ClassVar[str] = "callbacks."

    eval: EvalConfig = field(default_factory=EvalConfig)
    early_stopping: EarlyStoppingConfig = field(default_factory=EarlyStoppingConfig)
    samples: SamplesConfig = field(default_factory=SamplesConfig)
    cognitive_state: CognitiveStateConfig = field(default_factory=CognitiveStateConfig)
    epoch_loss: bool = True
    checkpoint_table: bool = True
    arguments: dict[str, Any] = field(default_factory=dict)  # the other keys: users' callbacks

    def __post_init__(self) -> None:
        super().__post_init__()
        ours = [item.name for item in fields(self) if item.name != "arguments"]
        for name, own in self.arguments.items():
            if not (isinstance(own, dict) and targets.TARGET in own):
                targets.refuse_unknown("callbacks", [name], ours)
            given = own.keys() - {targets.TARGET}
            targets.check_arguments(f"callbacks.{name}", own[targets.TARGET], given)
        if self.early_stopping.patience and not self.eval.every:
            raise ConfigError("Early stopping needs held-out losses. Set callbacks.eval.every.")
