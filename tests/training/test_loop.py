import math
import os
import signal

import pytest
import torch
import transformers

from cogexp.core.config.training import OptimizerConfig, TrainerConfig
from cogexp.core.errors import ConfigError, TrainingError
from cogexp.models.compute.device import Hardware, choose_hardware
from cogexp.training.checkpoints import Checkpoints
from cogexp.training.learner import build_optimizer, build_schedule
from cogexp.training.loop import ShuffledBatches
from cogexp.training.setup import Plan, dither, run
from tests.training.helpers import (
    AtStep,
    make_loop,
    random_examples,
    random_model,
    reference_loss,
)

EXAMPLES = random_examples(0, count=8, shared=True, longest=40)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("micro_tokens", [1, 100, 10_000])
def test_losses_are_those_of_a_plain_transformers_loop(tmp_path, fast, micro_tokens):
    loop = make_loop(random_model(), EXAMPLES, tmp_path, fast=fast, micro_tokens=micro_tokens)
    loop.run()

    model = random_model()
    matrices = [weight for name, weight in model.named_parameters() if "norm" not in name]
    norms = [weight for name, weight in model.named_parameters() if "norm" in name]
    groups = [{"params": matrices}, {"params": norms, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, weight_decay=0.01)
    losses, sizes = [], []
    for _, batch in zip(range(6), loop.batches.from_step(0), strict=False):
        loss = reference_loss(model, batch)
        loss.backward()
        sizes.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert loop.progress.series("train/loss") == pytest.approx(losses, rel=1e-5)
    assert loop.progress.series("train/grad_norm") == pytest.approx(sizes, rel=1e-3)
    assert min(sizes) > 1  # so clipping took part
    assert loop.progress.examples == 16


def test_small_updates_to_a_model_published_in_bf16_count_as_they_do_in_fp32(tmp_path):
    def losses(precision):
        model = random_model(initializer_range=0.2).bfloat16().float()
        plan = Plan(
            model=model,
            batches=ShuffledBatches(EXAMPLES, len(EXAMPLES), None),
            steps=6,
            cfg=TrainerConfig(save_steps=0),
            optimizer_cfg=OptimizerConfig(lr=3e-5, schedule="constant", warmup_ratio=0),
            hardware=Hardware(torch.device("cpu"), precision),
            checkpoints=Checkpoints(tmp_path, keep=1),
            callbacks=[],
            seed=0,
            longest=40,
        )
        return run(plan, None).progress.series("train/loss")

    exact, rounded = losses("fp32"), losses("bf16")
    assert rounded[0] - rounded[-1] == pytest.approx(exact[0] - exact[-1], rel=0.15)


def test_dithered_weights_round_to_what_they_were():
    model = random_model().bfloat16().float()
    model.model.layers[0].mlp.up_proj.weight.data[0] = 0
    before = {name: x.clone() for name, x in model.named_parameters()}
    dither(model)
    for name, weight in model.named_parameters():
        assert torch.equal(weight.bfloat16().float(), before[name])
        if "proj" in name or "embed" in name or "norm" in name:
            assert torch.equal(weight, before[name]) == ("proj" not in name)


def test_an_epoch_takes_each_example_once_and_any_step_can_be_the_first():
    def steps(done, seed=5):
        batches = ShuffledBatches(range(10), 4, seed).from_step(done)
        return [next(batches) for _ in range(6 - done)]

    whole = steps(0)
    assert sorted(whole[0] + whole[1] + whole[2]) == list(range(10))
    assert whole[:3] != whole[3:]
    assert steps(4) == whole[4:]
    assert steps(0, seed=None)[:3] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("cosine", "cosine", {}),
        ("linear", "linear", {}),
        ("constant", "constant_with_warmup", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 4, "decay_type": "linear"}),
    ],
)
def test_schedules_are_those_of_transformers(ours, theirs, options):
    def rates(build):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=2.0)
        schedule, seen = build(optimizer), []
        for _ in range(20):
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step()
        return seen

    cfg = OptimizerConfig(schedule=ours, warmup_ratio=0.15)
    assert rates(lambda optimizer: build_schedule(optimizer, cfg, 20)) == pytest.approx(
        rates(lambda optimizer: transformers.get_scheduler(theirs, optimizer, 3, 20, options))
    )


