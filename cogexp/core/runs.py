"""Finding run folders and reading them, whatever state they are in."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from cogexp.core.config.rules import Section
from cogexp.core.errors import CogexpError, ConfigError, first_line
from cogexp.core.loggers.logger import flatten
from cogexp.core.loggers.privacy import hosts_only
from cogexp.core.results import (
    RESULT_FILE,
    ExampleResult,
    RunResult,
    read_examples,
    read_metrics,
    read_result,
)
from cogexp.core.store import ENTRY_FILE, fingerprint

UNFINISHED = "unfinished"
TEACHER_ROWS_FILE = "teacher_rows.jsonl"
_DEEPEST = 5
_SERVERS = ("objective.teacher", "gguf_eval.judge")


@dataclass(eq=False)
class Run:
    folder: Path
    result: RunResult
    config: dict[str, Any] = field(default_factory=dict)  # flat: {"optimizer.lr": 1e-4}
    overrides: dict[str, str] = field(default_factory=dict)  # as typed
    examples: list[ExampleResult] = field(default_factory=list)
    metrics: list[dict[str, Any]] = field(default_factory=list)

    @property
    def model(self) -> str:
        """The same for runs that share one trained model."""
        shrunk = [f"{key}={x}" for key, x in self.config.items() if key.startswith("shrink.")]
        is_shrunk = any(quant.shape for quant in self.result.quants)
        trained = (self.result.train and self.result.train.key) or str(self.folder)
        return " ".join([trained, *shrunk]) if is_shrunk else trained

    @property
    def stands_for_its_pick(self) -> bool:
        """Not where it asks for one level: a sweep may vary that, and needs that level's figure."""
        asked = self.config.get("gguf_eval.quant") or []
        levels = len(asked) if isinstance(asked, list) else 1
        levels += bool(self.config.get("gguf_eval.target_mb"))
        return bool(self.config.get("shrink.search")) or levels != 1

    def curve(self, key: str) -> dict[int, float]:
        return {line["step"]: line[key] for line in self.metrics if line.get(key) is not None}


def load_runs(folders: Sequence[Path]) -> list[Run]:
    """The runs in and under `folders`, each once."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise ConfigError(f"{folder} {problem}. Name the folder of a run or of a sweep.")
        for run in _search(folder, _DEEPEST):
            found.setdefault(run.resolve(), run.absolute())
    if not found:
        raise ConfigError(
            f"There is no run in {', '.join(map(str, folders))}: no folder there has a "
            "result.json or a .hydra/config.yaml."
        )
    return [load_run(folder) for folder in found.values()]


def _told_apart(url: str) -> str:
    """Without its secrets. Two that differ only in those are still two settings."""
    shown = hosts_only(url)
    return url if shown == url else f"{shown}#{fingerprint(url)[:4]}"


def load_run(folder: Path) -> Run:
    """A run that cannot be read comes back as a failed one, so that it hides no other."""
    run = Run(folder, RunResult(UNFINISHED, "It is still running, or it was killed."))
    try:
        run.config = flatten(_read_yaml(folder / ".hydra" / "config.yaml", dict))
        for override in _read_yaml(folder / ".hydra" / "overrides.yaml", list):
            key, _, value = str(override).partition("=")
            run.overrides[key.lstrip("+~")] = value
        for values in (run.config, run.overrides):  # tables show them, and a URL may hold a secret
            values |= {
                x: _told_apart(values[x]) for x in _SERVERS if isinstance(values.get(x), str)
            }
        if (folder / RESULT_FILE).exists():
            run.result = read_result(folder)
            run.examples = read_examples(folder)
        run.metrics = [line for line in read_metrics(folder) if "step" in line]
    except CogexpError as error:
        run.result = RunResult("failed", str(error))
    except (OSError, TypeError, AttributeError) as error:
        run.result = RunResult("failed", f"A file in {folder} is damaged: {first_line(error)}")
    return run


def _search(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / ENTRY_FILE).exists():  # the store's
        return
    if (folder / RESULT_FILE).exists() or (folder / ".hydra" / "config.yaml").exists():
        yield folder
    elif depth:
        children = [path for path in folder.iterdir() if path.is_dir() and path.name[0] != "."]
        for child in sorted(children, key=in_counting_order):
            yield from _search(child, depth - 1)


def in_counting_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path))


def _read_yaml(path: Path, kind: type) -> Any:
    if not path.exists():
        return kind()
    try:
        # Left unresolved: `${oc.env:...}` would be read from this process, not from the run's.
        value = OmegaConf.to_container(OmegaConf.load(path))
    except Exception as error:  # YAML's errors, OmegaConf's and the decoder's share no base
        raise CogexpError(f"{path} is damaged: {first_line(error)}") from error
    if value and not isinstance(value, kind):
        raise CogexpError(f"{path} is not as Hydra writes it.")
    return value or kind()


def agreed(runs: list[Run], section: type[Section]) -> dict[str, Any]:
    """The keys of a section on which all runs agree, so that a sweep keeps its own pick."""
    agreed = {}
    for item in fields(section):
        key = section.prefix + item.name
        values = [run.config[key] for run in runs if key in run.config]
        # An interpolation cannot be resolved as the run saw it.
        if values and values.count(values[0]) == len(values) and "${" not in str(values[0]):
            agreed[item.name] = values[0]
    return agreed
