from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from cogexp.core.store import Store
from cogexp.flows.bench import read_inputs
from cogexp.making.prune.rows import RecoveryRows
from cogexp.training.losses import divergence
from tests.core.config.test_experiment import load
from tests.launch.test_tasks import ROWS


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, tiny_llama):
    root = tmp_path_factory.mktemp("rows")
    notes = [row | {"note": f"please tell me whether {row['note']} today"} for row in ROWS]
    pd.DataFrame(notes).to_csv(root / "notes.csv", index=False)
    cfg = load("+experiment=instruct", f"data.path={root}/notes.csv", f"model.name={tiny_llama}")
    return read_inputs(cfg, Store(root / "store"))


def filled(inputs, count, seed=0, wanted=200):
    train = inputs.data.train
    rows = RecoveryRows(inputs, train, inputs.blueprint.tokenizer, wanted)
    return rows.filled([replace(x, source="taught") for x in train.examples], count, seed)


def texts(rows):
    return [tuple(row.ids) for row in rows]


def test_a_long_recovery_gets_new_rows_in_place_of_repeats(inputs):
    own = len(inputs.data.train.examples)
    rows = list(filled(inputs, 9 * own))
    assert len(rows) == 9 * own and len(set(texts(rows))) > 3 * own
    assert texts(rows[: 3 * own]) == 3 * texts(inputs.data.train.examples)
    for at, row in enumerate(rows):
        source = inputs.data.train.examples[at % own]
        assert list(row.ids[row.trained]) == list(source.ids[source.trained])


def test_rows_that_copy_a_word_come_more_often_than_in_the_data(tmp_path, tiny_llama):
    rows = [{"prompt": f"just asking {n}", "completion": f"no name, {n + 500}"} for n in range(190)]
    rows += [{"prompt": f"I am Jo{x}", "completion": f"hello Jo{x}"} for x in "abcdefghij"]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    cfg = load("+experiment=instruct", f"data.path={tmp_path}/a.csv", f"model.name={tiny_llama}")
    inputs = read_inputs(cfg, Store(tmp_path / "store"))
    fresh = [x for x in filled(inputs, 900) if x.source == "augmented"]
    share = np.mean(["hello" in inputs.blueprint.tokenizer.decode(x.ids[x.trained]) for x in fresh])
    assert 0.25 < share < 0.42  # 30%, and a twentieth of the rest


@pytest.mark.parametrize(("count", "wanted"), [(10, 200), (1000, 0)])
def test_a_short_recovery_or_one_without_augmentation_has_the_taught_rows(inputs, count, wanted):
    assert texts(filled(inputs, count, wanted=wanted)) == texts(inputs.data.train.examples)


def test_a_row_depends_on_its_place_and_the_seed_alone_so_that_a_resume_is_exact(inputs):
    forwards = texts(filled(inputs, 600))
    assert texts(reversed(filled(inputs, 600))) == forwards[::-1]
    assert texts(filled(inputs, 600, seed=1)) != forwards


def test_a_fresh_row_costs_its_cross_entropy(inputs):
    row = next(x for x in filled(inputs, 600) if x.source == "augmented")
    labels = torch.tensor(row.ids[row.trained]).long()
    student = torch.randn(len(labels), len(inputs.blueprint.tokenizer)).log_softmax(-1)
    ids, teacher = map(torch.from_numpy, (row.teacher.ids, row.teacher.log_probs))
    expected = torch.nn.functional.nll_loss(student, labels, reduction="none")
    np.testing.assert_allclose(
        divergence(teacher, student.gather(1, ids.long())), expected, atol=1e-3
    )
