"""The end of a multirun: one table and one pick over all its jobs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from cogexp.core.config.experiment import parse
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.config.shipping import PickConfig
from cogexp.core.errors import CogexpError
from cogexp.core.loggers import open_logger
from cogexp.core.results import RESULT_FILE, read_result
from cogexp.launch.folders import (
    INPUT_KEYS,
    LAUNCH_VARIABLE,
    clear_run,
    clear_sweep,
    inputs_of,
    jobs_of,
    sweep_name,
)


@dataclass
class Sweep:
    folder: Path
    config: DictConfig

    def finish(self) -> None:
        """Print the summary. Raises if any job did not finish well."""
        from cogexp.core.runs import in_counting_order, load_runs
        from cogexp.flows.comparing import compare
        from cogexp.report.summary import write_comparison

        jobs = jobs_of(self.folder, self.config.hydra.job.env_set[LAUNCH_VARIABLE])
        jobs.sort(key=in_counting_order)
        if not jobs:
            return
        pick = parse(self._values("pick"), PickConfig, "pick")
        cfg = parse(self._values("logger"), LoggerConfig, "logger")
        group = cfg.group or sweep_name(self.folder)
        values = {"pick": self._values("pick")}
        with open_logger(cfg, self.folder, values, "summary", group, "summary") as logger:
            comparison = compare(load_runs(jobs), pick)
            print(f"\n{write_comparison(comparison, self.folder, logger)}", flush=True)
        failed = sum(not _is_ok(job) for job in jobs)
        if failed:
            raise CogexpError(f"{failed} of {len(jobs)} jobs failed. The table gives each cause.")

    def _values(self, group: str) -> Any:
        return OmegaConf.to_container(self.config[group], resolve=True)


class NoteSweep(Callback):
    """Clears a folder before Hydra writes into it, and tells the entry point where a sweep is.

    The summary cannot be made in `on_multirun_end`: Hydra skips that hook when a launcher fails,
    and turns its errors into warnings.
    """

    started: ClassVar[list[Sweep]] = []
    folder: ClassVar[Path] = Path()  # of the latest run or sweep

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        NoteSweep.folder = Path(config.hydra.run.dir).absolute()
        with _ending_on_error():
            if int(os.environ.get("RANK", 0)) == 0:
                clear_run(Path(config.hydra.run.dir), inputs_of(config))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from cogexp.training import processes

            processes.from_first(None)  # the others write there only once it is clear

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _ending_on_error():
            clear_sweep(Path(config.hydra.sweep.dir), [*inputs_of(config), *_swept_inputs(config)])
        NoteSweep.folder = Path(config.hydra.sweep.dir).absolute()
        self.started.append(Sweep(NoteSweep.folder, config))


class Refusal(BaseException):
    """Carries an error out of Hydra, which adds to an `Exception`, or makes a warning of it."""


@contextmanager
def _ending_on_error() -> Iterator[None]:
    try:
        yield
    except (CogexpError, OSError) as error:
        raise Refusal from error


def _swept_inputs(config: DictConfig) -> Iterator[tuple[str, Any]]:
    for override in OverridesParser.create().parse_overrides(list(config.hydra.overrides.task)):
        if override.key_or_group in INPUT_KEYS and override.is_choice_sweep():
            for value in override.sweep_iterator():
                yield override.key_or_group, getattr(value, "text", value)


def _is_ok(job: Path) -> bool:
    return (job / RESULT_FILE).exists() and read_result(job).status == "ok"
