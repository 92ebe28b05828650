"""Logging to MLflow: a tracking server, or a database on this disk."""

import json
import logging
import os
import re
import shlex
import tempfile
import time
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock

from cogexp.core import console
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.libraries import import_extra
from cogexp.core.loggers.logger import RunInfo, without_login

LOCAL_STORE = Path("outputs/mlflow")

_SECONDS_BETWEEN_BATCHES = 5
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
    for noisy in ("alembic", "urllib3.connectionpool"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    return mlflow


class MlflowBackend:
    def __init__(self, cfg: LoggerConfig, run: RunInfo) -> None:
        self._mlflow = import_mlflow()
        self._pending: list[Any] = []
        self._tables: dict[str, None] = {}
        self._sent_at = time.monotonic()
        self._uri = cfg.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if self._uri:
            self._connect(cfg.experiment, artifacts=None)
        else:
            store = LOCAL_STORE.absolute()
            store.mkdir(parents=True, exist_ok=True)
            self._uri = f"sqlite:///{store / 'mlflow.db'}"
            with FileLock(store / "setup.lock"):  # jobs side by side would each make the tables
                self._connect(cfg.experiment, artifacts=(store / "artifacts").as_uri())
        tags = {"group": run.group, "job_type": run.job_type, "folder": run.shown_folder}
        tags = {**{key: str(value) for key, value in tags.items() if value}, **cfg.tag_values}
        self._id = self._client.create_run(
            self._experiment,
            run_name=run.name,
            tags={_key(key): value for key, value in tags.items()},
        ).info.run_id
        self._params = [
            self._mlflow.entities.Param(_key(key), str(value)[:_LONGEST_VALUE])
            for key, value in run.config.items()
        ]

    def _connect(self, experiment: str, artifacts: str | None) -> None:
        self._client = self._mlflow.MlflowClient(tracking_uri=self._uri)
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

    def metrics(self, values: Mapping[str, Any], step: int) -> None:
        now = int(time.time() * 1000)
        self._pending += [
            self._mlflow.entities.Metric(_key(key), float(value), now, step)
            for key, value in values.items()
            if isinstance(value, Real)
        ]
        if time.monotonic() - self._sent_at >= _SECONDS_BETWEEN_BATCHES:
            self._flush()

    def _flush(self) -> None:
        """A request for each step would slow training. What fails to go waits for the next try."""
        self._sent_at = time.monotonic()
        self._client.log_batch(self._id, metrics=self._pending, params=self._params)
        self._pending, self._params = [], []

    def summary(self, values: Mapping[str, Any]) -> None:
        self.metrics(values, step=0)
        for key, value in values.items():
            if not isinstance(value, Real):
                self._client.set_tag(self._id, _key(key), str(value)[:_LONGEST_VALUE])

    def table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        # The shape that MLflow's pages show as a table. `log_table` would append, not replace.
        text = json.dumps({"columns": list(columns), "data": list(rows)}, default=str)
        self._client.log_text(self._id, text, f"{_key(name)}.json")
        self._tables[f"{_key(name)}.json"] = None
        listed = json.dumps([{"path": path, "type": "table"} for path in self._tables])
        self._client.set_tag(self._id, "mlflow.loggedArtifacts", listed)  # where its pages look

    def html(self, name: str, html: str, step: int | None) -> None:
        suffix = "" if step is None else f"/step-{step:06d}"
        self._client.log_text(self._id, html, f"{_key(name)}{suffix}.html")

    def image(self, name: str, png: bytes) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{Path(_key(name)).name}.png")
            path.write_bytes(png)
            self._client.log_artifact(self._id, str(path), "charts")

    def upload(self, kind: str, name: str, path: Path) -> None:
        if path.is_dir():
            self._client.log_artifacts(self._id, str(path), f"{kind}/{_key(name)}")
        else:
            self._client.log_artifact(self._id, str(path), kind)

    def finish(self, failed: bool) -> None:
        try:
            self._flush()
        finally:
            self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")

    def whereabouts(self) -> str | None:
        uri = without_login(str(self._uri))
        if uri.startswith("http"):
            return f"MLflow: {uri.rstrip('/')}/#/experiments/{self._experiment}/runs/{self._id}"
        return f"To see the run in MLflow, run: mlflow ui --backend-store-uri {shlex.quote(uri)}"


def _key(name: str) -> str:
    """MLflow refuses a whole batch for one name with another character."""
    return re.sub(r"[^\w./ -]", "_", name)[:_LONGEST_KEY]
