import os
import shutil
from pathlib import Path

import pytest

from cogexp.core.libraries import quieten

quieten()
# Tiny models gain nothing from threads, and test processes run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("COGEXP_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the public test data is not in {folder}; set COGEXP_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def hub_model():
    """Gives the folder of a real model, or skips where it cannot be downloaded."""
    from cogexp.core.errors import ModelError
    from cogexp.models.source import locate

    def folder(name="HuggingFaceTB/SmolLM2-135M-Instruct", weights=True):
        try:
            return locate(name, weights=weights).folder
        except ModelError as error:
            pytest.skip(str(error))

    return folder


@pytest.fixture(scope="session")
def llama_tool():
    """Gives the path of one of llama.cpp's own programs, or skips."""

    def find(name):
        path = shutil.which(name)
        if path is None:
            pytest.skip(f"{name} is not on PATH; conda-forge's llama.cpp package has it")
        return path

    return find


@pytest.fixture(scope="session")
def llama_source():
    """llama.cpp's source tree, for its converter."""
    folder = os.environ.get("LLAMA_CPP_SOURCE")
    if not folder:
        pytest.skip("LLAMA_CPP_SOURCE does not name a copy of llama.cpp's source")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random two-layer Llama with a ChatML tokenizer. Do not write to it."""
    from tests.tiny import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("tiny_llama"))
