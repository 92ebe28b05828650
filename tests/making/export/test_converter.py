"""Against llama.cpp's own converter, and through it."""

import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import torch

import cogexp
from cogexp.core.errors import CogexpError, ConfigError, ExportError
from cogexp.making.export import converter as pinned
from cogexp.making.export.converter import Converter
from cogexp.making.export.verify import Mismatch
from cogexp.models.tokenizer import load_tokenizer
from cogexp.runtime.llama.activations import sum_squared_inputs
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.header import read_header
from cogexp.runtime.llama.jobs import Runtime
from tests.making.export.models import from_pieces, random_model, save
from tests.making.export.test_writer import written
from tests.tiny import tiny_tokenizer

# One interpreter for all the folders, since the converter's imports take most of its time.
CONVERT_EACH = """
import runpy, sys
source, *folders = sys.argv[1:]
sys.path.insert(0, source)
for folder in folders:
    sys.argv = ["convert", folder, "--outtype", "f16", "--outfile", folder + "/theirs.gguf"]
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def tensors_of(path):
    header = read_header(path)
    kinds = {"F16": np.float16, "F32": np.float32}
    return {
        tensor.name: np.fromfile(
            path, kinds[tensor.type_name], tensor.elements, offset=tensor.offset
        ).reshape(tensor.shape[::-1])
        for tensor in header.tensors
    }


@pytest.fixture(scope="module")
def converter():
    try:
        return pinned.fetch_converter()
    except ExportError as error:
        pytest.skip(str(error))


def test_the_converter_is_of_the_pinned_release():
    assert version("llama-cpp-python") == pinned.RELEASE


def test_without_an_index_the_message_says_what_to_download(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(ExportError, match=f"Download {pinned.ARCHIVE}.* put it in {tmp_path}"):
        pinned.fetch_converter()
    (tmp_path / "cogexp" / pinned.ARCHIVE).write_bytes(b"another file")
    with pytest.raises(ExportError, match="SHA-256"):
        pinned.fetch_converter()


def test_an_architecture_that_llama_cpp_lacks_is_refused_before_training(
    converter, tmp_path, tokenizer
):
    folder = save(tmp_path / "opt", random_model("opt", len(tokenizer)), tokenizer)
    keys = (
        f"model.name={folder}",
        f"store={tmp_path / 'store'}",
        f"hydra.run.dir={tmp_path / 'run'}",
    )
    with pytest.raises(CogexpError, match=r"OPTForCausalLM is not supported.*gguf_eval=none"):
        cogexp.run(
            *keys, "logger=none", data=[{"prompt": f"a {n}", "completion": "b"} for n in range(9)]
        )
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_our_tensors_are_the_converters(llama_source, hub_model, pieces, tmp_path):
    # The converter takes only the byte-level tokenizers that it knows.
    gpt2 = load_tokenizer(hub_model("openai-community/gpt2", weights=False))
    models = {"gpt2": (gpt2, {"n_ctx": 96})}
    for name in ("llama", "llama3", "mistral", "qwen2", "qwen3", "gemma3", "granite", "smollm3"):
        models[name] = (from_pieces(pieces, "each"), {})
    folders = [
        save(tmp_path / name, random_model(name, len(tokenizer), **changes), tokenizer)
        for name, (tokenizer, changes) in models.items()
    ]
    done = subprocess.run(
        [sys.executable, "-c", CONVERT_EACH, llama_source, *folders], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]

    for folder in folders:
        ours = tensors_of(written(folder, models[folder.name][0]))
        theirs = tensors_of(folder / "theirs.gguf")
        assert ours.keys() == theirs.keys()
        for name, values in ours.items():
            rounding = 1e-6 if name == "rope_freqs.weight" else 0  # computed, not copied
            np.testing.assert_allclose(values, theirs[name], rounding, err_msg=name, strict=True)


def test_another_architecture_goes_through_the_converter(converter, tmp_path, exported):
    tokenizer = tiny_tokenizer()  # which the converter's own table would refuse
    model = random_model("mixtral", len(tokenizer), num_local_experts=4)
    path = exported(save(tmp_path / "model", model, tokenizer))

    metadata = read_header(path).metadata
    assert metadata["llama.expert_count"] == 4
    assert metadata["tokenizer.chat_template"] == tokenizer.chat_template

    # The importance matrix knows no architectures: each expert counts the tokens sent to it.
    ids = list(range(300, 340))
    found = run_in_child(sum_squared_inputs, path, [ids], Runtime(context=64))
    routes = model(torch.tensor([ids]), output_router_logits=True).router_logits[0]
    sent = torch.bincount(routes.topk(2).indices.flatten(), minlength=4).tolist()
    assert found["blk.0.ffn_down_exps.weight"].counts.tolist() == sent
    to_experts, to_router = found["blk.0.ffn_up_exps.weight"], found["blk.0.ffn_gate_inp.weight"]
    np.testing.assert_allclose(to_experts.sums.sum(0), 2 * to_router.sums[0], rtol=1e-4)


def test_a_converters_file_is_verified_too(tokenizer, tmp_path, exported):
    other = exported(save(tmp_path / "other", random_model("llama", len(tokenizer)), tokenizer))
    script = tmp_path / "convert.py"
    script.write_text(f"import shutil, sys; shutil.copy({str(other)!r}, sys.argv[-1])")
    folder = save(tmp_path / "model", random_model("qwen3", len(tokenizer)), tokenizer)
    with pytest.raises(Mismatch, match="logits"):
        exported(folder, converter=str(script))


def test_a_missing_or_failing_converter_is_named(tokenizer, tmp_path, exported):
    folder = save(tmp_path / "model", random_model("olmo2", len(tokenizer)), tokenizer)
    with pytest.raises(ConfigError, match=r"convert_hf_to_gguf\.py does not exist"):
        exported(folder, converter=str(tmp_path))
    (tmp_path / "convert_hf_to_gguf.py").write_text("raise SystemExit('Model X is not supported')")
    with pytest.raises(ExportError, match=r"Model X is not supported\. Try a newer llama\.cpp"):
        exported(folder, converter=str(tmp_path))


def test_the_key_follows_the_converters_packages(tmp_path):
    (tmp_path / "convert_hf_to_gguf.py").write_text("import conversion")
    before = Converter(str(tmp_path)).key()
    (tmp_path / "conversion").mkdir()
    (tmp_path / "conversion" / "llama.py").write_text("fixed = True")
    assert Converter(str(tmp_path)).key() != before
