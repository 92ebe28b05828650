import json
from types import SimpleNamespace

import pytest

from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError
from cogexp.core.store import Store
from cogexp.data.prepare import prepare, prepare_file
from cogexp.making.quantize.calibration import calibration_sample, without_held_out
from tests.making.quantize.test_stage import split_of
from tests.tiny import tiny_tokenizer


def test_the_sample_is_bounded_and_spread():
    split = split_of(*([row] * 10 for row in range(100)))
    metadata = {"x.context_length": 8, "tokenizer.ggml.tokens": range(100)}
    header = SimpleNamespace(architecture="x", metadata=metadata)
    sample = calibration_sample(split, 95, header)

    assert [len(ids) for ids in sample] == [8, 2] * 9 + [5]
    rows = {ids[0] for ids in sample}
    assert len(rows) == 10 and max(rows) - min(rows) > 50
    assert calibration_sample(split, 500, header)[:18] == sample[:18]


@pytest.mark.parametrize("shape", ["chat", "text"])
def test_held_out_rows_leave_a_calibration_file(shape, tmp_path):
    def row(words):
        return {"text": words} if shape == "text" else {"instruction": "Go.", "output": words}

    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row(f"#{n}# " * 5)) + "\n" for n in range(100, 160)))
    cfg, store = DataConfig(path=str(path), max_length=64), Store(tmp_path / "store")
    tokenizer = tiny_tokenizer()
    data = prepare(cfg, tokenizer, store)
    _, whole = prepare_file(str(path), cfg, tokenizer, store)

    def rows_in(split):
        text = "".join(tokenizer.decode(example.ids) for example in split.examples)
        return {n for n in range(100, 160) if f"#{n}#" in text}

    kept = rows_in(without_held_out(whole, [data.eval, None]))
    assert rows_in(data.eval) and rows_in(data.eval) <= rows_in(whole)
    assert len(kept) > 25 and not kept & rows_in(data.eval)
    assert without_held_out(data.train, [data.eval]) is data.train
    with pytest.raises(DataError, match="nothing but held-out data"):
        without_held_out(data.eval, [data.eval])
