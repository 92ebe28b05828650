"""A user's own classes and functions, named in the config by `_target_`."""

import ast
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from hydra.utils import get_object, instantiate

from cogexp.core.errors import ConfigError, first_line, suggest
from cogexp.core.store import content_hash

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
        digests += module_key(inspect.getmodule(load("", value[TARGET])))
    return digests


def module_key(module: Any) -> list[str]:
    files: set[Path] = set()
    _collect_files(getattr(module, "__spec__", None), files)
    return sorted(content_hash(path) for path in files)


def _is_target(value: Any) -> bool:
    return isinstance(value, dict) and TARGET in value


def _collect_files(spec: ModuleSpec | None, files: set[Path]) -> None:
    path = Path((spec and spec.origin) or "")
    if spec is None or not path.is_file() or path in files:
        return
    files.add(path)
    if path.suffix == ".py" and not _is_library(path):
        for name in _imports(path, spec.parent or ""):
            _collect_files(_users_module(name), files)


def _imports(path: Path, package: str) -> Iterator[str]:
    """From the source, since a constant or an import inside a function leaves no other trace."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (item.name for item in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            yield parent
            yield from (f"{parent}.{item.name}" for item in node.names)


def _users_module(name: str) -> ModuleSpec | None:
    try:
        top = find_spec(name.partition(".")[0])
        return None if top is None or _is_library(Path(top.origin or "")) else find_spec(name)
    except (ImportError, ValueError):  # a name inside a module, and not a module
        return None


def _is_library(path: Path) -> bool:
    ours, standard = Path(__file__).parents[2], Path(inspect.__file__).parent
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    if installed or path.is_relative_to(ours) or path.is_relative_to(standard):
        return True
    return any(part.name in _installed_in(part.parent) for part in (path, *path.parents))


@cache
def _installed_in(folder: Path) -> set[str]:
    """What `pip install --target` put there. Following torch's imports would take minutes."""
    records = (path.read_text(encoding="utf-8") for path in folder.glob("*.dist-info/RECORD"))
    return {re.split("[/,]", line)[0] for record in records for line in record.splitlines()}
