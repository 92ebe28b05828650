"""Limits on config values, declared beside each key."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from cogexp.core.errors import ConfigError, suggest


def one_of(*choices: str) -> Any:
    """A key that takes one of `choices`. The first is the default."""
    return field(default=choices[0], metadata={"choices": choices})


def number(
    default: float | None,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    return field(default=default, metadata={"limits": limits})


def check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ConfigError(f"{key}={value} is not known. {suggest(str(value), choices)}")


_HOLDS = {
    "at least": float.__ge__,
    "above": float.__gt__,
    "at most": float.__le__,
    "below": float.__lt__,
}


@dataclass
class Section:
    """A config group that checks its declared limits when it is built."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for item in fields(self):
            key, value = self.prefix + item.name, getattr(self, item.name)
            if value is None:
                continue
            if "choices" in item.metadata:
                check_choice(key, value, item.metadata["choices"])
            for words, limit in item.metadata.get("limits", {}).items():
                if limit is not None and not _HOLDS[words](float(value), float(limit)):
                    raise ConfigError(f"{key}={value} must be {words} {limit}.")
            if "limits" in item.metadata and not math.isfinite(value):
                raise ConfigError(f"{key}={value} must be a finite number.")
