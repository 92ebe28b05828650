import json

import pytest

from cogexp.core.store import Store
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
