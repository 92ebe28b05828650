"""A user's own classes and functions, named in the config by `_target_`."""

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from hydra.utils import get_object, instantiate

from cogexp.errors import ConfigError, first_line, suggest
from cogexp.store import content_hash

TARGET = "_target_"


def load(key: str, target: str) -> Callable[..., Any]:
    try:
        found = get_object(target)
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"{key}.{TARGET}={target} cannot be imported: {first_line(error.__cause__ or error)}. "
            "Its module must be in the working folder, on PYTHONPATH or installed."
        ) from error
    if not callable(found):
        raise ConfigError(f"{key}.{TARGET}={target} is neither a class nor a function.")
    return found


def refuse_unknown(key: str, given: Collection[str], valid: Collection[str]) -> None:
    prefix = f"{key}." if key else ""
    for name in given:
        if name not in valid:
            hint = suggest(str(name), sorted(valid), prefix)
            raise ConfigError(f"{prefix}{name} is not a config key. {hint}")


def check_arguments(
    key: str, target: str, arguments: Collection[str], ours: Collection[str] = ()
) -> None:
    """Hold `arguments` to the target's signature. `ours` names what cogexp reads or passes."""
    parameters = inspect.signature(load(key, target)).parameters.values()
    named = [
        item for item in parameters if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)
    ]
    if not any(item.kind is item.VAR_KEYWORD for item in parameters):
        refuse_unknown(key, arguments, [*(item.name for item in named), *ours])
    for item in named:
        if item.default is item.empty and item.name not in (*arguments, *ours):
            raise ConfigError(f"{target} needs {item.name}. Pass +{key}.{item.name}=VALUE.")


def build(key: str, target: str, arguments: Mapping[str, Any], *positional: Any) -> Any:
    """Call the target. An argument with a `_target_` of its own is built first."""
    built = {
        name: instantiate(value, _convert_="all") if _is_target(value) else value
        for name, value in arguments.items()
    }
    try:
        return load(key, target)(*positional, **built)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{key}: {target} refused its arguments: {first_line(error)}") from error


def source_key(value: Any) -> list[str]:
    """Digests of the code behind every `_target_` in a piece of config, for fingerprints.

    They cover the target's file and the user's own files that it imports from.
    """
    if not isinstance(value, dict):
        return []
    digests = [digest for item in value.values() for digest in source_key(item)]
    if value.get(TARGET):
        files: set[Path] = set()
        _collect_files(inspect.getmodule(load("", value[TARGET])), files)
        digests += sorted(content_hash(path) for path in files)
    return digests


def _is_target(value: Any) -> bool:
    return isinstance(value, dict) and TARGET in value


def _collect_files(module: Any, files: set[Path]) -> None:
    path = Path(getattr(module, "__file__", None) or "")
    if not path.is_file() or path in files:
        return
    files.add(path)
    if _is_library(path):
        return
    for item in vars(module).values():
        imported = inspect.getmodule(item) if callable(item) or inspect.ismodule(item) else None
        if not _is_library(Path(getattr(imported, "__file__", None) or "")):
            _collect_files(imported, files)


def _is_library(path: Path) -> bool:
    ours, standard = Path(__file__).parents[1], Path(inspect.__file__).parent
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return installed or path.is_relative_to(ours) or path.is_relative_to(standard)
