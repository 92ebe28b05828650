"""How many epochs a file gets, where the user names none."""

import json

import pytest

from cogexp.core.config.data import DataConfig
from cogexp.core.config.experiment import Config
from cogexp.core.config.training import ModelConfig, TrainerConfig
from cogexp.core.store import Store
from cogexp.flows.bench import read_inputs

LABEL, TEXT = "kind {}".format, "it is told in a good many words, as {} is".format


@pytest.mark.parametrize(
    ("rows", "answer", "given", "epochs"),
    [
        (128, lambda n: LABEL("abc"[n % 3]), None, 13),  # 8 steps an epoch, and 100 wanted
        (128, TEXT, None, 4),  # 30 wanted
        (16, lambda n: LABEL("abc"[n % 3]), None, 20),
        (1600, lambda n: LABEL("abc"[n % 3]), None, 1),
        (128, TEXT, 0.5, 0.5),
    ],
)
def test_small_data_gets_enough_steps(rows, answer, given, epochs, tiny_llama, tmp_path):
    lines = (json.dumps({"question": f"row {n}", "answer": answer(n)}) for n in range(rows))
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    cfg = Config(
        model=ModelConfig(name=str(tiny_llama)),
        data=DataConfig(path=str(tmp_path / "rows.jsonl"), eval_fraction=0),
        trainer=TrainerConfig(epochs=given),
    )
    assert read_inputs(cfg, Store(tmp_path / "store")).cfg.trainer.epochs == epochs
