"""The keys of `gguf_eval` that decide which files are made."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from cogexp.config.rules import Section, check_choice, number, one_of
from cogexp.errors import ConfigError

# Listed here so that a config is checked without loading llama.cpp. Tests hold both to it.
NEED_IMATRIX = (
    *("IQ3_XS", "IQ3_XXS", "Q2_K_S"),
    *("IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"),
)
UNQUANTIZED = ("F32", "F16", "BF16")
LEVELS = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0"),
    *("Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "MXFP4_MOE"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S"),
    *("Q2_K", "Q2_0", "TQ2_0", "TQ1_0", "Q1_0"),
    *NEED_IMATRIX,
    *UNQUANTIZED,
)


@dataclass
class QuantizingConfig(Section):
    prefix: ClassVar[str] = "gguf_eval."

    reference: str = one_of("F16", "BF16")
    converter: str | None = None  # llama.cpp's convert_hf_to_gguf.py, for other architectures
    quant: Any = field(default_factory=lambda: ["Q8_0", "Q4_K_M", "Q4_0"])  # one level or a list
    method: str = one_of("plain", "imatrix", "tuned", "trained")
    calibration: str | None = None  # default: the training data
    calibration_tokens: int = number(16384, at_least=1)
    tuning_tokens: int = number(32768, at_least=256)  # more takes longer, and does less harm
    training_tokens: int | None = number(None, at_least=1)  # None: more for a coarser grid
    target_mb: float | None = number(None, above=0)  # one more file: the best under this size

    def __post_init__(self) -> None:
        super().__post_init__()
        for level in self.levels:
            check_level(level, self)

    @property
    def levels(self) -> list[str]:
        """The files to make besides the reference, each once."""
        quant = [] if self.quant is None else self.quant
        listed = quant if isinstance(quant, list | tuple) else [quant]
        named = dict.fromkeys(str(level).upper() for level in listed)
        return [level for level in (*named, self.sized_level) if level and level != self.reference]

    @property
    def sized_level(self) -> str | None:
        """What the file for `target_mb` is called, in place of a level."""
        return None if self.target_mb is None else f"{self.target_mb:g}MB"

    def method_for(self, level: str) -> str:
        if level == self.sized_level:
            return "trained" if self.method == "trained" else "tuned"
        return "plain" if level in UNQUANTIZED else self.method

    @property
    def methods(self) -> set[str]:
        return set(map(self.method_for, self.levels))

    @property
    def calibrates(self) -> bool:
        return bool(self.methods - {"plain"})


def check_level(level: str, cfg: QuantizingConfig) -> None:
    if level != cfg.sized_level:
        check_choice("gguf_eval.quant", level, LEVELS)
    if level in NEED_IMATRIX and cfg.method == "plain":
        raise ConfigError(
            f"gguf_eval.quant={level} needs an importance matrix. Add gguf_eval.method=imatrix."
        )
