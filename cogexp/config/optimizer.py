"""The `optimizer` group: the optimizer and its learning-rate schedule."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from cogexp.config import targets
from cogexp.config.rules import Section, number, one_of

# Importing torch takes seconds, so the shipped optimizers' arguments are listed here to make a
# misspelling fail at once. A test holds the lists to the real signatures.
_COMMON = ("maximize", "foreach")
SHIPPED_ARGUMENTS = {
    "torch.optim.AdamW": (
        *_COMMON,
        *("betas", "eps", "amsgrad", "capturable", "differentiable", "fused"),
    ),
    "torch.optim.Adafactor": (*_COMMON, "beta2_decay", "eps", "d"),
    "torch.optim.SGD": (*_COMMON, "momentum", "dampening", "nesterov", "differentiable", "fused"),
}


@dataclass
class OptimizerConfig(Section):
    prefix: ClassVar[str] = "optimizer."

    _target_: str = "torch.optim.AdamW"
    lr: float = number(1e-4, above=0)
    weight_decay: float = number(0.01, at_least=0)
    schedule: str = one_of("cosine", "linear", "constant", "wsd")
    warmup_ratio: float = number(0.05, at_least=0, at_most=1)
    warmup_steps: int | None = number(None, at_least=0)  # takes the place of the ratio
    decay_ratio: float = number(0.2, above=0, at_most=1)  # wsd's last part
    min_lr_ratio: float = number(0.0, at_least=0, at_most=1)
    arguments: dict[str, Any] = field(default_factory=dict)  # the other keys, for `_target_`

    def __post_init__(self) -> None:
        super().__post_init__()
        ours = [item.name for item in fields(self) if item.name != "arguments"]
        if self._target_ in SHIPPED_ARGUMENTS:
            valid = [*ours, *SHIPPED_ARGUMENTS[self._target_]]
            targets.refuse_unknown("optimizer", self.arguments, valid)
        else:
            targets.check_arguments("optimizer", self._target_, self.arguments, [*ours, "params"])
