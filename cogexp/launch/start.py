"""Starting Hydra: the one way in, for the command line and for Python."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException

from cogexp.core import console
from cogexp.core.config.experiment import defaults
from cogexp.core.errors import CogexpError, disk_trouble
from cogexp.launch import overrides
from cogexp.launch.folders import LAUNCH_VARIABLE, launch_name
from cogexp.launch.job import run_job
from cogexp.launch.sweep import NoteSweep, Refusal

_PACKAGE = Path(__file__).absolute().parents[1]
# In a checkout conf/ lies beside the package; the wheel has it inside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def register_defaults(launch: str) -> None:
    """The first entry of conf/config.yaml's defaults list: every key, and this launch's folder."""
    folders = {
        "run": {"dir": f"outputs/{launch}"},
        "sweep": {"dir": f"outputs/{launch}"},
        "job": {"env_set": {LAUNCH_VARIABLE: launch}},
    }
    ConfigStore.instance().store("schema", {**defaults(), "hydra": folders}, package="_global_")


def launch(arguments: Sequence[str]) -> Path:
    """Run a job or a sweep as Hydra's command line describes it, and give its folder."""
    quoted = [sys.argv[0] if sys.argv else "cogexp", *map(overrides.quoted, arguments)]
    NoteSweep.started.clear()
    try:
        with patch.object(sys, "argv", quoted):  # where Hydra reads them
            _launch()
    except HydraException as error:
        raise overrides.explain(error, CONF) from error
    finally:
        console.allow_repeats()
    return NoteSweep.folder


def _launch() -> None:
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    peek.add_argument("--config-dir", "-cd", type=Path)
    if own := peek.parse_known_args([word for word in sys.argv[1:] if word != "-c"])[0].config_dir:
        overrides.refuse_shadowed(CONF, own)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, for `main` to word
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        _launch_under_torchrun()
        return
    register_defaults(launch_name())
    try:
        _run_hydra()
    except (HydraException, CogexpError):
        raise
    except Exception as error:
        if not NoteSweep.started or disk_trouble(error):
            raise
        # A launcher fails when a worker is killed. The jobs that finished still get their table.
        console.fail(f"The launcher failed: {type(error).__name__}: {error}")
        console.warn(
            "the sweep is not complete. Under Slurm or submitit, other jobs may still be running. "
            "Once they have ended, the same command goes on."
        )
        NoteSweep.started.pop().finish()
        raise CogexpError("The sweep is not complete.") from error
    if NoteSweep.started:
        NoteSweep.started.pop().finish()


def _run_hydra() -> None:
    # Python 3.14 checks each option's help, and Hydra 1.3 gives one that is no string.
    with patch.object(argparse.ArgumentParser, "_check_help", lambda *_: None, create=True):
        try:
            hydra.main(str(CONF), "config", version_base="1.3")(run_job)()
        except Refusal as refusal:
            raise refusal.__cause__ or refusal from None


def _launch_under_torchrun() -> None:
    from cogexp.training import processes

    processes.join()
    register_defaults(processes.from_first(launch_name()))
    if processes.rank() > 0:
        console.mute()
    try:
        _run_hydra()
    finally:
        processes.leave()
