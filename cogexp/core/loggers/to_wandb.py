"""Logging to Weights & Biases: online for a user who is logged in, and offline otherwise."""

import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from cogexp.core import console
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.errors import first_line
from cogexp.core.loggers.logger import RunInfo

_START_SECONDS = 30
_OFFLINE_START_SECONDS = 90
# wandb would wait for ever on a server that has gone.
_FINISH_SECONDS = 120
_FINISH_SECONDS_WITH_UPLOADS = 3600
_LONGEST_LABEL = 128
_LONGEST_TAG = 64


class WandbBackend:
    # Once the server has failed, a sweep's later jobs do not each wait for it again.
    unreachable = False

    def __init__(self, cfg: LoggerConfig, run: RunInfo) -> None:
        import wandb

        self._wandb = wandb
        self._folder = run.folder
        self._url: str | None = None
        run.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._run = self._start(cfg, run, self._mode(cfg))
        except wandb.Error as error:
            console.warn(f"wandb could not go online, so it logs offline: {first_line(error)}")
            WandbBackend.unreachable = True
            self._run = self._start(cfg, run, "offline")
        # wandb's own step may only grow, and every table moves it on. Ours is the optimizer's.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def _mode(self, cfg: LoggerConfig) -> str:
        asked = self._wandb.setup().settings.mode  # from WANDB_MODE, or `wandb offline`
        if asked in ("disabled", "offline", "dryrun"):
            return str(asked)
        if cfg.offline or self.unreachable:
            return "offline"
        return "online" if self._wandb.login(prompt=False, verify=False) else "offline"

    def _start(self, cfg: LoggerConfig, run: RunInfo, mode: Any) -> Any:
        uploads = cfg.upload_checkpoints or cfg.upload_gguf
        tags = [f"{key}:{value}" if value else key for key, value in cfg.tag_values.items()]
        return self._wandb.init(
            mode=mode,
            dir=run.folder,
            # With WANDB_RUN_ID set, a sweep's jobs would all be one run.
            id=secrets.token_hex(4) if run.group else None,
            project=cfg.project,
            entity=cfg.entity,
            name=run.name and run.name[:_LONGEST_LABEL],
            group=run.group and run.group[:_LONGEST_LABEL],
            job_type=run.job_type,
            tags=[tag[:_LONGEST_TAG] for tag in tags if tag] or None,
            config=_nested(run.config),
            reinit="finish_previous",
            settings=self._wandb.Settings(
                silent=True,
                console="off",  # capturing would record every redraw of the progress bar
                # Each of these would send the command line, or code that holds rows or secrets.
                x_disable_meta=True,
                disable_git=True,
                disable_code=True,
                save_code=False,
                x_save_requirements=False,
                init_timeout=_START_SECONDS if mode == "online" else _OFFLINE_START_SECONDS,
                finish_timeout=_FINISH_SECONDS_WITH_UPLOADS if uploads else _FINISH_SECONDS,
                finish_timeout_raises=True,
            ),
        )

    def metrics(self, values: Mapping[str, Any], step: int) -> None:
        self._run.log({**values, "step": step})

    def summary(self, values: Mapping[str, Any]) -> None:
        self._run.summary.update(dict(values))

    def table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        data = [list(row) for row in rows]
        table = self._wandb.Table(columns=list(columns), data=data, allow_mixed_types=True)
        self._run.log({name: table})

    def html(self, name: str, html: str, step: int | None) -> None:
        page = self._wandb.Html(html, inject=False, data_is_not_path=True)
        self._run.log({name: page} if step is None else {name: page, "step": step})

    def image(self, name: str, png: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "image.png")
            path.write_bytes(png)
            self._run.log({name: self._wandb.Image(str(path))})

    def upload(self, kind: str, name: str, path: Path) -> None:
        label = re.sub(r"[^\w.-]+", "-", f"{self._run.id}-{name}", flags=re.ASCII)
        artifact = self._wandb.Artifact(label[:_LONGEST_LABEL], type=kind)
        # wandb copies a "mutable" file first. A checkpoint may be gone before it is sent.
        policy = "mutable" if kind == "checkpoint" else "immutable"
        add = artifact.add_dir if path.is_dir() else artifact.add_file
        add(str(path.absolute()), policy=policy, skip_cache=True)
        self._run.log_artifact(artifact)

    def finish(self, failed: bool) -> None:
        self._url = None if self._run.offline or self._run.disabled else self._run.url
        folder = Path(self._run.settings.sync_dir)
        try:
            self._run.finish(exit_code=int(failed))
        except TimeoutError as error:
            WandbBackend.unreachable = True
            raise TimeoutError(
                f"the upload did not end in time. To complete it: {_sync_command([_word(folder)])}"
            ) from error
        except Exception:
            # wandb's helper process has died. Until it is let go, every later job would fail too.
            # Letting go of it raises the same error, which is reported once, below.
            with suppress(Exception, SystemExit):
                self._wandb.teardown()
            raise

    def whereabouts(self) -> str | None:
        lines = [f"wandb: {self._url}" if self._url else None, sync_hint(self._folder)]
        return "\n".join(filter(None, lines)) or None


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """wandb asks for config keys without dots."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, name = key.split(".")
        reduce(lambda inner, group: inner.setdefault(group, {}), groups, nested)[name] = value
    return nested


def sync_hint(folder: Path) -> str | None:
    """One command that uploads the offline runs of a run folder, or of a sweep and its jobs."""
    depths = ["wandb/offline-run-*", "*/wandb/offline-run-*", "*/*/wandb/offline-run-*"]
    words = [f"{_word(folder)}/{pattern}" for pattern in depths if any(folder.glob(pattern))]
    if not words:
        return None
    return f"wandb logged offline. To upload, run: {_sync_command(words)}"


def _sync_command(words: Sequence[str]) -> str:
    # scripts/train does not activate the environment, so `wandb` alone may not be found.
    beside = Path(sys.executable).with_name("wandb")
    program = _word(beside) if beside.exists() and not shutil.which("wandb") else "wandb"
    return " ".join([program, "sync", *words])


def _word(path: Path) -> str:
    inside = path.is_relative_to(Path.cwd())
    text = os.path.relpath(path) if inside else str(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)
