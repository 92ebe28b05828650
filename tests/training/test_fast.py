import numpy as np
import pytest
import torch

from cogexp.core.config.training import ModelConfig
from cogexp.data.examples import Example
from cogexp.models.compute import attention, matmul, packing
from cogexp.models.compute.device import Hardware
from cogexp.models.lora import add_adapter
from cogexp.models.memory import MemoryLanguageModel
from cogexp.models.parts import trainable
from cogexp.training.fast import objective
from cogexp.training.fast.choice import choose_objective
from cogexp.training.fast.objective import PackedObjective
from cogexp.training.losses import count_trained
from cogexp.training.objective import Objective
from tests.training.helpers import (
    CPU,
    FAMILIES,
    VOCABULARY,
    random_examples,
    random_model,
    reference_loss,
)

FP32 = Hardware(CPU, "fp32")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def loss_and_gradients(objective, examples, budget=10_000, hardware=FP32):
    objective.zero_grad()
    total = 0.0
    for group in objective.split(examples, budget):
        with objective.active():
            with hardware.autocast():
                loss = objective(group, 1 / count_trained(examples))
            loss.backward()
        total += loss.item()
    return total, {name: weight.grad.cpu() for name, weight in trainable(objective.model).items()}


def assert_as_transformers(model, objective, examples, budget=10_000):
    loss, grads = loss_and_gradients(objective, examples, budget)
    model.to(CPU).zero_grad()
    expected = reference_loss(model, examples)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in trainable(model).items():
        torch.testing.assert_close(grads[name], weight.grad, rtol=1e-3, atol=2e-6, msg=name)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shared", [False, True])
def test_loss_and_every_gradient_are_those_of_transformers(family, shared):
    model = random_model(family)
    for seed, budget in enumerate([10_000, 120, 1]):
        examples = random_examples(seed, shared=shared)
        assert_as_transformers(model, PackedObjective(model, CPU), examples, budget)
        assert_as_transformers(model, Objective(model, CPU), examples, budget)


@needs_cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_gives_the_same_gradients(family):
    model = random_model(family).cuda()
    objective = PackedObjective(model, torch.device("cuda"))
    assert_as_transformers(model, objective, random_examples(0, shared=True))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("embeddings", [False, True])
def test_lora_takes_the_fast_path_with_the_same_gradients(family, embeddings):
    cfg = ModelConfig(name="any", lora_rank=4, lora_embeddings=embeddings)
    model = add_adapter(random_model(family), cfg).eval()
    with torch.no_grad():  # peft starts half of each adapter at zero, which would hide the other
        for weight in trainable(model).values():
            weight.add_(0.1 * torch.randn_like(weight))
    examples = random_examples(3, shared=True)
    objective = choose_objective(model, FP32, examples, 200, fast=True)
    assert isinstance(objective, PackedObjective)
    assert_as_transformers(model, objective, examples)


def test_gradient_checkpointing_changes_nothing():
    model = random_model().train()
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    assert_as_transformers(model, PackedObjective(model, CPU), random_examples(1, shared=True))


@pytest.mark.parametrize("onednn", [False, True])
def test_either_matrix_library_and_many_chunks_of_logits(monkeypatch, onednn):
    if onednn and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: onednn)
    monkeypatch.setattr(objective, "_CHUNK_BYTES", 44 * VOCABULARY)
    monkeypatch.setattr(objective, "_CACHED_LOGITS", 3 * VOCABULARY)
    model = random_model("phi")  # its head has a bias
    assert_as_transformers(model, PackedObjective(model, CPU), random_examples(2))


def test_bf16_gradients_stay_near_those_in_fp32():
    model, examples = random_model(), random_examples(0, shared=True)
    objective = PackedObjective(model, CPU)
    exact_loss, exact = loss_and_gradients(objective, examples)
    loss, rounded = loss_and_gradients(objective, examples, hardware=Hardware(CPU, "bf16"))
    assert loss != exact_loss
    assert loss == pytest.approx(exact_loss, rel=0.01)
    for name, grad in exact.items():
        assert (rounded[name] - grad).norm() < 0.1 * grad.norm(), name


def example(ids, first_trained):
    return Example(np.array(ids, np.int32), np.arange(len(ids)) >= first_trained)


def test_a_pack_worked_out_by_hand():
    pack = packing.pack([example([5, 6, 8, 9], 3), example([7, 1], 1), example([5, 6, 7, 3], 2)])
    assert pack.ids.tolist() == [5, 6, 7, 8, 7]
    assert pack.positions.tolist() == [0, 1, 2, 2, 0]
    assert pack.ends.tolist() == [4, 4, 3, 4, 5]
    assert pack.predictors.tolist() == [3, 4, 1, 2]
    assert pack.labels.tolist() == [9, 1, 7, 3]


