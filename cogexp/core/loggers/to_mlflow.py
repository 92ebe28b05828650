"""Logging to MLflow: a tracking server, or a database on this disk."""

import json
import logging
import os
import re
import shlex
import tempfile
import textwrap
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock

from cogexp.core import console
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.libraries import import_extra
from cogexp.core.loggers.logger import Plot, RunInfo, View, cause_of, without_login

LOCAL_STORE = Path("outputs/mlflow")

_SECONDS_BETWEEN_BATCHES = 5
_START_SECONDS = 30
_FINISH_SECONDS = 120
_FINISH_SECONDS_WITH_UPLOADS = 3600
_LONGEST_KEY = 250
_LONGEST_VALUE = 6000


def import_mlflow() -> ModuleType:
    for name, value in {
        # MLflow's defaults retry a dead server for minutes, at each call.
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_LOGGING_LEVEL": "ERROR",
        "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
        "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    }.items():
        os.environ.setdefault(name, value)
    mlflow = import_extra("mlflow", "mlflow", "logger=mlflow")
    # Another library, such as TRL, may have imported it before the variable was set.
    logging.getLogger("mlflow").setLevel(os.environ["MLFLOW_LOGGING_LEVEL"].upper())
    for noisy in ("alembic", "urllib3.connectionpool"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    return mlflow


@dataclass
class _Record:
    """All that has been logged. It only grows, so a copy can catch up with it at any time."""

    name: str | None
    params: dict[str, str]
    tags: dict[str, str]
    points: list[tuple[str, float, int, int]] = field(default_factory=list)  # as MLflow's Metric
    files: dict[str, bytes | Path] = field(default_factory=dict)  # by their place in the run


class _Copy:
    """The run in one store, and how much of the record it has."""

    def __init__(self, uri: str | None, experiment: str) -> None:
        self._mlflow, self._name = import_mlflow(), experiment
        self._local = None if uri else LOCAL_STORE.absolute()
        self.uri = uri or f"sqlite:///{LOCAL_STORE.absolute() / 'mlflow.db'}"
        self.id: str | None = None
        self._has = _Record(None, {}, {})
        self._points = 0

    @property
    def is_local(self) -> bool:
        return self._local is not None

    def catch_up(self, record: _Record) -> None:
        """Figures first, so that a store that refuses files still gets those."""
        if self.id is None:
            self._create(record.name)
        entities, points, tags = (
            self._mlflow.entities,
            record.points[self._points :],
            {**record.tags},
        )
        if points or tags != self._has.tags:
            self._client.log_batch(
                self.id,
                metrics=[entities.Metric(*point) for point in points],
                params=[
                    entities.Param(*x) for x in record.params.items() - self._has.params.items()
                ],
                tags=[entities.RunTag(*x) for x in tags.items() - self._has.tags.items()],
            )
            self._points += len(points)
            self._has.params, self._has.tags = record.params, tags
        for place, content in list(record.files.items()):
            if self._has.files.get(place) is not content:
                self._upload(Path(place), content)
                self._has.files[place] = content

    def end(self, record: _Record, failed: bool) -> None:
        try:
            self.catch_up(record)
        finally:
            if self.id is not None:
                self._client.set_terminated(self.id, "FAILED" if failed else "FINISHED")

    def _create(self, name: str | None) -> None:
        if self._local:
            self._local.mkdir(parents=True, exist_ok=True)
            with FileLock(self._local / "setup.lock"):  # jobs side by side would each make tables
                self._connect(self._name, artifacts=(self._local / "artifacts").as_uri())
        else:
            self._connect(self._name, artifacts=None)
        self.id = self._client.create_run(self._experiment, run_name=name).info.run_id

    def _connect(self, experiment: str, artifacts: str | None) -> None:
        self._client = self._mlflow.MlflowClient(tracking_uri=self.uri)
        found = self._client.get_experiment_by_name(experiment)
        if found is not None and found.lifecycle_stage == "deleted":
            # Its name stays taken, and restoring it would bring back the runs that were deleted.
            console.say(f"MLflow's experiment {experiment} is deleted: using {experiment}-new.")
            self._connect(f"{experiment}-new", artifacts)
            return
        if found is None:
            try:
                self._experiment = self._client.create_experiment(experiment, artifacts)
                return
            except self._mlflow.exceptions.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another job was quicker
                    raise
            found = self._client.get_experiment_by_name(experiment)
        self._experiment = found.experiment_id

    def _upload(self, place: Path, content: bytes | Path) -> None:
        folder = place.parent.as_posix() if place.parent.name else None
        if isinstance(content, bytes):
            with tempfile.TemporaryDirectory() as scratch:
                Path(scratch, place.name).write_bytes(content)
                self._client.log_artifact(self.id, str(Path(scratch, place.name)), folder)
        elif content.is_dir():
            self._client.log_artifacts(self.id, str(content), place.as_posix())
        else:
            self._client.log_artifact(self.id, str(content), folder)

    def whereabouts(self) -> str:
        uri = without_login(self.uri)
        if uri.startswith("http"):
            return f"MLflow: {uri.rstrip('/')}/#/experiments/{self._experiment}/runs/{self.id}"
        return f"To see the run in MLflow, run: mlflow ui --backend-store-uri {shlex.quote(uri)}"


class MlflowBackend:
    """Logging adds to the record, and a thread sends it. So no request holds up training."""

    def __init__(self, cfg: LoggerConfig, run: RunInfo) -> None:
        self._cfg = cfg
        self._copy = _Copy(
            cfg.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI"), cfg.experiment
        )
        params = {_key(key): str(value)[:_LONGEST_VALUE] for key, value in run.config.items()}
        self._record = _Record(run.name, params, {})
        tags = {"group": run.group, "job_type": run.job_type, "folder": run.shown_folder}
        self._tag({key: value for key, value in tags.items() if value} | cfg.tag_values)
        self._tables: dict[str, None] = {}
        self._error: Exception | None = TimeoutError("it did not answer in time.")
        self._failed = False
        self._over = threading.Event()
        self._sender = threading.Thread(target=self._send, args=[self._copy], daemon=True)
        self._sender.start()

    def _send(self, copy: _Copy) -> None:
        has_failed = False
        while not self._over.is_set():
            try:
                copy.catch_up(self._record)
            except Exception as error:  # clients raise many kinds
                if not (has_failed or self._over.is_set()):
                    console.say(f"MLflow failed, and is tried again meanwhile: {cause_of(error)}")
                has_failed = True
            self._over.wait(_SECONDS_BETWEEN_BATCHES)
        try:
            copy.end(self._record, self._failed)
            self._error = None
        except Exception as error:
            self._error = error

    def metrics(self, values: Mapping[str, Any], step: int) -> None:
        now = int(time.time() * 1000)
        self._record.points += [(_key(key), float(x), now, step) for key, x in values.items()]

    def summary(self, values: Mapping[str, Any]) -> None:
        self.metrics({key: x for key, x in values.items() if isinstance(x, Real)}, step=0)
        self._tag({key: x for key, x in values.items() if not isinstance(x, Real)})

    def _tag(self, values: Mapping[str, Any]) -> None:
        self._record.tags |= {_key(key): str(x)[:_LONGEST_VALUE] for key, x in values.items()}

    def headline(self, text: str) -> None:
        # A description is read as Markdown, and an indented line as plain text.
        self._tag({"mlflow.note.content": textwrap.indent(text, "    ")})

    def table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        # The shape that MLflow's pages show as a table. `log_table` would append, not replace.
        text = json.dumps({"columns": list(columns), "data": list(rows)}, default=str)
        self._record.files[f"{_key(name)}.json"] = text.encode()
        self._tables[f"{_key(name)}.json"] = None
        listed = json.dumps([{"path": path, "type": "table"} for path in self._tables])
        self._tag({"mlflow.loggedArtifacts": listed})  # where its pages look

    def plot(self, plot: Plot) -> None:
        self.table(f"plots/{plot.name}", plot.columns, plot.points)

    def view(self, view: View) -> None:
        """MLflow's client cannot save one."""

    def html(self, name: str, html: str, step: int | None) -> None:
        suffix = "" if step is None else f"/step-{step:06d}"
        self._record.files[f"{_key(name)}{suffix}.html"] = html.encode()

    def image(self, name: str, png: bytes) -> None:
        self._record.files[f"{_key(name)}.png"] = png

    def upload(self, kind: str, name: str, path: Path) -> None:
        self._record.files[f"{kind}/{_key(name) if path.is_dir() else path.name}"] = path.absolute()

    def finish(self, failed: bool) -> None:
        self._failed = failed
        self._over.set()
        self._sender.join(None if self._copy.is_local else _START_SECONDS)
        if self._copy.id is not None:  # a server that never answered is not waited for
            uploads = self._cfg.upload_checkpoints or self._cfg.upload_gguf
            self._sender.join(_FINISH_SECONDS_WITH_UPLOADS if uploads else _FINISH_SECONDS)
        if (error := self._error) is None:
            return
        if self._copy.is_local:
            raise error
        self._copy = _Copy(None, self._cfg.experiment)
        self._copy.end(self._record, failed)
        console.warn(
            f"MLflow's server has not taken all of this run, so the whole of it is in "
            f"{LOCAL_STORE}. Cause: {cause_of(error)}"
        )

    def whereabouts(self) -> str | None:
        return self._copy.whereabouts()


def _key(name: str) -> str:
    """MLflow refuses a whole batch for one name with another character."""
    return re.sub(r"[^\w./ -]", "_", name)[:_LONGEST_KEY]
