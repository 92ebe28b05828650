import pytest
import torch

from cogexp.core.config.training import TrainerConfig
from cogexp.core.errors import TrainingError
from cogexp.models.compute.device import Hardware
from cogexp.training import guards, stage
from tests.training.helpers import CPU, VOCABULARY, random_model

FP32 = Hardware(CPU, "fp32")


def test_ids_and_lengths_must_fit_the_model():
    model = random_model("gpt2", n_positions=16)
    guards.check_fits_model(model, VOCABULARY - 1, 16)
    with pytest.raises(TrainingError, match=f"token id {VOCABULARY}"):
        guards.check_fits_model(model, VOCABULARY, 16)
    with pytest.raises(TrainingError, match=r"data\.max_length=16"):
        guards.check_fits_model(model, 0, 17)


def test_needs_worked_out_by_hand():
    model = torch.nn.Linear(100, 10, bias=False)  # 4,000 bytes
    cfg = TrainerConfig(save_steps=10, keep_checkpoints=2)
    needs = guards.estimate_needs(model, cfg, FP32, "torch.optim.AdamW", 25, 8, packed=True)
    assert needs.fixed == 4 * 4000  # weights, gradients and two moments
    assert needs.disk == 2 * 3 * 4000 + 2 * 4000  # two checkpoints, the model and its GGUF files


def test_what_cannot_fit_is_refused_and_what_may_not_is_warned_of(tmp_path, capsys):
    with pytest.raises(TrainingError, match=r"model\.lora_rank"):
        guards.check_needs(guards.Needs(1e18, 0, 0), FP32, tmp_path)
    with pytest.raises(TrainingError, match=r"trainer\.keep_checkpoints"):
        guards.check_needs(guards.Needs(0, 0, 1e18), FP32, tmp_path)
    guards.check_needs(guards.Needs(0, 1e18, 0), FP32, tmp_path)
    assert "trainer.micro_tokens" in capsys.readouterr().err


def test_running_out_of_memory_names_the_keys():
    class Greedy:
        def train(self, output):
            torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(TrainingError, match=r"out of memory.*trainer\.micro_tokens"):
        stage._train(Greedy(), None)
