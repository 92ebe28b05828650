"""The keys that decide which files are made, how they are scored, and which one ships."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from cogexp.core.config.rules import Section, check_choice, number, one_of
from cogexp.core.errors import ConfigError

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
        if not all(isinstance(name, str) or callable(name) for name in self.named_scorers):
            raise ConfigError(f"gguf_eval.scorers={self.scorers} must be auto, or a list of names.")

    @property
    def named_scorers(self) -> list[Any]:
        """They may include "auto", and from Python the functions themselves."""
        listed = self.scorers if isinstance(self.scorers, list | tuple) else [self.scorers]
        return [name for name in listed if name is not None]


@dataclass
class ShrinkConfig(Section):
    prefix: ClassVar[str] = "shrink."

    vocabulary: bool = False
    # BPE learnt its merges from the commonest down. With these, a new word takes a few pieces.
    common_tokens: int = number(1000, at_least=0)
    layers: int | None = number(None, at_least=1)
    mlp: int | None = number(None, at_least=32)
    hidden: int | None = number(None, at_least=32)
    effort: float = number(1.0, at_least=0)  # scales the training after each cut, or a task model's
    search: bool = False
    method: str = one_of("auto", "scratch", "prune")  # auto: scratch where answers have a frame
    encoder: str = "auto"  # or the hub id or folder of the one that teaches a task model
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


@dataclass
class FallbackConfig(Section):
    prefix: ClassVar[str] = "fallback."

    reply: str | None = None  # of a task model that is unsure. None: it always answers
    rate: float = number(0.05, above=0, at_most=0.5)  # of ordinary requests, which may get it

    def __post_init__(self) -> None:
        super().__post_init__()
        reply = self.reply
        if reply is not None and (not reply or reply != reply.strip() or "<|" in reply):
            raise ConfigError(
                f"fallback.reply={reply!r} cannot be served as it is. Give some text, such as "
                "unsure, with no space at either end and no <| in it."
            )


@dataclass
class PickConfig(Section):
    prefix: ClassVar[str] = "pick."

    metric: str = "auto"
    against: str = one_of("best", "full")
    accuracy_tolerance: float | None = number(None, above=0, below=1)  # None: by the examples
    loss_tolerance: float = number(0.1, above=0, below=100)  # nats a token
    max_mb: float | None = number(None, above=0)

    def share_tolerance(self, examples: int) -> float:
        """A whole interval must fit inside it, and few examples make wide intervals.

        On 128, even files that agree throughout have one that is about 0.04 wide.
        """
        fitting = round(0.08 * (128 / max(examples, 1)) ** (2 / 3) * 200) / 200
        return self.accuracy_tolerance or min(max(fitting, 0.02), 0.08)
