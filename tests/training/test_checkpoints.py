import json
import math
from collections import Counter

import pytest
import torch

from cogexp.core.config.training import ModelConfig, OptimizerConfig
from cogexp.core.errors import TrainingError
from cogexp.models.lora import add_adapter
from cogexp.models.memory import MemoryLanguageModel
from cogexp.training import checkpoints
from cogexp.training.checkpoints import Checkpoints, read_state
from tests.training.helpers import (
    VOCABULARY,
    make_loop,
    random_examples,
    random_model,
    same_weights,
)

EXAMPLES = random_examples(0, count=8, shared=True, longest=40)


def with_dropout():
    return random_model("gpt2")


def with_lora():
    return add_adapter(with_dropout(), ModelConfig(name="any", lora_rank=2, lora_dropout=0.1))


def with_state():
    torch.manual_seed(0)
    return MemoryLanguageModel(VOCABULARY, width=16, dropout=0.1)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("build", [with_dropout, with_lora, with_state])
def test_a_resumed_run_is_bit_identical(tmp_path, build, precision):
    def start(**options):
        cosine = OptimizerConfig(lr=3e-3, warmup_steps=2)
        return make_loop(build(), EXAMPLES, tmp_path, 7, (), precision, cosine, **options)

    unbroken = start(save_steps=4)
    unbroken.run()
    resumed = start()
    assert not same_weights(resumed.learner.model, unbroken.learner.model)
    resumed.resume(resumed.checkpoints.newest_state())
    assert resumed.progress.step == 4
    torch.rand(5)
    resumed.run()
    assert same_weights(resumed.learner.model, unbroken.learner.model)
    assert resumed.progress.series("train/loss") == unbroken.progress.series("train/loss")
    assert resumed.learner.scaler.state_dict() == unbroken.learner.scaler.state_dict()


def test_any_plain_state_comes_back_and_nothing_is_pickled(tmp_path):
    state = {"a": {3: (0.9, math.inf), "tensor": [None, True, "x"]}, "b": Counter({2: 1})}
    path = Checkpoints(tmp_path, 1).save(state | {"c": torch.arange(3)}, 1, 0.5, None)
    read = read_state(path)
    assert read.pop("c").tolist() == [0, 1, 2]
    assert read == state
    assert isinstance(read["b"], Counter)
    assert {file.suffix for file in path.iterdir()} == {".json", ".safetensors"}
    with pytest.raises(TrainingError, match="schedule/rule, a builtin_function"):
        Checkpoints(tmp_path, 1).save({"schedule": {"rule": print}}, 2, 0.5, None)


def test_the_newest_and_the_best_are_kept(tmp_path):
    kept = Checkpoints(tmp_path, keep=2)
    for step, eval_loss in enumerate([3.0, 1.0, 2.0, None, 2.5, None], 8):
        kept.save({}, step, 0.5, eval_loss)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-12", "step-13", "step-9"]
    assert kept.best().step == 9


def _flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("name", ["tensors.safetensors", "state.json", "checkpoint.json"])
@pytest.mark.parametrize(
    "damage", [_flip_last_byte, lambda path: path.write_bytes(b""), lambda path: path.unlink()]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, capsys, name, damage):
    kept = Checkpoints(tmp_path, keep=2)
    for step in (1, 2):
        path = kept.save({"weight": torch.full((4,), step)}, step, 0.5, None)
    damage(path / name)
    assert kept.newest_state()["weight"].tolist() == [1] * 4
    assert "step-2 is damaged" in capsys.readouterr().err
    kept.save({"weight": torch.zeros(4)}, 2, 0.5, None)
    assert kept.newest_state()["weight"].tolist() == [0] * 4


def test_a_failed_save_leaves_the_earlier_checkpoint_alone(tmp_path, monkeypatch):
    kept = Checkpoints(tmp_path, keep=1)
    kept.save({"step": 1}, 1, 0.5, None)
    monkeypatch.setattr(checkpoints, "flush_folder", lambda folder: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kept.save({"step": 2}, 2, 0.5, None)
    assert [path.name for path in tmp_path.iterdir()] == ["step-1"]


def test_a_checkpoint_from_a_later_release_is_refused_not_skipped(tmp_path):
    index = Checkpoints(tmp_path, 1).save({}, 1, 0.5, None) / "checkpoint.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"schema": 99}))
    with pytest.raises(TrainingError, match="newer cogexp"):
        Checkpoints(tmp_path, 1).newest_state()


def test_a_checkpoint_of_another_model_or_optimizer_is_refused(tmp_path):
    make_loop(random_model(), EXAMPLES, tmp_path, steps=1, save_steps=1).run()
    state = read_state(tmp_path / "checkpoints" / "step-1")
    with pytest.raises(TrainingError, match="from another model"):
        make_loop(random_model(intermediate_size=8), EXAMPLES, tmp_path).resume(state)
    sgd = OptimizerConfig(_target_="torch.optim.SGD")
    with pytest.raises(TrainingError, match="from another optimizer"):
        make_loop(random_model(), EXAMPLES, tmp_path, optimizer=sgd).resume(state)
