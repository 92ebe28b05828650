import pytest

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.making.export.stage import export
from tests.making.export.models import random_model, save
from tests.tiny import tiny_tokenizer


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    tokenizer = tiny_tokenizer()
    built = random_model("llama", len(tokenizer), intermediate_size=256)
    for name, weight in built.named_parameters():
        if "layernorm" in name:  # a few large inputs, as real models have
            weight.data *= 0.1
            weight.data[::16] *= 20
    return save(tmp_path_factory.mktemp("model"), built, tokenizer)


@pytest.fixture(scope="session")
def reference(model, tmp_path_factory):
    return export(model, "model", QuantizingConfig(), Store(tmp_path_factory.mktemp("store")))
