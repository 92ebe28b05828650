"""The tools' options, checked once for the command line and for Python."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cogexp.core.config.rules import Section, number, one_of
from cogexp.core.errors import ConfigError, suggest

if TYPE_CHECKING:
    from cogexp.api.model import Shipped
    from cogexp.runtime.asking import Replying

_MOST_TOKENS, _MOST_LAYERS = 1 << 24, 2**31 - 1
_ASKING = ("cases", "grammar", "replies", "max_reply_tokens", "temperature", "top_k", "seed")
_NEEDS = {
    "chunks": ["text"],
    "mcp": ["tools"],
    **{name: ["judge"] for name in ("rubric", "judge_model")},
    **{name: ["tools", "data"] for name in (*_ASKING, "scorers", "judge", "off_topic")},
}


@dataclass
class Options(Section):
    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """None stands for the default. `json` only says how a command prints."""
        known, given = [item.name for item in fields(cls)], {}
        for name, value in keywords.items():
            if name not in (*known, "json"):
                raise ConfigError(f"There is no option {name}. {suggest(name, known)}")
            if name in known and value is not None and value is not False:
                given[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        return cls(**given)


@dataclass
class RuntimeOptions(Options):
    threads: int | None = number(None, at_least=1, at_most=1024)
    gpu_layers: Any = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (layers := str(self.gpu_layers)) != "auto":
            if not layers.isdecimal() or int(layers) > _MOST_LAYERS:
                raise ConfigError(f"gpu_layers={layers} must be auto, or a number from 0.")
            self.gpu_layers = int(layers)


@dataclass
class ReplyOptions(RuntimeOptions):
    grammar: bool = False
    max_reply_tokens: int | None = number(None, at_least=1)
    temperature: float = number(0.0, at_least=0)

    def replying(self, model: "Shipped") -> "Replying":
        from cogexp.runtime.asking import Replying
        from cogexp.runtime.llama.jobs import Sampling

        return Replying(
            self.max_reply_tokens or model.reply_tokens,
            model.grammar() if self.grammar else None,
            self.threads,
            self.gpu_layers,
            sampling=Sampling(temperature=self.temperature),
        )


@dataclass
class ChatOptions(ReplyOptions):
    system: str | None = None
    tools: str | None = None


@dataclass
class PredictOptions(ReplyOptions):
    out: Path | None = None


@dataclass
class ScoreOptions(RuntimeOptions):
    text: Path | None = None
    chunks: int | None = number(None, at_least=1)
    reference: Path | None = None
    data: str | None = None
    off_topic: str | None = None
    scorers: Any = None  # names and functions
    judge: str | None = None
    judge_model: str | None = None
    rubric: str | None = None
    tools: str | None = None
    mcp: str | None = None
    cases: int | None = number(None, at_least=1)
    grammar: bool = False
    replies: Path | None = None
    max_reply_tokens: int | None = number(None, at_least=1)
    temperature: float = number(0.0, at_least=0)
    top_k: int = number(0, at_least=0)
    top_p: float = number(1.0, at_least=0, at_most=1)
    seed: int = number(0, at_least=0)
    context: int | None = number(None, at_least=8)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not any(getattr(self, other) for other in needed):
                raise ConfigError(f"--{name.replace('_', '-')} needs --{' or --'.join(needed)}.")
        if self.data and self.tools:
            raise ConfigError("--data reads tool calls too. Give it or --tools, not both.")


@dataclass
class DoctorOptions(RuntimeOptions):
    reference: str | None = None
    fix: Path | None = None
    prompt: str | None = None
    context: int | None = number(None, at_least=1, at_most=_MOST_TOKENS)
    batch: int | None = number(None, at_least=1, at_most=_MOST_TOKENS)
    timeout: float | None = number(None, above=0, below=1e6)
    log: Path | None = None


@dataclass
class CompareOptions(Options):
    out: Path | None = None
    logger: str = one_of("none", "wandb", "mlflow")
    # `PickConfig` holds the limits of these. None: as the runs had it.
    metric: str | None = None
    against: str | None = None
    accuracy_tolerance: float | None = None
    loss_tolerance: float | None = None
    max_mb: float | None = None
