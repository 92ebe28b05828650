"""Logging to Weights & Biases: online for a user who is logged in, and offline otherwise."""

import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import Any

import psutil

from cogexp.core import console
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.loggers.logger import Plot, RunInfo, View, cause_of

_START_SECONDS = 30
_OFFLINE_START_SECONDS = 90
# wandb would wait for ever on a server that has gone.
_FINISH_SECONDS = 120
_FINISH_SECONDS_WITH_UPLOADS = 3600
_GRACE = 1.25
_LONGEST_LABEL = 128
_LONGEST_TAG = 64
# Lies in an online run's folder until the server has all of it, so also after a kill.
_UNSENT = "unsent"
# After an answer that it does not retry, such as a proxy's 404, wandb sends no more points and
# finishes as usual. Only its log tells.
_GAVE_UP = b"filestream: fatal error"


class WandbBackend:
    # Once the server has failed, a sweep's later jobs do not each wait for it again.
    unreachable = False

    def __init__(self, cfg: LoggerConfig, run: RunInfo) -> None:
        import wandb

        self._wandb = wandb
        self._folder = run.folder
        self._lines: list[str] = []
        self._charts: dict[str, Any] = {}
        self._view: View | None = None
        self._worker = ThreadPoolExecutor(1)
        self._artifacts: dict[str, Future[Any]] = {}
        run.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._run = self._start(cfg, run, self._mode(cfg))
        except wandb.Error as error:
            console.warn(f"wandb could not go online, so it logs offline: {cause_of(error)}")
            WandbBackend.unreachable = True
            self._run = self._start(cfg, run, "offline")
        self._is_online = not (self._run.offline or self._run.disabled)
        self._unsent = Path(self._run.settings.sync_dir, _UNSENT)
        if self._is_online:
            self._unsent.touch()
            # The client behind tables can be made only while the server answers. Without it, a
            # table that is logged in an outage would not even reach the run's folder.
            self._worker.submit(lambda: self._run._public_api())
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
        self._aside(name, partial(self._run.log, {name: table}))

    def _aside(self, name: str, log: Callable[[], Any]) -> None:
        """wandb asks its server about each table and artifact, and waits for the answer."""
        if name in self._artifacts:
            self._artifacts[name].cancel()  # if it is still waiting: this one replaces it
        self._artifacts[name] = self._worker.submit(log)

    def html(self, name: str, html: str, step: int | None) -> None:
        page = self._wandb.Html(html, inject=False, data_is_not_path=True)
        self._run.log({name: page} if step is None else {name: page, "step": step})

    def image(self, name: str, png: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "image.png")
            path.write_bytes(png)
            self._run.log({name: self._wandb.Image(str(path))})

    def plot(self, plot: Plot) -> None:
        x, y, label = plot.columns
        table = self._wandb.Table(columns=[x, y, label], data=list(map(list, plot.points)))
        if plot.joined:
            chart = self._wandb.plot.line(table, x, y, stroke=label, title=plot.title)
        else:
            chart = self._wandb.plot.scatter(table, x, y, title=plot.title)
        self._aside(plot.name, partial(self._run.log, {f"plots/{plot.name}": chart}))
        self._charts[plot.name] = chart.spec

    def headline(self, text: str) -> None:
        self._run.notes = "\n".join(filter(None, [text, self._run.notes]))  # WANDB_NOTES stays

    def view(self, view: View) -> None:
        self._view = view

    def upload(self, kind: str, name: str, path: Path) -> None:
        label = re.sub(r"[^\w.-]+", "-", f"{self._run.id}-{name}", flags=re.ASCII)
        artifact = self._wandb.Artifact(label[:_LONGEST_LABEL], type=kind)
        # wandb copies a "mutable" file first. A checkpoint may be gone before it is sent.
        policy = "mutable" if kind == "checkpoint" else "immutable"
        add = artifact.add_dir if path.is_dir() else artifact.add_file
        add(str(path.absolute()), policy=policy, skip_cache=True)
        self._aside(label, partial(self._run.log_artifact, artifact))

    def finish(self, failed: bool) -> None:
        self._worker.shutdown()
        if error := next(filter(None, map(Future.exception, self._artifacts.values())), None):
            console.warn(f"wandb's run lacks a table or a file. Cause: {cause_of(error)}")
        place, url = (self._run.entity, self._run.project), self._is_online and self._run.url
        log = Path(self._run.settings.log_internal)
        # wandb's own timeout starts only once all else is sent, which in an outage is never.
        watchdog = threading.Timer(_GRACE * self._run.settings.finish_timeout, _give_up)
        watchdog.start()
        try:
            self._run.finish(exit_code=int(failed))
            is_whole = not (url and _GAVE_UP in log.read_bytes())
        except TimeoutError:
            WandbBackend.unreachable, is_whole = True, False
        except Exception:
            # wandb's helper process has died. Until it is let go, every later job would fail too.
            # Letting go of it raises the same error, which is reported once, below.
            with suppress(Exception, SystemExit):
                self._wandb.teardown()
            if not (url and self.unreachable):
                raise
            is_whole = False
        finally:
            watchdog.cancel()
        if not is_whole:
            console.warn("wandb's server has not taken all of this run. Its folder has the rest.")
            return
        self._unsent.unlink(missing_ok=True)
        if url:
            self._lines.append(f"wandb: {url}")
            if self._view:
                self._save_view(*place, self._view)

    def _save_view(self, entity: str, project: str, view: View) -> None:
        from cogexp.core.loggers.wandb_view import view_url

        charts = [self._charts[name] for name in view.plots if name in self._charts]
        try:
            self._lines.append(f"Dashboard: {view_url(entity, project, view, charts)}")
        except Exception as error:  # a service account may not save views, for one
            console.warn(f"wandb has the run, but its view was not saved: {cause_of(error)}")

    def whereabouts(self) -> str | None:
        if hint := sync_hint(self._folder):
            viewer = f"{_program('cogexp')} dashboard {_word(self._folder)}"
            return "\n".join([*self._lines, hint, f"To see it here, run: {viewer}"])
        return "\n".join(self._lines) or None


def _give_up() -> None:
    """End wandb's helper process, which has by now written the whole run to its folder."""
    WandbBackend.unreachable = True
    for child in psutil.Process().children():
        if child.name() == "wandb-core":
            child.kill()


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """wandb asks for config keys without dots."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, name = key.split(".")
        reduce(lambda inner, group: inner.setdefault(group, {}), groups, nested)[name] = value
    return nested


def sync_hint(folder: Path) -> str | None:
    """One command that uploads all that the server lacks of a run, or of a sweep and its jobs."""
    depths = ["wandb", "*/wandb", "*/*/wandb"]
    offline = [f"{depth}/offline-run-*" for depth in depths]
    words = [f"{_word(folder)}/{pattern}" for pattern in offline if any(folder.glob(pattern))]
    unsent = [x.parent for depth in depths for x in folder.glob(f"{depth}/run-*/{_UNSENT}")]
    if unsent:  # without the option, wandb passes over them and reports success
        words = ["--no-skip-online", *map(_word, unsent), *words]
    if not words:
        return None
    return f"wandb logged offline. To upload, run: {_program('wandb')} sync {' '.join(words)}"


def _program(name: str) -> str:
    # scripts/train does not activate the environment, so the name alone may not be found.
    beside = Path(sys.executable).with_name(name)
    return _word(beside) if beside.exists() and not shutil.which(name) else name


def _word(path: Path) -> str:
    inside = path.is_relative_to(Path.cwd())
    text = os.path.relpath(path) if inside else str(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)
