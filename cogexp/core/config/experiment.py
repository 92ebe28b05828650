"""The whole config, and the way from Hydra's plain values to it."""

from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from cogexp.core.config.data import DataConfig
from cogexp.core.config.publishing import HubConfig, LoggerConfig
from cogexp.core.config.rules import Section, number
from cogexp.core.config.shipping import (
    FallbackConfig,
    PickConfig,
    QuantizingConfig,
    ScoringConfig,
    ShrinkConfig,
)
from cogexp.core.config.targets import refuse_unknown
from cogexp.core.config.training import (
    CallbacksConfig,
    ModelConfig,
    ObjectiveConfig,
    OptimizerConfig,
    PrecisionConfig,
    TrainerConfig,
)
from cogexp.core.errors import ConfigError

# A group with a field of this name gathers there the keys that it does not declare.
_OPEN = "arguments"
_WSD, _CALIBRATING = "optimizer.schedule=wsd", "a gguf_eval.method other than plain"
_PRUNING = "+experiment=smallest, shrink.layers, shrink.mlp or shrink.hidden"
_TEACHING = "objective=distill, objective=grpo or a task model (+experiment=smallest)"

T = TypeVar("T")


@dataclass
class GgufEvalConfig(QuantizingConfig, ScoringConfig):
    prefix: ClassVar[str] = "gguf_eval."

    enabled: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (
            self.text
            and self.calibration
            and Path(self.text).resolve() == Path(self.calibration).resolve()
        ):
            raise ConfigError(
                "gguf_eval.text is also gguf_eval.calibration, which would flatter its score. "
                "Calibrate on another text."
            )


@dataclass(kw_only=True)
class Config(Section):
    model: ModelConfig
    data: DataConfig = field(default_factory=DataConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    callbacks: CallbacksConfig = field(default_factory=CallbacksConfig)
    shrink: ShrinkConfig = field(default_factory=ShrinkConfig)
    fallback: FallbackConfig = field(default_factory=FallbackConfig)
    gguf_eval: GgufEvalConfig = field(default_factory=GgufEvalConfig)
    pick: PickConfig = field(default_factory=PickConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    hub: HubConfig = field(default_factory=HubConfig)
    seed: int = number(0, at_least=0, below=2**32)
    store: str = "outputs/store"
    fresh: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective.name != "grpo":
            return
        if self.shrink.is_wanted:
            raise ConfigError(
                "A model cannot be shrunk in the run that learns from a reward. Train with "
                "+experiment=grpo first. Then let that run teach a smaller one, with "
                "objective=distill objective.teacher=RUN_FOLDER."
            )
        if self.callbacks.early_stopping.patience:
            raise ConfigError(
                "Early stopping goes by the held-out loss, and objective=grpo has none. "
                "Leave it out, and set trainer.max_steps."
            )

    def unread_keys(self) -> list[str]:
        """A sentence on each key that was changed, and that the others leave without effect."""
        gguf, shrink, name = self.gguf_eval, self.shrink, self.objective.name
        methods = gguf.methods | ({"trained"} if shrink.search else set())
        lora = ("lora_alpha", "lora_dropout", "lora_targets", "lora_embeddings")
        distilling, by_url = ("top_k", "teacher_weight"), self.objective.asks_a_server
        from_scratch = shrink.search and shrink.method != "prune"
        is_taught = name == "distill" or (shrink.search and by_url)
        needs: list[tuple[Section, tuple[str, ...], Any, str]] = [
            (self.objective, ("beta",), name == "dpo", "objective=dpo"),
            (self.objective, ("reward", "group_size"), name == "grpo", "objective=grpo"),
            (self.objective, distilling, name == "distill", "objective=distill"),
            (self.objective, ("teacher",), is_taught, "objective=distill"),
            (self.objective, ("teacher_model", "write_rows"), by_url, "a URL as objective.teacher"),
            (self.data, ("unlabelled",), is_taught or from_scratch or name == "grpo", _TEACHING),
            (self.data, ("off_topic",), self.fallback.reply, "fallback.reply"),
            (self.fallback, ("rate",), self.fallback.reply, "fallback.reply"),
            (self.fallback, ("reply",), from_scratch, "a task model (+experiment=smallest)"),
            (self.model, lora, self.model.lora_rank, "a model.lora_rank above 0"),
            (self.optimizer, ("decay_ratio",), self.optimizer.schedule == "wsd", _WSD),
            (shrink, ("effort",), shrink.prunes or shrink.search, _PRUNING),
            (shrink, ("common_tokens",), shrink.vocabulary, "shrink.vocabulary=true"),
            (shrink, ("method", "encoder"), shrink.search, "+experiment=smallest"),
            (shrink, ("encoder",), shrink.method != "prune", "shrink.method=scratch"),
            (gguf, ("calibration", "calibration_tokens"), methods - {"plain"}, _CALIBRATING),
            (gguf, ("tuning_tokens",), methods & {"tuned", "trained"}, "gguf_eval.method=tuned"),
            (gguf, ("training_tokens",), "trained" in methods, "gguf_eval.method=trained"),
            (gguf, ("judge_model", "rubric"), gguf.judge, "gguf_eval.judge"),
            (gguf, ("text_chunks",), gguf.text, "gguf_eval.text"),
        ]
        return [
            f"{section.prefix}{key} has no effect without {needed}."
            for section, keys, is_read, needed in needs
            for key in keys
            if not is_read and getattr(section, key) != defaults(type(section))[key]
        ]


def defaults(schema: Any = Config) -> dict[str, Any]:
    """Every key with its default, as plain values. The files in conf/ are laid over these."""
    values: dict[str, Any] = {}
    for item in fields(schema):
        if is_dataclass(item.type):
            values[item.name] = defaults(item.type)
        elif item.name != _OPEN:
            made = item.default_factory
            values[item.name] = made() if callable(made) else item.default
    return values


def parse(values: Any, schema: type[T], key: str = "") -> T:
    """Check plain values against a dataclass schema, and build it."""
    if not isinstance(values, dict):
        raise ConfigError(f"{key} is a group of keys, and cannot be set to {values!r}.")
    types = {item.name: item.type for item in fields(schema)}  # type: ignore[arg-type]
    declared = types.keys() - {_OPEN}
    built = {name: value for name, value in values.items() if name in declared}
    for name, value in built.items():
        if is_dataclass(kind := types[name]):
            built[name] = parse(value, kind, f"{key}.{name}".lstrip("."))  # type: ignore[arg-type]
    others = {name: value for name, value in values.items() if name not in declared}
    if _OPEN in types:
        built[_OPEN] = others
    else:
        refuse_unknown(key, others, declared)
    return schema(**built)
