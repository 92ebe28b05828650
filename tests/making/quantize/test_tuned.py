import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.config.training import TrainerConfig
from cogexp.core.errors import ConfigError, ModelError
from cogexp.core.store import Store
from cogexp.making.export.splitting import read_logits
from cogexp.making.export.stage import export
from cogexp.making.quantize.stage import quantize, within_reach
from cogexp.making.quantize.tuned import gradients
from cogexp.making.quantize.tuned.network import Network
from cogexp.making.quantize.tuned.study import general_text, own_packs
from cogexp.models import families
from cogexp.models.compute.device import Hardware
from cogexp.models.compute.grids import GRIDS
from cogexp.models.compute.packing import pack
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.header import read_header
from tests.making.export.models import config_of, random_model, save
from tests.making.quantize.test_stage import IDS, split_of, tensor_bytes
from tests.tiny import tiny_tokenizer

FAMILIES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma3-unusual",
    "gpt2",
    "granite4",
    "lfm2",
    "phi3",
]
SIZE = len(tiny_tokenizer())
CPU = Hardware(torch.device("cpu"), "fp32")
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
# Like real text, a few tokens make up most of it.
ROWS = np.random.default_rng(0).zipf(1.5, (65, 48)) % SIZE
CALIBRATION, UNSEEN = split_of(*ROWS[1:]), ROWS[0].tolist()


def saved(name, folder):
    model = random_model(name, SIZE, **({} if name == "gpt2" else {"intermediate_size": 256}))
    for weight in model.parameters():
        if weight.dim() == 2:  # at full size, attention is so sharp that any error flips it
            weight.data *= 0.5
    return model, save(folder / "model", model, tiny_tokenizer())


def divergence(reference, file):
    exact, found = (
        log_softmax(run_in_child(read_logits, item.path, UNSEEN), 1) for item in (reference, file)
    )
    return (np.exp(exact) * (exact - found)).sum(1).mean()


class Maker:
    def __init__(self, name, folder):
        self.folder, self.store = saved(name, folder)[1], Store(folder / "store")
        self.reference = export(self.folder, name, QuantizingConfig(), self.store)

    def __call__(self, level, method="tuned", device="cpu", data=CALIBRATION, save_steps=0, **keys):
        cfg = QuantizingConfig(**{"method": method, "tuning_tokens": 3072} | keys)
        return quantize(
            self.reference,
            self.folder,
            level,
            cfg,
            data,
            self.store,
            TrainerConfig(device=device, save_steps=save_steps),
            "fp32",
        )


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    return Maker("llama3", tmp_path_factory.mktemp("tuned"))


@pytest.mark.parametrize("name", [*FAMILIES, "granite", "smollm3"])
def test_the_sublayers_in_turn_are_transformers_model(name, tmp_path):
    model, folder = saved(name, tmp_path)
    network = Network(folder, CPU, tied=False)
    with torch.no_grad():
        batch = network.batch(pack(split_of(IDS[:81]).examples))
        hidden = network.enter(batch)
        for part in map(network.load, network.sublayers):
            hidden = part(hidden, batch)
        logits = network.logits(network.final_norm(hidden), network.head)
        torch.testing.assert_close(logits, model(batch.ids[None]).logits[0], atol=2e-4, rtol=0)


def test_the_gradients_foretell_the_divergence_that_an_error_causes(tmp_path):
    model, folder = saved("llama", tmp_path)
    network, rows = Network(folder, CPU, tied=False), torch.from_numpy(ROWS[:, :-1])
    error = 1e-3 * torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        backward = gradients.Backward(network, [network.batch(pack(split_of(*ROWS).examples))])
        down = next(backward.sublayers())[1][-1]
        foretold = (down.inputs[0] @ error.T * down.gradients[0]).sum(1).square().mean() / 2
        exact = model(rows).logits.double().log_softmax(-1)
        model.model.layers[-1].mlp.down_proj.weight += error
        changed = model(rows).logits.double().log_softmax(-1)
    measured = (exact.exp() * (exact - changed)).sum(-1).mean()
    assert float(foretold) == pytest.approx(float(measured), rel=0.15)


