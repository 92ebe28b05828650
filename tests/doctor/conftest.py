import pytest

from tests.doctor.talker import save_talker


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A sound F16 chat model. Do not write to it."""
    return save_talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture
def broken(tmp_path):
    return tmp_path / "broken.gguf"
