"""The types and limits of config values, declared beside each key and checked by pydantic."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from cogexp.core.errors import ConfigError, suggest

_LIMITS = {
    "greater_than_equal": "must be at least {ge:g}",
    "greater_than": "must be above {gt:g}",
    "less_than_equal": "must be at most {le:g}",
    "less_than": "must be below {lt:.10g}",
}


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
    return field(default=default, metadata={"limits": (at_least, above, at_most, below)})


def check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ConfigError(f"{key}={value} is not known. {suggest(str(value), choices)}")


@cache
def _checker(kind: Any, limits: tuple[float | None, ...] | None) -> TypeAdapter[Any]:
    if limits:
        ge, gt, le, lt = limits
        kind = Annotated[kind, Field(ge=ge, gt=gt, le=le, lt=lt)]
    return TypeAdapter(kind, config=ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False))


@dataclass
class Section:
    """A config group, whose values are checked and given their types when it is built."""

    prefix: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for item in fields(self):
            if is_dataclass(item.type):
                continue
            key, value = self.prefix + item.name, getattr(self, item.name)
            if "choices" in item.metadata:
                check_choice(key, value, item.metadata["choices"])
            checker = _checker(item.type, item.metadata.get("limits"))  # type: ignore[arg-type]
            try:
                setattr(self, item.name, checker.validate_python(value))
            except ValidationError as error:
                first = error.errors()[0]
                rule = _LIMITS.get(first["type"], "").format(**first.get("ctx", {}))
                rule = rule or first["msg"].replace("Input should", "must").partition(",")[0]
                raise ConfigError(f"{key}={value} {rule}.") from error