@pytest.mark.parametrize(
    ("name", "level"),
    list(
        zip(
            FAMILIES,
            ["Q4_0", "Q3_K_M", "Q4_1", "Q4_K_M", "IQ4_NL", "Q2_K", "Q4_K_M", "Q4_0", "Q4_0"],
            strict=True,
        )
    ),
)
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_llama_cpp_finds_the_tuned_file_closer_to_the_reference(name, level, device, tmp_path):
    make = Maker(name, tmp_path)
    tuned, imatrix = make(level, device=device), make(level, "imatrix")
    assert (tuned.method, tuned.path.stat().st_size) == ("tuned", imatrix.path.stat().st_size)
    assert divergence(make.reference, tuned) < 0.5 * divergence(make.reference, imatrix)


def test_types_without_a_grid_keep_the_imatrix_bytes(make):
    tuned, imatrix = make("IQ3_S"), make("IQ3_S", "imatrix")
    ours, theirs = tensor_bytes(tuned.path), tensor_bytes(imatrix.path)
    changed = {name for name in ours if ours[name] != theirs[name]}
    assert changed == {t.name for t in read_header(tuned.path).tensors if t.type_name in GRIDS}
    assert "token_embd.weight" in changed
    assert "blk.0.ffn_up.weight" not in changed


def test_a_target_size_is_filled_and_beats_the_level_of_that_size(make):
    level = make("Q4_0")
    size = level.path.stat().st_size
    sized = make(f"{size / 1e6:g}MB", "plain", target_mb=size / 1e6)
    assert 0.98 * size < sized.path.stat().st_size <= size
    assert sized.method == "tuned"
    assert divergence(make.reference, sized) < divergence(make.reference, level)


def test_a_target_that_is_too_small_names_one_that_works(make):
    with pytest.raises(ConfigError, match="too small") as refusal:
        make("0.1MB", target_mb=0.1)
    least = float(re.findall(r"target_mb=([\d.]+\d)", str(refusal.value))[-1])
    assert make(f"{least:g}MB", target_mb=least).path.stat().st_size <= least * 1e6


def test_the_file_follows_its_tokens_and_levels_share_their_study(make):
    def studies():
        return len(list(make.store.root.glob("sensitivity/*/entry.json")))

    key = make("Q4_0").key
    before = studies()
    make("Q8_0")
    assert studies() == before
    assert make("Q4_0", tuning_tokens=256, data=split_of(IDS[:3])).key != key
    assert studies() == before + 1


def test_a_shared_prompt_does_not_use_up_the_tokens(make):
    split = split_of(*([*IDS[:100], n, *row[:10]] for n, row in enumerate(ROWS)))
    packs = own_packs(split, 2048, read_header(make.reference.path))
    assert sum(len(item.labels) for item in packs) == len(ROWS) * 110


def test_an_architecture_that_cannot_be_tuned_gets_an_imatrix(capsys):
    cfg = QuantizingConfig(method="tuned")
    assert within_reach(cfg, config_of("granite4")).method == "tuned"
    hybrid = config_of("granite4", layer_types=["mamba", "attention"])
    assert within_reach(cfg, hybrid).method == "imatrix"
    assert "method=imatrix" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"olmo2 model .* gguf_eval\.target_mb"):
        within_reach(QuantizingConfig(target_mb=5), config_of("olmo2"))


def test_a_description_that_misses_a_multiplier_stops_the_tuner(tmp_path, monkeypatch):
    careless = replace(families.FAMILIES["granite"], multipliers=lambda _: families.Multipliers())
    monkeypatch.setitem(families.FAMILIES, "granite", careless)
    with pytest.raises(ModelError, match="cannot be tuned: taken apart"):
        Network(saved("granite", tmp_path)[1], CPU, tied=False)


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("name", ["llama", "granite4", "lfm2"])
def test_the_general_text_is_drawn_with_all_that_came_before_in_view(name, tmp_path, monkeypatch):
    model, folder = saved(name, tmp_path)
    monkeypatch.setattr(torch, "rand", lambda *size, generator: torch.full(size, 0.5))
    row = general_text(folder, name, 1, CPU, Store(tmp_path / "store"))[0].ids[:24].tolist()
    mass = model.eval()(torch.tensor([row])).logits[0].softmax(-1).cumsum(-1)
    medians = (mass < 0.5).sum(-1)
    assert (medians[1:-1] - torch.tensor(row[2:])).abs().max() <= 1  # a tie may round either way
