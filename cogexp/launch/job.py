"""One Hydra job: check the config, run the pipeline, and leave a result whatever happens."""

import math
import os
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cogexp.core import console
from cogexp.core.config.experiment import Config, parse
from cogexp.core.errors import CogexpError, ConfigError, disk_trouble, first_line
from cogexp.core.files import write_text
from cogexp.core.libraries import quieten
from cogexp.core.loggers import check_logger, open_logger
from cogexp.core.metrics import LOSS, describe
from cogexp.core.results import RESULT_FILE, Quality, RunResult, TrainResult, write_result
from cogexp.core.runs import Run, load_run
from cogexp.core.store import Store
from cogexp.launch.folders import LAUNCH_VARIABLE, clear_run, inputs_of, job_name, sweep_name
from cogexp.launch.next_command import tuning_hint
from cogexp.launch.sweep import Refusal

_TRACEBACK_FILE = "traceback.txt"


def run_job(config: DictConfig) -> float:
    """Returns what Optuna minimises: how far the run's file falls short, by `pick.metric`.

    In a sweep a failure is recorded and gives infinity. Raised, it would hide the other jobs'.
    """
    quieten()  # a launcher's worker has not been through the entry point
    hydra = HydraConfig.get()
    folder, in_sweep = Path(hydra.runtime.output_dir), hydra.mode == RunMode.MULTIRUN
    under_torchrun = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if under_torchrun and in_sweep:
        # Should a job fail in the first process alone, the others would wait for it forever.
        raise Refusal from ConfigError(
            "A sweep cannot run under torchrun. Use a launcher, such as +launcher=slurm."
        )
    if under_torchrun and int(os.environ["RANK"]) > 0:
        _assist(read_config(config)[0], folder)
        return math.nan
    if in_sweep:  # the folder may hold a single run, or this job before it was queued again
        clear_run(folder, inputs_of(config), keep=".hydra")
    result = RunResult()
    try:
        with console.keeping_warnings(result.warnings):
            cfg, values = read_config(config)
            for sentence in cfg.unread_keys():
                if not in_sweep:  # there, the same key may serve the other jobs
                    raise ConfigError(f"{sentence} Add that, or leave the key out.")
                console.warn(sentence)
            _run(cfg, values, folder, result, hydra if in_sweep else None)
    except (Exception, KeyboardInterrupt) as error:
        failure = _explain(error, folder)
        result.status, result.error = "failed", str(failure)
        _write_failure(folder, result)
        if isinstance(error, KeyboardInterrupt):
            raise
        if not in_sweep:
            raise Refusal from failure
        console.fail(result.error)
        return math.inf
    return _shortfall(load_run(folder), cfg)


def read_config(config: DictConfig) -> tuple[Config, dict[str, Any]]:
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {first_line(error)}") from error
    return parse(values, Config), values


def _run(
    cfg: Config, values: dict[str, Any], folder: Path, result: RunResult, sweep: Any | None
) -> None:
    # Imported here, so that a config error does not wait for torch.
    from cogexp.flows.run import run_flow
    from cogexp.flows.run_folder import RunFolder
    from cogexp.report.hub import check_hub, push_run
    from cogexp.report.terminal import levels_table, training_text

    check_logger(cfg.logger)
    # Each job of a sweep would overwrite the one before.
    hub = replace(cfg.hub, repo_id=f"{cfg.hub.repo_id}-{sweep.job.num}") if sweep else cfg.hub
    check_hub(hub)
    name = job_name(sweep) if sweep else f"{folder.parent.name} {folder.name}"
    group = cfg.logger.group or (sweep_name(folder.parent) if sweep else None)
    if sweep:
        console.drop_repeats()
        console.say(f"\nJob {sweep.job.num}: {name}")
    with (
        _store(cfg) as store,
        open_logger(cfg.logger, folder, values, name, group, announce=not sweep) as logger,
    ):
        closing = run_flow(cfg, store, RunFolder(folder, logger, result))
        if sweep:
            reused = result.train and result.train.reused
            console.say("Done, with its training reused." if reused else "Done.", again=True)
        else:
            outcome = levels_table(result) or training_text(result, folder / "model")
            is_tunable = result.pick and not result.rivals
            hint = is_tunable and tuning_hint(cfg.gguf_eval, result, sys.argv[1:])
            print(f"\n{outcome}\n\n{closing}" + (f"\n{hint}" if hint else ""), flush=True)
    if cfg.hub.push:
        console.say(f"Pushed to {push_run(folder, hub)}")


def _shortfall(run: Run, cfg: Config) -> float:
    """Outside a search, on the held-out rows: the test rows must choose no setting."""
    result = run.result
    file = (
        result.quants[-1] if result.quants else Quality((result.train or TrainResult()).eval_loss)
    )
    if result.pick and result.picked and run.stands_for_its_pick:
        file = result.pick.quoted(result.picked) if cfg.shrink.search else result.picked
    name = next(iter(file.scores), LOSS.key) if cfg.pick.metric == "auto" else cfg.pick.metric
    metric = describe(name if result.quants else LOSS.key, [file], result.task.lower_is_better)
    if (value := metric.of(file)) is None:
        return math.inf
    return 1 - value if metric.higher_is_better else value


def _assist(cfg: Config, folder: Path) -> None:
    from cogexp.flows.bench import read_inputs
    from cogexp.training.stage import assist

    with _store(cfg) as store:
        assist(lambda: read_inputs(cfg, store), cfg, folder)


def _store(cfg: Config) -> Store:
    return Store(Path(cfg.store), os.environ[LAUNCH_VARIABLE] if cfg.fresh else None)


def _explain(error: BaseException, folder: Path) -> CogexpError:
    if isinstance(error, KeyboardInterrupt):
        return CogexpError(interrupted(error))
    error = disk_trouble(error) or error
    if isinstance(error, CogexpError):
        kept = f" The model is safe in {folder / 'model'}." if (folder / "model").is_dir() else ""
        return (ConfigError if isinstance(error, ConfigError) else CogexpError)(f"{error}{kept}")
    write_text(folder / _TRACEBACK_FILE, "".join(traceback.format_exception(error)))
    return CogexpError(
        f"{type(error).__name__}: {first_line(error)} "
        f"(the traceback is in {folder / _TRACEBACK_FILE})"
    )


def interrupted(error: KeyboardInterrupt) -> str:
    fresh = any(word.lstrip("+").lower() == "fresh=true" for word in sys.argv)
    command = "Without fresh=true, the same command" if fresh else "The same command"
    return " ".join(filter(None, ["Interrupted.", str(error), f"{command} goes on from there."]))


def _write_failure(folder: Path, result: RunResult) -> None:
    try:
        write_result(folder, result)
    except OSError as error:  # a full disk must not hide the cause
        console.warn(f"{folder / RESULT_FILE} could not be written: {error}")
