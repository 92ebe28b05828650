import subprocess

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.errors import DataError
from cogexp.core.store import Store
from cogexp.data.examples import Example, Split
from cogexp.making.export.splitting import read_logits
from cogexp.making.export.stage import export
from cogexp.making.export.verify import logit_error
from cogexp.making.quantize.calibration import read_imatrix
from cogexp.making.quantize.stage import quantize
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.files import weigh
from cogexp.runtime.llama.header import read_header
from tests.making.export.models import TEXT, random_model, save
from tests.tiny import tiny_tokenizer

IMATRIX = QuantizingConfig(method="imatrix")
IDS = tiny_tokenizer().encode(TEXT)


def split_of(*rows):
    examples = [Example(np.array(ids, np.int32), np.ones(len(ids), bool)) for ids in rows]
    return Split(examples, [], [], "key", "records", 0, 0)


CALIBRATION = split_of(IDS[:200], IDS[200:203], IDS[203:400])


def tensor_bytes(path):
    data = path.read_bytes()
    return {t.name: data[t.offset : t.offset + t.size] for t in read_header(path).tensors}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def calibrated(reference, model, store):
    return quantize(reference, model, "Q4_0", IMATRIX, CALIBRATION, store)


def test_rows_that_do_not_fit_a_level_fall_back(tmp_path):
    tokenizer, cfg, store = tiny_tokenizer(), QuantizingConfig(), Store(tmp_path / "store")
    narrow = random_model("llama3", len(tokenizer), intermediate_size=96)
    folder = save(tmp_path / "model", narrow, tokenizer)
    file = quantize(export(folder, "narrow", cfg, store), folder, "Q2_K", cfg, None, store)

    fallen = {t.name for t in read_header(file.path).tensors if t.type_name == "Q4_0"}
    assert fallen == {"blk.0.ffn_down.weight", "blk.1.ffn_down.weight"}
    assert (file.level, weigh(file.path).fallback_tensors) == ("Q2_K", 2)


def test_the_matrix_holds_each_inputs_mean_square(calibrated, model):
    network = AutoModelForCausalLM.from_pretrained(model)
    layers = network.model.layers
    watched = {
        "blk.0.attn_k.weight": layers[0].self_attn.k_proj,
        "blk.1.attn_output.weight": layers[1].self_attn.o_proj,
        "blk.1.ffn_down.weight": layers[1].mlp.down_proj,
    }
    seen = {module: [] for module in watched.values()}
    for module in seen:
        module.register_forward_pre_hook(lambda module, args: seen[module].append(args[0][0]))
    with torch.no_grad():
        for example in CALIBRATION.examples:
            network(torch.tensor(example.ids)[None].long())

    importance = read_imatrix(*calibrated.companions)
    assert len(importance) == 2 * 7
    for name, module in watched.items():
        wanted = torch.cat(seen[module]).square().mean(0)
        np.testing.assert_allclose(importance[name], wanted, rtol=0.02)


def test_the_matrix_lowers_the_error_on_other_text(calibrated, reference, model, store):
    plain = quantize(reference, model, "Q4_0", QuantizingConfig(), None, store)
    exact, without, with_matrix = (
        run_in_child(read_logits, file.path, IDS[400:600])
        for file in (reference, plain, calibrated)
    )
    assert (plain.method, calibrated.method) == ("plain", "imatrix")
    assert logit_error(exact, with_matrix) < 0.9 * logit_error(exact, without)


def test_llama_quantize_reads_the_matrix(calibrated, reference, llama_tool, tmp_path):
    def theirs(*options):
        command = [llama_tool("llama-quantize"), *options, reference.path, tmp_path / "q", "Q4_0"]
        subprocess.run([*command, "1"], check=True, capture_output=True)
        return tensor_bytes(tmp_path / "q")

    def share_alike(other):
        name = "blk.1.attn_q.weight"
        ours = tensor_bytes(calibrated.path)[name]
        return np.mean(np.frombuffer(ours, np.uint8) == np.frombuffer(other[name], np.uint8))

    # Two builds break a few ties differently.
    assert share_alike(theirs("--imatrix", *calibrated.companions)) > 0.99
    assert share_alike(theirs()) < 0.9


def test_levels_share_one_matrix_and_iq_levels_work(calibrated, reference, model, store):
    file = quantize(reference, model, "IQ2_XXS", IMATRIX, CALIBRATION, store)
    assert file.companions == calibrated.companions
    assert weigh(file.path).bits_per_weight < 3.2
    assert np.isfinite(run_in_child(read_logits, file.path, IDS[:20])).all()


def test_the_file_follows_the_tokens_calibrated_on(calibrated, reference, model, store):
    def key(split, **keys):
        cfg = QuantizingConfig(method="imatrix", **keys)
        return quantize(reference, model, "Q4_0", cfg, split, store).key

    assert key(CALIBRATION, calibration_tokens=400) == calibrated.key
    assert key(split_of(IDS[:300])) != calibrated.key  # longer than the model's context, too


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (None, "gguf_eval.calibration"),
        (split_of(), "no training data"),
        (split_of([1, 9999]), "9999"),
    ],
)
def test_unusable_calibration_data_is_refused(split, message, reference, model, store):
    with pytest.raises(DataError, match=message):
        quantize(reference, model, "Q4_0", IMATRIX, split, store)


def test_a_level_stays_greedy(calibrated, reference, model, store):
    plain = quantize(reference, model, "Q8_0", QuantizingConfig(), None, store)
    for file in (plain, calibrated):
        assert read_header(file.path).metadata["general.sampling.temp"] == 0
