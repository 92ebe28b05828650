import numpy as np
import pytest
import torch

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.config.training import ModelConfig
from cogexp.core.store import Store
from cogexp.making.export.adapter import export_adapter
from cogexp.making.export.splitting import read_logits
from cogexp.making.export.stage import export
from cogexp.making.export.verify import Mismatch
from cogexp.models.lora import add_adapter, merge_adapter
from cogexp.models.parts import trainable
from cogexp.models.save import save_model
from cogexp.runtime.llama.child import run_in_child
from tests.making.export.models import random_model, save

IDS = list(range(40, 80))


def adapter_of(name, tokenizer, folder, spoil=lambda: None, **keys):
    """The adapter's file, its base's, and the logits that peft gives."""
    cfg, store = QuantizingConfig(), Store(folder / "store")
    base = save(folder / "base", random_model(name, len(tokenizer)), tokenizer)
    lora = ModelConfig(name="any", lora_rank=4, lora_alpha=6, **keys)
    model = add_adapter(random_model(name, len(tokenizer)), lora).eval()
    with torch.no_grad():
        for weight in trainable(model).values():
            weight.add_(0.05 * torch.randn_like(weight))
        wanted = model(torch.tensor([IDS])).logits[0].numpy()
    save_model(model, None, folder / "adapter")
    merged = merge_adapter(random_model(name, len(tokenizer)), folder / "adapter", folder)
    files = [
        export(x, x.name, cfg, store) for x in (base, save(folder / "merged", merged, tokenizer))
    ]
    spoil()
    return export_adapter(folder / "adapter", base, *files, cfg, store), files[0].path, wanted


@pytest.mark.parametrize("name", ["llama3", "granite4", "lfm2", "gpt2"])
def test_llama_cpp_with_the_adapter_gives_the_logits_of_peft(name, tokenizer, tmp_path):
    adapter, base, wanted = adapter_of(name, tokenizer, tmp_path)
    assert (
        np.abs(run_in_child(read_logits, base, IDS, adapter) - wanted).max() < 0.03 * wanted.std()
    )
    assert np.abs(run_in_child(read_logits, base, IDS) - wanted).max() > 0.3 * wanted.std()


def test_an_adapter_at_the_wrong_strength_is_caught(tokenizer, tmp_path):
    def spoil():
        config = tmp_path / "adapter" / "adapter_config.json"
        config.write_text(config.read_text().replace('"lora_alpha": 6', '"lora_alpha": 4'))

    with pytest.raises(Mismatch, match="adapter"):
        adapter_of("llama3", tokenizer, tmp_path, spoil)


def test_an_adapter_that_trains_embeddings_has_no_file(tokenizer, tmp_path, capsys):
    assert adapter_of("llama3", tokenizer, tmp_path, lora_embeddings=True)[0] is None
    assert "ships only merged" in capsys.readouterr().err
