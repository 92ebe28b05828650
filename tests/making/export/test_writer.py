import json

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from cogexp.core.errors import ExportError, ModelError
from cogexp.making.export.vocabulary import read_vocabulary
from cogexp.making.export.writer import write_gguf
from cogexp.models.loading import read_config
from cogexp.runtime.llama.header import read_header
from tests.making.export.models import random_model, save


def written(folder, tokenizer, level="F16"):
    config, path = read_config(folder), folder / f"{level}.gguf"
    write_gguf(folder, config, read_vocabulary(tokenizer, config, config.vocab_size), level, path)
    return path


def edit_weights(folder, edit):
    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def names_in(path):
    return {tensor.name for tensor in read_header(path).tensors}


@pytest.fixture
def tied(tmp_path, tokenizer):
    return save(tmp_path / "tied", random_model("llama3", len(tokenizer)), tokenizer)


def test_every_layout_of_a_checkpoint_gives_the_same_file(tokenizer, tmp_path):
    model = random_model("gpt2", len(tokenizer))
    whole = save(tmp_path / "whole", model, tokenizer)
    shards = save(tmp_path / "shards", model, tokenizer, max_shard_size="1MB")
    assert len(list(shards.glob("*.safetensors"))) > 2
    # As GPT-2 was first published: a pickle, with no prefix and with its attention masks.
    old = tmp_path / "old"
    model.config.save_pretrained(old)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 96, 96)}
    torch.save(model.transformer.state_dict() | masks, old / "pytorch_model.bin")

    assert len({written(folder, tokenizer).read_bytes() for folder in (whole, shards, old)}) == 1


def test_a_tied_head_is_stored_once_unless_it_was_trained_apart(tied, tokenizer, exported):
    embeddings = "model.embed_tokens.weight"
    assert "output.weight" not in names_in(written(tied, tokenizer))
    edit_weights(tied, lambda w: w.update({"lm_head.weight": w[embeddings].clone()}))
    assert "output.weight" not in names_in(written(tied, tokenizer))
    edit_weights(tied, lambda w: w.update({"lm_head.weight": w[embeddings].flip(0)}))
    assert "output.weight" in names_in(exported(tied))


def test_bf16_keeps_bf16_weights_exactly(tokenizer, tmp_path, exported):
    model = random_model("gemma3", len(tokenizer)).bfloat16()
    path = exported(save(tmp_path / "model", model, tokenizer), reference="BF16")

    assert path.name == "BF16.gguf"
    tensor = next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.1.ffn_up.weight")
    assert tensor.tensor_type == gguf.GGMLQuantizationType.BF16
    values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    assert torch.equal(values, model.model.layers[1].mlp.up_proj.weight.float())


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda w: w[UP][3, 4].fill_(1e5), ExportError, "ffn_up.weight.*reference=BF16"),
        (lambda w: w[UP][3, 4].fill_(torch.nan), ExportError, "ffn_up.weight holds NaN"),
        (lambda w: w.pop(UP), ModelError, f"lack the tensor {UP}"),
        (lambda w: w.update({UP: w[UP][:8]}), ModelError, r"shape \[8, 256\].*\[512, 256\]"),
        (lambda w: w.update({UP: w[UP].to(torch.uint8)}), ModelError, "already quantized"),
    ],
)
def test_bad_weights_are_named(edit, error, message, tied, tokenizer):
    edit_weights(tied, edit)
    with pytest.raises(error, match=message):
        written(tied, tokenizer)


def test_damaged_and_missing_files_are_named(tied, tokenizer):
    weights = tied / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match=r"model\.safetensors cannot be read"):
        written(tied, tokenizer)
    weights.unlink()
    with pytest.raises(ModelError, match=r"holds no model\.safetensors"):
        written(tied, tokenizer)
    index = {"weight_map": {UP: "lost.safetensors"}}
    (tied / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match=r"lost\.safetensors cannot be read"):
        written(tied, tokenizer)
    (tied / "config.json").write_text("{")
    with pytest.raises(ModelError, match=r"cannot read config\.json"):
        written(tied, tokenizer)
