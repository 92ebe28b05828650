import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.making.export.stage import export
from cogexp.making.quantize.stage import quantize
from cogexp.runtime.llama.files import GgufFile
from tests.evaluate.pupil import teach


@pytest.fixture(scope="session")
def pupil(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pupil")
    model, tokenizer = teach(folder / "model")
    cfg, store = QuantizingConfig(), Store(folder / "store")
    f16 = export(folder / "model", "pupil", cfg, store)
    q4 = quantize(f16, folder / "model", "Q4_0", cfg, None, store)
    return SimpleNamespace(model=model, tokenizer=tokenizer, f16=f16, q4=q4)


@pytest.fixture(scope="session")
def collapsed(pupil, tmp_path_factory):
    """A file whose logits are all NaN."""
    path = tmp_path_factory.mktemp("collapsed") / "nan.gguf"
    shutil.copyfile(pupil.f16.path, path)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["output_norm.weight"][:] = np.nan
    return GgufFile(path, "collapsed", "Q2_K", "plain")


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    from tests.tiny import CORPUS

    words = np.random.default_rng(0).choice(CORPUS.split(" "), 900)
    path = tmp_path_factory.mktemp("story") / "story.txt"
    path.write_text(" ".join(words) + "\n", encoding="utf-8")
    return path
