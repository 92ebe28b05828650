from types import SimpleNamespace

import numpy as np
import pytest

from cogexp.making.quantize import trained
from cogexp.making.quantize.tuned import tuner
from cogexp.making.quantize.tuned.study import own_packs
from cogexp.models.compute.grids import GRIDS
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.header import read_header
from cogexp.training import distillation
from cogexp.training.loop import Progress
from tests.making.quantize.in_child import through_ggml
from tests.making.quantize.test_stage import tensor_bytes
from tests.making.quantize.test_tuned import CALIBRATION, ROWS, Maker, divergence

TOKENS = {"tuning_tokens": 512, "training_tokens": 9000}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    return Maker("qwen3", tmp_path_factory.mktemp("trained"))


@pytest.mark.parametrize("level", ["Q2_K", "Q2_0", "Q1_0", "IQ4_XS"])
def test_ggml_reads_back_the_weights_that_were_trained_and_they_beat_the_tuned(
    level, make, monkeypatch
):
    plans, run = [], distillation.run
    monkeypatch.setattr(
        distillation, "run", lambda plan, state: plans.append(plan) or run(plan, state)
    )
    file = make(level, "trained", **TOKENS)
    weights = {name: x.detach().numpy() for x, name, *_ in trained._matrices_of(plans[0].model)}
    stored = tensor_bytes(file.path)
    assert read_header(file.path).metadata["general.sampling.temp"] == 0
    for tensor in read_header(file.path).tensors:
        if tensor.name in ("token_embd.weight", "blk.0.attn_v.weight", "blk.1.ffn_down.weight"):
            assert tensor.type_name in GRIDS
            data = {tensor.type: np.frombuffer(stored[tensor.name], np.uint8).copy()}
            [(decoded, _)] = run_in_child(through_ggml, data, weights[tensor.name])
            np.testing.assert_array_equal(decoded, weights[tensor.name])
    assert divergence(make.reference, file) < divergence(make.reference, make(level, **TOKENS))


def test_a_training_that_does_harm_leaves_the_tuned_values(make, monkeypatch, capsys):
    monkeypatch.setattr(trained, "_FINE", (0, trained.Rates(0.01, 0.5, 0.5)))
    tuned, file = (make("Q5_0", method, **TOKENS) for method in ("tuned", "trained"))
    assert file.path.read_bytes() == tuned.path.read_bytes()
    assert "keeps its tuned values" in capsys.readouterr().err


def test_a_long_training_from_a_good_start_changes_few_integers_and_gains(make, monkeypatch):
    monkeypatch.setattr(trained, "_FINE", (0, trained.Rates(0.1, 5e-4, 1e-4)))
    keys = TOKENS | {"training_tokens": 60_000}
    tuned, learnt = (make("Q4_0", method, **keys) for method in ("tuned", "trained"))
    before, after = (
        np.frombuffer(tensor_bytes(file.path)["blk.1.ffn_up.weight"], np.uint8).reshape(-1, 18)
        for file in (tuned, learnt)
    )
    assert (before[:, :2] != after[:, :2]).any()  # a block is a scale, then 32 integers
    assert (before[:, 2:] != after[:, 2:]).mean() < 0.01
    assert divergence(make.reference, learnt) < divergence(make.reference, tuned)


def test_training_takes_rows_that_the_tuner_was_not_fitted_to_first(make, monkeypatch):
    plans, untrained = [], SimpleNamespace(progress=Progress(0))
    monkeypatch.setattr(distillation, "run", lambda plan, state: plans.append(plan) or untrained)
    for tokens in (1000, 10**6):
        make("Q4_0", "trained", tuning_tokens=512, training_tokens=tokens)
    short, long = ({tuple(x.ids.tolist()) for x in plan.batches.examples} for plan in plans)
    own = {tuple(row) for row in ROWS[1:]}
    packs = own_packs(CALIBRATION, 512 * 2 // 3, read_header(make.reference.path))
    tuned_on = " ".join(f" {n} " for pack in packs for n in pack.ids.tolist())
    fitted = {row for row in own if " ".join(f" {n} " for n in row[:-1]) in tuned_on}
    assert fitted and short & own and not short & fitted
    assert own <= long


@pytest.mark.parametrize(
    ("method", "owner", "name", "stop"),
    [("tuned", tuner, "round_matrix", 9), ("trained", trained.GridAdam, "step", 4)],
)
def test_a_level_goes_on_after_a_stop_to_the_same_bytes(
    method, owner, name, stop, tmp_path, monkeypatch
):
    whole, stopped = (Maker("llama", tmp_path / x) for x in "ab")
    calls, real, stop_at = [], getattr(owner, name), None

    def counted(*arguments, **options):
        calls.append(1)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    monkeypatch.setattr(tuner, "_SECONDS_BETWEEN_SAVES", 0)
    wanted, every = whole("Q4_0", method, **TOKENS).path.read_bytes(), len(calls)
    calls, stop_at = [], stop
    with pytest.raises(KeyboardInterrupt):
        stopped("Q4_0", method, save_steps=2, **TOKENS)
    calls, stop_at = [], None
    assert stopped("Q4_0", method, **TOKENS).path.read_bytes() == wanted
    assert len(calls) < every
