"""The keys of `gguf_eval` that decide which files are made."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from cogexp.config.rules import Section, check_choice, one_of

LEVELS = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "Q3_K_M", "Q2_K")


@dataclass
class QuantizingConfig(Section):
    prefix: ClassVar[str] = "gguf_eval."

    reference: str = one_of("F16", "BF16")
    converter: str | None = None
    quant: Any = field(default_factory=lambda: ["Q8_0", "Q4_K_M", "Q4_0"])  # one level or a list
    method: str = one_of("plain", "imatrix")
    calibration: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for level in self.levels:
            check_choice("gguf_eval.quant", level, LEVELS)

    @property
    def levels(self) -> list[str]:
        listed = self.quant if isinstance(self.quant, list) else [self.quant]
        return list(dict.fromkeys(str(level).upper() for level in listed))