def test_each_group_computes_its_prefix_once_even_past_the_budget():
    examples = [example([first] * 500 + [n, 1, 2], 501) for n in range(8) for first in (50, 60)]
    groups = packing.split(examples, budget=100)
    assert [len(packing.pack(group).ids) for group in groups] == [516, 516]


@pytest.mark.parametrize(("prefix", "sizes"), [(0, [4] * 4), (20, [6, 6, 4]), (500, [8, 8])])
def test_a_prefix_raises_the_budget_by_its_length_to_double_at_most(prefix, sizes):
    examples = [example([50] * prefix + [n] * 11, prefix + 1) for n in range(16)]  # 10 own inputs
    assert list(map(len, packing.split(examples, budget=40))) == sizes


def test_attention_dropout_has_the_right_gradient():
    pack = packing.pack(random_examples(0, count=3, shared=True, longest=40))
    layout, length = attention.Layout(pack, CPU), len(pack.ids)
    inputs = [torch.randn(1, heads, length, 4, requires_grad=True) for heads in (4, 2, 2)]
    probe, directions = torch.randn(1, length, 4, 4), [torch.randn_like(x) for x in inputs]

    def value(shift, dropout=0.3):
        torch.manual_seed(1)
        moved = [x + shift * direction for x, direction in zip(inputs, directions, strict=True)]
        output, _ = attention.packed_attention(
            None, *moved, None, packed_layout=layout, dropout=dropout
        )
        return (output * probe).sum()

    grads = torch.autograd.grad(value(0), inputs)
    slope = sum((grad * direction).sum() for grad, direction in zip(grads, directions, strict=True))
    assert slope.item() == pytest.approx(((value(1e-2) - value(-1e-2)) / 2e-2).item(), rel=0.01)
    assert value(0).item() != pytest.approx(value(0, dropout=0).item())


@pytest.mark.parametrize("window", [None, 9])
def test_the_masks_for_cuda_mean_what_the_blocks_do(window):
    layout = attention.Layout(packing.pack(random_examples(4, shared=True)), CPU)
    inputs = [torch.randn(1, heads, len(layout.pack.ids), 8) for heads in (4, 2, 2)]
    ours, _ = attention.packed_attention(
        None, *inputs, None, packed_layout=layout, scaling=0.3, sliding_window=window
    )
    masks = layout.masks(window, torch.float32)
    assert {type(keys) for keys, _ in masks} == {slice, torch.Tensor}
    torch.testing.assert_close(ours, attention.masked_attention(*inputs, masks, 0.3, 0.0))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fast_path_is_the_default(family):
    model, examples = random_model(family), random_examples(0)
    assert type(choose_objective(model, FP32, examples, 90, fast=True)) is PackedObjective
    assert type(choose_objective(model, FP32, examples, 90, fast=False)) is Objective


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: MemoryLanguageModel(VOCABULARY, width=16), "has state"),
        (lambda: random_model("cohere"), "its loss is"),
        (lambda: random_model("granitemoehybrid", layer_types=["mamba", "attention"]), "recurrent"),
        (lambda: random_model("phi3", original_max_position_embeddings=64), "row's length"),
        (lambda: random_model("gemma2"), "soft cap"),
        (lambda: random_model("bloom"), "cannot be replaced"),
    ],
)
def test_a_model_that_would_differ_takes_the_plain_path_and_is_told_why(build, reason, capsys):
    model, examples = build(), random_examples(0)
    objective = choose_objective(model, FP32, examples, 90, fast=True)
    assert type(objective) is Objective
    assert reason in capsys.readouterr().err
    assert objective(examples[:1], 1.0).isfinite()


def test_a_window_beyond_the_short_probes_is_still_checked(monkeypatch):
    monkeypatch.setattr(attention.Layout, "_blocks", _without_window(attention.Layout._blocks))
    model, examples = random_model("mistral", sliding_window=60), random_examples(0)
    assert type(choose_objective(model, FP32, examples, 50, fast=True)) is PackedObjective
    assert type(choose_objective(model, FP32, examples, 200, fast=True)) is Objective


def _without_window(blocks):
    return lambda layout, window: blocks(layout, None)


def test_the_model_is_left_as_it_was_found():
    model, examples = random_model(), random_examples(0)
    before = reference_loss(model, examples)
    with pytest.raises(ZeroDivisionError), PackedObjective(model, CPU).active():
        raise ZeroDivisionError
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(reference_loss(model, examples), before)
