"""The `trainer` and `precision` groups."""

import re
from dataclasses import dataclass
from typing import ClassVar

from cogexp.config.rules import Section, check_choice, number, one_of

# Keys that change how the work is done, and not the model that it gives.
STEERING = (
    *("micro_tokens", "fast", "gradient_checkpointing", "device", "strategy"),
    *("save_steps", "keep_checkpoints"),
)


@dataclass
class PrecisionConfig(Section):
    prefix: ClassVar[str] = "precision."

    name: str = one_of("auto", "fp32", "bf16", "fp16")


@dataclass
class TrainerConfig(Section):
    prefix: ClassVar[str] = "trainer."

    global_batch_size: int = number(16, at_least=1)
    epochs: float = number(1.0, above=0)
    max_steps: int | None = number(None, at_least=0)  # takes the place of epochs
    max_grad_norm: float = number(1.0, at_least=0)  # 0 never clips
    eval_examples: int = number(128, at_least=0)
    resume_from: str | None = None

    # These steer the work and leave the gradient alone, so no fingerprint holds them.
    micro_tokens: int | None = number(None, at_least=1)  # None suits it to the device
    fast: bool = True
    gradient_checkpointing: bool = False
    device: str = "auto"
    strategy: str = one_of("ddp", "fsdp")
    save_steps: int = number(100, at_least=0)  # 0 saves only when interrupted
    keep_checkpoints: int = number(2, at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"cuda:\d+", self.device):
            check_choice("trainer.device", self.device, ("auto", "cpu", "cuda", "mps"))
