"""The tools as functions. Each keyword is the tool's option of that name, with _ for -."""

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from cogexp.api.rows import as_path
from cogexp.core.errors import ConfigError
from cogexp.core.libraries import quieten
from cogexp.core.results import QuantResult
from cogexp.core.store import Store


def predict(model: Any, data: Any, *overrides: str, **options: Any) -> list[str | None]:
    """A reply for each row. With `out`, they go to that file instead."""
    from cogexp.cli.predict import predict as reply

    replies: list[str | None] = []
    with _on_disk(data) as path:
        reply(_parse("predict", [model, path, *overrides], options), lambda _, x: replies.append(x))
    return replies


def ask(model: Any, prompt: str, history: Sequence[dict[str, Any]] = (), **options: Any) -> str:
    """One reply, after the turns in `history`."""
    from cogexp.cli.chat import start

    conversation = start(_parse("chat", [model], options))
    conversation.messages += history
    return conversation.say(prompt).text


def score(*files: Any, data: Any = None, **options: Any) -> list[QuantResult]:
    """`cogexp evaluate`. A file that could not be scored has an `error`."""
    from cogexp.cli.evaluate import evaluate

    with _on_disk(data) as path:
        return evaluate(_parse("evaluate", files, {"data": path, **options}))


def diagnose(file: Any, reference: Any = None, **options: Any) -> dict[str, Any]:
    """`cogexp doctor`, as its `--json` gives one file."""
    from cogexp.cli.doctor import diagnose as examine

    diagnoses, _ = examine(_parse("doctor", [file], {"reference": reference, **options}))
    return diagnoses[0].to_json()


def compare(*folders: Any, **options: Any) -> dict[str, Any]:
    """`cogexp compare`, as comparison.json."""
    from cogexp.cli.compare import write

    return write(_parse("compare", folders, options))[0]


def preview(data: Any, *overrides: str) -> list[dict[str, Any]]:
    """Every record, as training reads it."""
    from cogexp.cli.preview import read
    from cogexp.launch.data_options import data_config

    with _on_disk(data) as path:
        return [item.record for item in read(data_config(str(path), overrides))]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}.")


def _parse(tool: str, words: Sequence[Any], options: dict[str, Any]) -> argparse.Namespace:
    """The tool's own parser checks the values, and knows the defaults."""
    quieten()
    parser = _Parser(allow_abbrev=False)
    import_module(f"cogexp.cli.{tool}").add_arguments(parser)
    arguments = list(map(_word, words))
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, list | tuple):
            arguments += [flag, *map(_word, value)]
        elif value is not None and value is not False:
            arguments.append(flag if value is True else f"{flag}={_word(value)}")
    return parser.parse_args(arguments)


def _word(value: Any) -> str:
    if callable(value):  # a scorer
        return f"{value.__module__}.{value.__qualname__}"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


@contextmanager
def _on_disk(data: Any) -> Iterator[str | None]:
    with TemporaryDirectory(prefix="cogexp-") as folder:
        yield None if data is None else as_path(data, Store(Path(folder)), "data")
