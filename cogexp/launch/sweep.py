"""The end of a multirun: one table and one pick over all its jobs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from cogexp.config.experiment import parse
from cogexp.config.logger import LoggerConfig
from cogexp.config.pick import PickConfig
from cogexp.errors import CogexpError
from cogexp.launch.naming import sweep_name
from cogexp.loggers import open_logger
from cogexp.results import RESULT_FILE, read_result


@dataclass
class Sweep:
    folder: Path
    config: DictConfig

    def finish(self) -> None:
        """Print the summary. Raises if any job did not finish well."""
        from cogexp.report.summary import summarize

        jobs = [path.parent for path in self.folder.rglob(".hydra")]
        if not jobs:
            return
        pick = parse(self._values("pick"), PickConfig, "pick")
        cfg = parse(self._values("logger"), LoggerConfig, "logger")
        group = cfg.group or sweep_name(self.folder)
        values = {"pick": self._values("pick")}
        with open_logger(cfg, self.folder, values, "summary", group, "summary") as logger:
            print(f"\n{summarize([self.folder], self.folder, pick, logger)}", flush=True)
        failed = sum(not _is_ok(job) for job in jobs)
        if failed:
            raise CogexpError(f"{failed} of {len(jobs)} jobs failed. The table gives each cause.")

    def _values(self, group: str) -> Any:
        return OmegaConf.to_container(self.config[group], resolve=True)


class NoteSweep(Callback):
    """Tells the entry point where the sweep is.

    The summary cannot be made in `on_multirun_end`: Hydra skips that hook when a launcher fails,
    and turns its errors into warnings.
    """

    started: ClassVar[list[Sweep]] = []

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self.started.append(Sweep(Path(config.hydra.sweep.dir).absolute(), config))


def _is_ok(job: Path) -> bool:
    return (job / RESULT_FILE).exists() and read_result(job).status == "ok"
