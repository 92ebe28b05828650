"""wandb's viewer for the terminal, on runs that lie in many folders. It reads only one."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from cogexp.core.errors import CogexpError, ConfigError
from cogexp.core.files import write_json

_DEEPEST = 4  # from outputs/ down to a sweep's jobs, and one to spare
_RUN_FOLDER = re.compile(r"(?:offline-)?run-(\d{8}_\d{6})-(.+)")
_MOST_SELECTED = 25
_SECONDS_BETWEEN_LOOKS = 2
# Otherwise the first page is spent on the sizes of tables, and the step against itself.
_CURVES = r"^(eval/|distill/|cognitive/|train/(loss|reward|lr|grad_norm|tokens_per_s)$)"


def open_viewer(folder: Path) -> None:
    """Until the user quits it. Jobs that start meanwhile are added."""
    with TemporaryDirectory(prefix="cogexp-") as scratch:
        links = Path(scratch)
        gather(folder, links)
        if not sys.stdout.isatty():
            raise ConfigError("The dashboard needs a terminal. Without one, open report.html.")
        command = [sys.executable, "-m", "wandb", "leet", "run", scratch]
        # Online, the viewer would report on its own use to wandb.
        with subprocess.Popen(command, env=os.environ | {"WANDB_MODE": "offline"}) as viewer:
            while viewer.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    viewer.wait(_SECONDS_BETWEEN_LOOKS)
                _link(folder, links)
    if viewer.returncode:
        raise CogexpError(f"wandb's viewer ended with status {viewer.returncode}.")


def gather(folder: Path, links: Path) -> None:
    """Make `links` a folder that the viewer opens on the newest run, with all curves overlaid."""
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Name the folder of a run or of a sweep.")
    _link(folder, links)
    names = sorted(path.name for path in links.iterdir())
    runs = sorted(names, key=lambda name: name.split("-")[1], reverse=True)  # as the viewer does
    if not runs:
        raise ConfigError(
            f"There is no wandb run in {folder}. Only a run with logger=wandb has one; "
            "any other has its report.html."
        )
    state = {"selected_runs": runs[:_MOST_SELECTED], "latest_run": runs[0]}
    write_json(links / ".wandb-leet.json", state | {"metrics_filter": {"query": _CURVES}})


def _link(folder: Path, links: Path) -> None:
    """The viewer lists runs by their folders' names, so these say which job each is."""
    for log in _logs(folder.resolve()):
        if parts := _RUN_FOLDER.fullmatch(log.parent.name):
            name = f"{_label(log.parents[2])} {parts[2]}"
            run = links / f"run-{parts[1]}-{name}"
            if not run.exists():
                run.mkdir()
                (run / f"run-{name}.wandb").symlink_to(log)
                (run / "files").symlink_to(log.with_name("files"))


def _label(owner: Path) -> str:
    if (owner / "multirun.yaml").exists():
        return "Summary"  # of runs that began in one second, the viewer puts capitals first
    return f"job {owner.name}" if owner.name.isdecimal() else re.sub(r"\W", "-", owner.name)[:40]


def _logs(folder: Path) -> Iterator[Path]:
    for depth in range(_DEEPEST + 1):
        yield from folder.glob("[!.]*/" * depth + "wandb/*run-*/run-*.wandb")