def test_a_run_of_one_step_learns(tmp_path):
    loop = make_loop(random_model(), EXAMPLES, tmp_path, steps=1, optimizer=OptimizerConfig())
    loop.run()
    assert loop.progress.series("train/lr") == [1e-4]


def test_norms_and_biases_do_not_decay():
    model = random_model("gpt2")
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    optimizer = build_optimizer(model, OptimizerConfig(lr=0.1, weight_decay=1.0))
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    for name, weight in model.named_parameters():
        factor = 1.0 if "ln_" in name or "bias" in name else 0.9
        torch.testing.assert_close(weight, before[name] * factor, msg=name)


@pytest.mark.parametrize("target", ["Adafactor", "SGD", "RMSprop"])
def test_other_optimizers_learn(tmp_path, target):
    cfg = OptimizerConfig(_target_=f"torch.optim.{target}", lr=0.01, warmup_steps=0)
    loop = make_loop(random_model(), EXAMPLES[:3], tmp_path, optimizer=cfg)
    loop.run()
    losses = loop.progress.series("train/loss")
    assert type(loop.learner.optimizer).__name__ == target
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("fast", [True, False])
def test_fp16_lowers_its_scale_past_an_overflow_and_follows_fp32(tmp_path, fast):
    exact = make_loop(random_model(), EXAMPLES[:3], tmp_path, steps=3)
    exact.run()
    loop = make_loop(random_model(), EXAMPLES[:3], tmp_path, 16, precision="fp16", fast=fast)
    loop.learner.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)
    loop.run()
    steps = [line for line in loop.progress.history if math.isfinite(line["train/grad_norm"])]
    assert 3 <= len(steps) < 16
    for name in ("train/loss", "train/grad_norm"):
        assert [line[name] for line in steps[:3]] == pytest.approx(
            exact.progress.series(name), rel=0.02
        )


def _poison_weights(loop):
    loop.learner.model.model.norm.weight.data[0] = math.nan


def _poison_gradient(loop):
    loop.learner.model.model.norm.weight.register_hook(lambda grad: grad * math.inf)


@pytest.mark.parametrize(
    ("poison", "what"), [(_poison_weights, "loss"), (_poison_gradient, "gradient")]
)
def test_a_non_finite_step_is_named_and_leaves_the_last_good_checkpoint(tmp_path, poison, what):
    loop = make_loop(
        random_model(), EXAMPLES, tmp_path, callbacks=[AtStep(3, poison)], save_steps=2
    )
    with pytest.raises(TrainingError, match=f"step 4: the {what} is not finite") as caught:
        loop.run()
    for example in next(loop.batches.from_step(3)):
        assert example.source in str(caught.value)
    assert str(tmp_path / "checkpoints" / "step-2") in str(caught.value)
    assert all(
        weight.isfinite().all() for weight in loop.checkpoints.newest_state()["weights"].values()
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_and_stops(tmp_path, number):
    before = signal.getsignal(number)
    send = AtStep(2, lambda loop: os.kill(os.getpid(), number))
    loop = make_loop(random_model(), EXAMPLES, tmp_path, callbacks=[send])
    with pytest.raises(KeyboardInterrupt, match="Step 2 is saved"):
        loop.run()
    assert [item.step for item in loop.checkpoints.listed()] == [2]
    assert signal.getsignal(number) is before


@pytest.mark.skipif(torch.cuda.is_available(), reason="a CUDA device is present")
def test_an_absent_device_is_refused():
    with pytest.raises(ConfigError, match=r"finds no cuda:0 device.*trainer\.device=cpu"):
        choose_hardware("cuda", "auto")


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems choose otherwise")
def test_auto_takes_bf16_only_where_it_is_not_emulated(monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert choose_hardware("cpu", "auto").precision == "bf16"
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False})
    assert choose_hardware("cpu", "auto").precision == "fp32"
    assert choose_hardware("cpu", "bf16").precision == "bf16"
    assert "emulated" in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_cuda_follows_the_processor(tmp_path, precision):
    losses = []
    for device, kind in (("cpu", "fp32"), ("cuda", precision)):
        loop = make_loop(
            random_model(head_dim=16), EXAMPLES, tmp_path, precision=kind, device=device
        )
        loop.run()
        losses.append(loop.progress.series("train/loss"))
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
