"""Making Hydra's command line forgiving, and its complaints short."""

import os
import re
import shlex
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException

from cogexp.core.config.experiment import Config, defaults
from cogexp.core.config.training import SHIPPED_ARGUMENTS
from cogexp.core.errors import ConfigError, suggest

_PLAIN_NUMBER = re.compile(r"[-+]?(inf|nan|true|false|[\d_.]*\d[\d_.]*(e[-+]?\d+)?)", re.I)


def quoted(argument: str) -> str:
    """Quote a value that Hydra's grammar would refuse or change, such as a path with an accent."""
    key, equals, value = argument.partition("=")
    if not equals or key.startswith("-") or value[:1] in ("'", '"'):
        return argument
    parts = value.split(",")
    if _takes_text(key.lstrip("+")):
        _refuse_split_text(key, value)
        if any(_PLAIN_NUMBER.fullmatch(part) for part in parts):  # 2024_01 would become 202401
            return f"{key}={','.join(map(in_quotes, parts))}"
    if value[:1] in ("[", "{"):
        return argument
    try:
        # Without quotes, "data (1).csv" would be read as a call of the function "data".
        OverridesParser.create().parse_overrides([argument])
    except (OverrideParseException, HydraException):
        if not re.fullmatch(r"[a-z_]+\(.*\)", value):
            return f"{key}={','.join(map(in_quotes, parts))}"
    return argument


def in_quotes(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _takes_text(key: str) -> bool:
    if key in ("hydra.run.dir", "hydra.sweep.dir") or key.startswith("data.columns."):
        return True
    kind: Any = Config
    for name in key.split("."):
        kind = (
            {item.name: item.type for item in fields(kind)}.get(name)
            if is_dataclass(kind)
            else None
        )
    return kind in (str, str | None)


def _refuse_split_text(key: str, value: str) -> None:
    """To Hydra a comma parts a sweep's values, and a bracket opens a list."""
    is_call = re.fullmatch(r"[a-z_]+\(.*\)|.*\$\{.*", value)
    is_one = (", " in value and not is_call) or ("," in value and os.path.exists(value))  # noqa: PTH110
    if is_one or value[:1] in ("[", "{"):
        word = f"{key}={in_quotes(value)}"
        typed = shlex.quote(word) if re.search(r'["$`!\\]', word) else f'"{word}"'
        raise ConfigError(
            f"Hydra reads {key}={value} as several values. For one, quote it twice: {typed}"
        )


def refuse_shadowed(built_in: Path, own: Path) -> None:
    """Hydra would take the built-in file, and ignore the user's without a word."""
    for path in sorted(own.rglob("*.yaml")):
        name = path.relative_to(own)
        if (built_in / name).is_file() and not path.samefile(built_in / name):
            raise ConfigError(f"{path} has the name of cogexp's own {name}. Rename yours.")


def explain(error: HydraException, built_in: Path) -> ConfigError:
    said = " ".join(str(error).split())
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        return ConfigError(f"{group}={option} is not known. {suggest(option, error.options)}")
    groups = [path.name for path in built_in.iterdir() if path.is_dir()]
    if match := re.match(r"Could not override '([^']+)'", said):
        key = match[1]
        if key in groups or _takes_new_keys(key):
            return ConfigError(f"{key} is not set yet. Add it with a plus sign: +{key}=...")
        hint = suggest(key, all_keys(defaults()) + groups)
        return ConfigError(f"{key} is not a config key. {hint}")
    if "Ambiguous value for argument" in said:
        argument = said.partition("argument ")[2].split(" 1.")[0]
        return ConfigError(f"{argument} has several values. Add -m to sweep, or write [a,b].")
    cause = f" {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
    return ConfigError(said.partition(" Config search path")[0] + cause)


def _takes_new_keys(key: str) -> bool:
    group, _, name = key.rpartition(".")
    if group == "optimizer":
        return any(name in arguments for arguments in SHIPPED_ARGUMENTS.values())
    value: Any = defaults()
    for part in group.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value == {}


def all_keys(values: dict[str, Any], prefix: str = "") -> list[str]:
    return [
        key
        for name, value in values.items()
        for key in (
            all_keys(value, f"{prefix}{name}.")
            if value and isinstance(value, dict)
            else [prefix + name]
        )
    ]
