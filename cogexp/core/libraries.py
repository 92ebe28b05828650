"""How cogexp's commands treat the libraries under them."""

import logging
import os
from importlib import import_module
from types import ModuleType

from cogexp.core.errors import ConfigError


def quieten() -> None:
    """Turn off libraries' advice, bars and Hub kernels, unless the environment asks for them.

    Libraries read these on import, so commands call this first.
    """
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
        "DATASETS_VERBOSITY": "error",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # transformers' bars go by this one too
        "HF_HUB_VERBOSITY": "error",
        "WANDB_SILENT": "true",
        # On a GPU, each train() and eval() would swap layers for code that it fetches from the Hub.
        "USE_HUB_KERNELS": "NO",
    }.items():
        os.environ.setdefault(name, value)
    logging.getLogger("gguf").setLevel(logging.ERROR)


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import a library that only one of cogexp's extras installs."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{needed_by} needs the {error.name} package. Install cogexp with its [{extra}] extra: "
            f'in a checkout, .venv/bin/pip install -c constraints.txt -e ".[{extra}]"'
        ) from error
