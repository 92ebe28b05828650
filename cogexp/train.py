"""The Hydra entry point: `python -m cogexp.train [-m] OVERRIDES`."""

import argparse
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException

from cogexp import console
from cogexp.config.experiment import defaults
from cogexp.errors import CogexpError, ConfigError, disk_trouble
from cogexp.launch import overrides
from cogexp.launch.job import interrupted, run_job
from cogexp.launch.naming import LAUNCH_VARIABLE, launch_name
from cogexp.launch.sweep import NoteSweep, Refusal
from cogexp.libraries import quieten

_PACKAGE = Path(__file__).absolute().parent
# In a checkout conf/ lies beside the package; the wheel has it inside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def main() -> int:
    quieten()
    console.survive_any_encoding()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        _launch()
    except KeyboardInterrupt as error:
        console.say(interrupted(error))
        return 130
    except HydraException as error:
        console.fail(str(overrides.explain(error, CONF)))
        return 2
    except (CogexpError, OSError, yaml.YAMLError) as error:
        console.fail(str(disk_trouble(error) or error))
        return 2 if isinstance(error, ConfigError | yaml.YAMLError) else 1
    return 0


def register_defaults(launch: str) -> None:
    """The first entry of conf/config.yaml's defaults list: every key, and this launch's folder."""
    folders = {
        "run": {"dir": f"outputs/{launch}"},
        "sweep": {"dir": f"outputs/{launch}"},
        "job": {"env_set": {LAUNCH_VARIABLE: launch}},
    }
    ConfigStore.instance().store("schema", {**defaults(), "hydra": folders}, package="_global_")


def _launch() -> None:
    sys.argv[1:] = map(overrides.quoted, sys.argv[1:])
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


if __name__ == "__main__":
    sys.exit(main())
