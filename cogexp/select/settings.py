"""Which config keys tell runs apart, and how their values are written."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from cogexp.core.config.training import STEERING
from cogexp.core.runs import Run

LR, SEED, FOLDER = "optimizer.lr", "seed", "run"
FILE_KEYS = "gguf_eval."

# Keys that only steer the work, and those that the table shows as level and method.
_DULL = (
    *("store", "fresh", "*.threads", "logger", "logger.*", "hub.*", "pick.*", "hydra*"),
    *(f"trainer.{key}" for key in STEERING),
    *("gguf_eval.quant", "gguf_eval.method", "gguf_eval.reference", "gguf_eval.gpu_layers"),
    *("gguf_eval", "gguf_eval.enabled"),
)

Settings = dict[str, Any]


def varying_settings(runs: Sequence[Run]) -> list[Settings]:
    """For each run, its values of the keys that differ among `runs`."""
    # A choice of group, such as optimizer=sgd, stands for the many keys that come with it.
    typed = dict.fromkeys(key for run in runs for key in run.overrides)
    groups = [key for key in typed if not any(key in run.config for run in runs)]
    groups = [key for key in groups if _differ([run.overrides.get(key) for run in runs])]
    known = dict.fromkeys([*typed, *(key for run in runs for key in run.config)])
    keys = [
        key
        for key in known
        if not any(fnmatchcase(key, pattern) for pattern in _DULL)
        and (key in groups or _differ([run.config[key] for run in runs if key in run.config])
             or (key in typed and _differ([run.config.get(key) for run in runs if run.config])))
        and (key in typed or key == LR or key.partition(".")[0] not in groups)
    ]  # fmt: skip
    keys.sort(key=lambda key: key == SEED)
    settings = [{key: run.config.get(key, run.overrides.get(key)) for key in keys} for run in runs]
    if _ambiguous(runs, settings):
        root = os.path.commonpath([run.folder for run in runs])
        first = {run.model: run for run in reversed(runs)}
        for run, values in zip(runs, settings, strict=True):
            values[FOLDER] = os.path.relpath(first[run.model].folder, root)
    return settings


def _differ(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)


def _ambiguous(runs: Sequence[Run], settings: Sequence[Settings]) -> bool:
    """Whether different models have the same settings, as after an edit to the data."""
    models: dict[str, str] = {}
    return any(
        models.setdefault(repr(values), run.model) != run.model
        for run, values in zip(runs, settings, strict=True)
        if run.result.train
    )


def of_training(settings: Settings) -> Settings:
    """Without the keys that only affect quantizing and scoring."""
    return {key: value for key, value in settings.items() if not key.startswith(FILE_KEYS)}


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """`lr` for `optimizer.lr`, unless the last word alone would be unclear."""
    last = {key: key.rpartition(".")[2] for key in keys}
    counts = Counter(last.values())
    vague = ("name", "path", "_target_", "type", "kind", "level", "method")
    return {key: key if counts[word] > 1 or word in vague else word for key, word in last.items()}


def show(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        if 0 < abs(value) < 0.01:
            digits, exponent = f"{value:.3e}".split("e")
            return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.10g}"
    return " ".join(str(value).split())


def label(settings: Mapping[str, Any], without: Sequence[str] = ()) -> str:
    names = short_names(list(settings))
    shown = {key: value for key, value in settings.items() if key not in without}
    return ", ".join(f"{names[k]}={show(value)}" for k, value in shown.items() if value is not None)


def order(settings: Mapping[str, Any]) -> list[tuple[int, Any]]:
    """A sort key that puts numbers in their order, whatever else a column holds."""
    return [
        (0, value) if isinstance(value, int | float) else (1, show(value))
        for value in settings.values()
    ]
