"""Names for a launch, its sweep and the sweep's jobs."""

import secrets
import time
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

# Holds `launch_name()` in every job of one command, on whichever machine it runs.
LAUNCH_VARIABLE = "COGEXP_LAUNCH"


def launch_name() -> str:
    """The random end keeps apart two commands that start in the same second."""
    return f"{time.strftime('%Y-%m-%d/%H-%M-%S')}-{secrets.token_hex(2)}"


def sweep_name(folder: Path) -> str:
    return f"{folder.parent.name} {folder.name}"


def job_name(hydra: Any) -> str:
    """What sets a job apart in its sweep, such as "lr=0.0001,quant=Q4_0"."""
    parser = OverridesParser.create()
    saved = Path(hydra.sweep.dir) / "multirun.yaml"
    asked = list(OmegaConf.load(saved).hydra.overrides.task) if saved.exists() else []
    asked += [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    swept = {
        item.key_or_group for item in parser.parse_overrides(asked) if item.is_sweep_override()
    }
    values = {
        item.key_or_group: item.get_value_element_as_str()
        for item in parser.parse_overrides(list(hydra.overrides.task))
        if item.key_or_group in swept
    }
    last_words = [key.rpartition(".")[2] for key in values]
    labels = last_words if len(set(last_words)) == len(values) else list(values)
    pairs = zip(labels, values.values(), strict=True)
    return ",".join(f"{label}={value}" for label, value in pairs) or f"job {hydra.job.num}"
