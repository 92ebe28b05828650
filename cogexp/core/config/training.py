"""The groups that describe a training: model, objective, optimizer, trainer and callbacks."""

import re
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from cogexp.core.config import targets
from cogexp.core.config.rules import Section, check_choice, number, one_of
from cogexp.core.errors import ConfigError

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

# Keys that change how the work is done, and not the model that it gives.
STEERING = (
    *("micro_tokens", "fast", "gradient_checkpointing", "device", "strategy"),
    *("save_steps", "keep_checkpoints"),
)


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


@dataclass
class ObjectiveConfig(Section):
    prefix: ClassVar[str] = "objective."

    name: str = one_of("sft", "distill", "dpo", "grpo")
    teacher: str | None = None  # a hub id, a model folder, a run folder, a GGUF file or a URL
    teacher_model: str | None = None  # where the server at that URL has several
    write_rows: int = number(0, at_least=0)  # new requests that it writes and answers
    top_k: int = number(32, at_least=2, at_most=1024)
    teacher_weight: float = number(0.75, above=0, at_most=1)  # the rest is on the row's own tokens
    beta: float = number(0.1, above=0)
    reward: str | None = None  # a metric's name, or a scorer's import path
    group_size: int = number(8, at_least=2)  # replies to each prompt

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name == "distill" and not self.teacher:
            raise ConfigError(
                "objective=distill needs objective.teacher: a hub id, a model folder, "
                "a run folder, a GGUF file or a server's URL."
            )
        if self.name == "grpo" and not self.reward:
            raise ConfigError(
                "objective=grpo needs objective.reward: a metric such as exact_match, or the "
                "import path of your own scorer, as in my_task.score."
            )

    @property
    def asks_a_server(self) -> bool:
        return "://" in (self.teacher or "")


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


@dataclass
class PrecisionConfig(Section):
    prefix: ClassVar[str] = "precision."

    name: str = one_of("auto", "fp32", "bf16", "fp16")


@dataclass
class TrainerConfig(Section):
    prefix: ClassVar[str] = "trainer."

    global_batch_size: int = number(16, at_least=1)
    epochs: float | None = number(None, above=0)  # None: one, or more for small data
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
