"""Which settings may leave the machine. Whatever is not listed here is hidden."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from cogexp.core.loggers.logger import flatten

HIDDEN = "(hidden)"

# Keys whose text is a choice, or the name of a model, a file or a class.
_NAMES = (
    *("shrink.method", "shrink.encoder"),
    *("experiment", "model", "data", "objective", "optimizer", "precision", "trainer"),
    *("callbacks", "gguf_eval", "run", "store", "*._target_"),
    *("model.name", "model.revision", "model.tokenizer", "model.lora_targets"),
    *("model.config.model_type", "model.config.hidden_act"),
    *("data.path", "data.eval_path", "data.test_path", "data.tools", "data.encoding"),
    *("data.subset", "data.split", "data.eval_split", "data.unlabelled", "data.off_topic"),
    *("objective.teacher_model", "objective.reward"),
    *("objective.name", "objective.teacher", "optimizer.schedule", "precision.name"),
    *("trainer.device", "trainer.strategy", "trainer.resume_from"),
    *("gguf_eval.quant", "gguf_eval.method", "gguf_eval.reference", "gguf_eval.converter"),
    *("gguf_eval.calibration", "gguf_eval.general", "gguf_eval.text", "gguf_eval.tools"),
    *("gguf_eval.scorers", "gguf_eval.judge", "gguf_eval.judge_model", "gguf_eval.gpu_layers"),
    *("pick.metric", "pick.against", "hub.repo_id"),
    *("logger.name", "logger.group", "logger.project", "logger.entity", "logger.experiment"),
    *("logger.tags", "logger.tags.*", "logger.tracking_uri"),
)
# Keys that hold the user's own words, which go where examples do.
_WORDS = (
    *("data.system", "data.template_kwargs.*", "data.columns.*"),
    *("callbacks.samples.prompts", "gguf_eval.rubric", "fallback.reply"),
)
# Below this depth a key is no setting's name, but part of a user's own mapping.
_DEEPEST = 3
# A secret may be all digits, and so pass for a number.
_SECRET = re.compile(r"(token|key|secret|pass(word|wd|code)?|pwd|pin|auth|credentials?)$", re.I)
_URL = re.compile(r"([a-z][\w+.-]*://)(\S*)", re.I)


def shareable(config: Mapping[str, Any], with_examples: bool = False) -> dict[str, Any]:
    """A flat config that holds no secret, and without `with_examples` none of the user's words.

    Its interpolations must be unresolved, or what came from the environment cannot be told.
    """
    shown = {}
    for key, value in flatten(config).items():
        stem = ".".join(key.split(".")[:_DEEPEST])
        shown[stem] = _shown(key, value, with_examples) if stem == key else HIDDEN
    return shown


def _shown(key: str, value: Any, with_examples: bool) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, list | tuple):
        items = [_shown(key, item, with_examples) for item in value]
        return HIDDEN if HIDDEN in items else items
    if _SECRET.search(key) or "${" in str(value) or not isinstance(value, str | int | float):
        return HIDDEN
    if _is_among(key, _WORDS):
        if not with_examples:
            return HIDDEN
    elif isinstance(value, str) and (not _is_among(key, _NAMES) or value.startswith("{")):
        return HIDDEN
    return hosts_only(value) if isinstance(value, str) else value


def _is_among(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def hosts_only(text: str) -> str:
    """Each URL cut down to its host: a login, a path and a query can all hold a secret."""

    def host(url: re.Match[str]) -> str:
        place, *rest = re.split(r"[/?#]", url[2], maxsplit=1)
        if rest and "@" in rest[0]:  # perhaps a password with a slash in it
            return HIDDEN
        return url[1] + place.rpartition("@")[2] + "/…" * any(rest)

    return _URL.sub(host, text)


def spells_out(name: str, config: Mapping[str, Any], shown: Mapping[str, Any]) -> bool:
    """Whether a run's name, or a path, has KEY=VALUE in it for a key that `shown` hides."""
    hidden = (key for key, value in flatten(config).items() if shown.get(key) != value)
    words = {word for key in hidden for word in key.split(".")[1:] or [key]}
    return "{" in name or not words.isdisjoint(re.findall(r"([\w-]+)=", name))
