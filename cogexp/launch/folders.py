"""A launch's name and folder. The folder holds that run alone, and nothing in it is lost."""

import os
import secrets
import time
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from cogexp.core import console
from cogexp.core.errors import ConfigError
from cogexp.core.loggers.privacy import hosts_only
from cogexp.core.results import CARD_FILE, is_card
from cogexp.core.runs import TEACHER_ROWS_FILE

# Holds `launch_name()` in every job of one command, on whichever machine it runs.
LAUNCH_VARIABLE = "COGEXP_LAUNCH"

EARLIER = ".earlier"
_MADE = ("model", "full_model", "adapter", "gguf", "checkpoints", "samples")
_RECORDS = (
    *(".hydra", "result.json", "metrics.jsonl", "examples.jsonl", "traceback.txt"),
    *("report.html", "results.csv", "examples.csv", "comparison.json", "multirun.yaml"),
    TEACHER_ROWS_FILE,
)
# The keys that name something to be read.
INPUT_KEYS = (
    *("model.name", "model.tokenizer", "objective.teacher", "trainer.resume_from", "store"),
    *("data.path", "data.eval_path", "data.test_path", "data.tools"),
    *("data.unlabelled", "data.off_topic"),
    *("gguf_eval.text", "gguf_eval.tools", "gguf_eval.calibration"),
    *("gguf_eval.judge", "gguf_eval.general"),
)

Inputs = Iterable[tuple[str, Any]]


def launch_name() -> str:
    """The random end keeps apart two commands that start in the same second."""
    return f"{time.strftime('%Y-%m-%d/%H-%M-%S')}-{secrets.token_hex(2)}"


def sweep_name(folder: Path) -> str:
    return f"{folder.parent.name} {folder.name}"


def job_name(hydra: Any) -> str:
    """What sets a job apart in its sweep, such as "lr=0.0001,quant=Q4_0"."""
    parser = OverridesParser.create()
    saved = Path(hydra.sweep.dir) / "multirun.yaml"
    asked = list(OmegaConf.load(saved).hydra.overrides.task) if saved.exists() else []
    asked += [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    swept = {
        item.key_or_group for item in parser.parse_overrides(asked) if item.is_sweep_override()
    }
    values = {
        item.key_or_group: hosts_only(item.get_value_element_as_str())
        for item in parser.parse_overrides(list(hydra.overrides.task))
        if item.key_or_group in swept
    }
    last_words = [key.rpartition(".")[2] for key in values]
    labels = last_words if len(set(last_words)) == len(values) else list(values)
    pairs = zip(labels, values.values(), strict=True)
    return ",".join(f"{label}={value}" for label, value in pairs) or f"job {hydra.job.num}"


def inputs_of(config: Any) -> list[tuple[str, Any]]:
    # A value that cannot be resolved is the job's to report.
    return [
        (key, OmegaConf.select(config, key, throw_on_resolution_failure=False))
        for key in INPUT_KEYS
    ]


def clear_run(folder: Path, inputs: Inputs, keep: str = "") -> None:
    """Set aside what an earlier run left in `folder`, but for the part named `keep`."""
    inputs = list(inputs)
    parts = [folder / name for name in (*_MADE, *_RECORDS) if name != keep]
    parts += filter(is_card, [folder / CARD_FILE])
    # A run may go on from a checkpoint in its own folder.
    resumed = [value for key, value in inputs if key == "trainer.resume_from" and value]
    if any(_is_within(Path(str(value)), folder / "checkpoints") for value in resumed):
        parts.remove(folder / "checkpoints")
    _refuse_overlap(folder, parts, inputs)
    if any(part.name in _MADE and part.exists() for part in parts):
        _set_aside(folder, parts)
    for name in ("result.json", "traceback.txt", TEACHER_ROWS_FILE):  # of a run that made nothing
        (folder / name).unlink(missing_ok=True)


def clear_sweep(folder: Path, inputs: Inputs) -> None:
    """Set aside an earlier sweep's jobs and summary. Other runs under `folder` stay."""
    if (launch := _launch_in(folder / "multirun.yaml")) is not None:
        parts = [*jobs_of(folder, launch), *(folder / name for name in _RECORDS)]
        _refuse_overlap(folder, parts, inputs)
        _set_aside(folder, parts)


def jobs_of(sweep: Path, launch: str) -> list[Path]:
    jobs = []
    for parent, folders, _ in os.walk(sweep):
        if _launch_in(Path(parent, ".hydra", "hydra.yaml")) == launch:
            jobs.append(Path(parent))
        folders[:] = [name for name in folders if not name.startswith(".")]
    return jobs


def _launch_in(saved: Path) -> str | None:
    if not saved.is_file():
        return None
    found: Mapping[str, Any] = OmegaConf.select(OmegaConf.load(saved), "hydra.job.env_set") or {}
    return found.get(LAUNCH_VARIABLE)


def _refuse_overlap(folder: Path, parts: list[Path], inputs: Inputs) -> None:
    for key, value in inputs:
        path = Path(str(value)).expanduser()
        is_a_path = value and "://" not in str(value)
        if not is_a_path or not os.path.exists(path):  # noqa: PTH110 (a pattern may be too long)
            continue
        is_the_run = key.startswith(("model.", "objective.")) and path.resolve() == folder.resolve()
        if is_the_run or any(_is_within(path, part) for part in parts):
            raise ConfigError(
                f"{key}={value} would be overwritten by this run's own files in {folder}. "
                "Give hydra.run.dir (in a sweep, hydra.sweep.dir) another folder."
            )


def _is_within(path: Path, folder: Path) -> bool:
    return path.expanduser().resolve().is_relative_to(folder.resolve())


def _set_aside(folder: Path, parts: list[Path]) -> None:
    places = (folder / EARLIER / str(number) for number in count(1))
    place = next(path for path in places if not path.exists())
    for part in parts:
        if part.exists():
            target = place / part.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            part.rename(target)
    console.say(f"Moved the files of an earlier run to {place}.")
