import json

import pytest

from cogexp.core.config.data import DataConfig
from cogexp.core.store import Store
from cogexp.data.prepare import prepare
from tests.data.families import family_tokenizer


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def tokenizer():
    return family_tokenizer("smollm2")


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text, or rows as JSON Lines, and gives the path."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def prepared(save, store):
    """Gives the data of these rows, with none held out."""

    def run(tokenizer, rows, **keys):
        return prepare(DataConfig(save("a.jsonl", rows), eval_fraction=0, **keys), tokenizer, store)

    return run
