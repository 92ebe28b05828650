import pytest

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.making.export.stage import export


@pytest.fixture(scope="session")
def lively(tmp_path_factory):
    """A random model whose next token depends on all before it, and its F16 file."""
    from transformers import AutoModelForCausalLM

    from tests.tiny import save_tiny_llama

    folder = tmp_path_factory.mktemp("lively")
    save_tiny_llama(
        folder / "model", hidden_size=96, initializer_range=0.15, tie_word_embeddings=False
    )
    file = export(folder / "model", "lively", QuantizingConfig(), Store(folder / "store"))
    return AutoModelForCausalLM.from_pretrained(folder / "model"), file.path
