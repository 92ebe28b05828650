"""The one interface that cogexp logs through, and what a tracking service must do for it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Protocol

from cogexp.core import console
from cogexp.core.errors import first_line
from cogexp.core.results import finite


@dataclass(frozen=True)
class RunInfo:
    """All but `folder` may leave the machine."""

    folder: Path
    shown_folder: str | None
    config: Mapping[str, Any]  # flat
    name: str | None
    group: str | None
    job_type: str


@dataclass(frozen=True)
class Plot:
    """A chart that the service draws from its points."""

    name: str
    title: str
    columns: tuple[str, str, str]  # what a point's x, y and label are
    points: Sequence[tuple[float, float, str]]
    joined: bool = True  # the points of one label make a line


@dataclass(frozen=True)
class View:
    """What a dashboard should open on."""

    metric: str
    title: str  # the metric's
    keys: Sequence[str]  # of the config
    plots: Sequence[str]  # by name


class Backend(Protocol):
    """None waits for the network but `finish`. Any may raise: `Logger` keeps that from the run."""

    def metrics(self, values: Mapping[str, Any], step: int) -> None: ...

    def summary(self, values: Mapping[str, Any]) -> None: ...

    def table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None: ...

    def html(self, name: str, html: str, step: int | None) -> None: ...

    def image(self, name: str, png: bytes) -> None: ...

    def plot(self, plot: Plot) -> None: ...

    def headline(self, text: str) -> None: ...

    def view(self, view: View) -> None: ...

    def upload(self, kind: str, name: str, path: Path) -> None: ...

    def finish(self, failed: bool) -> None: ...

    def whereabouts(self) -> str | None:
        """A line that tells the user where to see the finished run."""


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as they are typed on the command line: {"optimizer.lr": 1e-4}."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


class Logger:
    """Passes values on to a tracking service, whose failures it turns into one warning.

    `Logger()` logs nowhere.
    """

    def __init__(
        self,
        backend: Backend | None = None,
        service: str = "",
        uploads: Collection[str] = (),
        concludes: bool = True,
    ) -> None:
        """A sweep's job concludes nothing: the charts and the closing lines are its summary's."""
        self.concludes = concludes
        self._backend = backend
        self._service = service
        self._uploads = uploads
        self._failed = False
        self._warned = False
        self._curves = Counter[str]()

    @property
    def active(self) -> bool:
        """Whether anything listens. If not, a caller can spare itself costly preparation."""
        return self._backend is not None

    @property
    def with_examples(self) -> bool:
        """Whether the user's rows, and replies to them, may be logged."""
        return "examples" in self._uploads

    def metrics(self, values: Mapping[str, Any], step: int) -> None:
        """Points of curves. Steps may repeat, and come in any order."""
        points = {key: value for key, value in values.items() if isinstance(value, Real)}
        points.pop("step", None)
        if points:
            self._send(lambda backend: backend.metrics(points, step))

    def new_curve(self, name: str) -> str:
        """A key of its own for each of several trainings with one name."""
        self._curves[name] += 1
        return name if self._curves[name] == 1 else f"{name}_{self._curves[name]}"

    def headline(self, text: str) -> None:
        """The run's outcome in a line, for where the service shows a description."""
        self._send(lambda backend: backend.headline(text))

    def plot(self, plot: Plot) -> None:
        self._send(lambda backend: backend.plot(plot))

    def view(self, view: View) -> None:
        self._send(lambda backend: backend.view(view))

    def summary(self, values: Mapping[str, Any]) -> None:
        """Figures that describe the whole run. Those that were not measured are left out."""
        known = {key: value for key, value in finite(dict(values)).items() if value is not None}
        self._send(lambda backend: backend.summary(known))

    def table(self, name: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        self._send(lambda backend: backend.table(name, columns, finite(list(rows))))

    def html(self, name: str, html: str, step: int | None = None) -> None:
        """A page counts as examples. It is shown as it is, so the caller escapes its text."""
        if self.with_examples:
            self._send(lambda backend: backend.html(name, html, step))

    def image(self, name: str, png: bytes) -> None:
        self._send(lambda backend: backend.image(name, png))

    def upload(self, kind: Literal["checkpoint", "gguf"], name: str, path: Path) -> None:
        """Keep a file or folder with the run, if the config asks for this kind."""
        if kind in self._uploads:
            self._send(lambda backend: backend.upload(kind, name, path))

    def mark_failed(self) -> None:
        self._failed = True

    def finish(self) -> None:
        def announce(backend: Backend) -> None:
            if self.concludes and (line := backend.whereabouts()):
                console.say(line)

        self._send(lambda backend: backend.finish(self._failed))
        self._send(announce)  # also after a failure, when it says how to send the rest
        self._backend = None

    def _send(self, call: Callable[[Backend], None]) -> None:
        if self._backend is None:
            return
        try:
            call(self._backend)
        except Exception as error:  # clients raise many kinds, and none is worth a training run
            if not self._warned:
                warn_of_outage(self._service, error)
            self._warned = True


def without_login(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def cause_of(error: BaseException) -> str:
    return without_login(first_line(error))[:400]


def warn_of_outage(service: str, error: Exception) -> None:
    console.warn(
        f"{service} failed, so its record of this run may be incomplete. The run goes on, and "
        f"its folder holds its results. Cause: {cause_of(error)}"
    )
