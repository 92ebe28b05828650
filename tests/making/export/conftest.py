import pytest

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.making.export.stage import export
from tests.making.export.models import train_pieces
from tests.tiny import tiny_tokenizer


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    return train_pieces(tmp_path_factory.mktemp("pieces"))


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def exported(tmp_path):
    """Exports a folder, and gives the path of the verified file."""

    def run(folder, tokenizer=None, **keys):
        store = Store(tmp_path / "store")
        return export(folder, str(folder), QuantizingConfig(**keys), store, tokenizer).path

    return run
