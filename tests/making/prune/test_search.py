"""Where the walk goes and what it says, given how many of 1,000 rows each file gets wrong."""

from types import SimpleNamespace

import numpy as np
import pytest
from transformers import LlamaConfig

from cogexp.core.config.shipping import PickConfig, ShrinkConfig
from cogexp.core.runs import load_run
from cogexp.flows.search import Search, _Tried
from cogexp.report.advice import advise
from cogexp.select.contest import AgainstFull, Candidate
from cogexp.select.rows import build_rows
from cogexp.select.verdicts import rank, standing
from tests.report.made_up import calls, write_run

SMOLLM2 = LlamaConfig(
    hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9
)


def walk(wrong, folder):
    """The effort that each shape was tried with, by name, and the shape that holds."""
    efforts = {}

    class Scripted(Search):
        def _try(self, parent, shape, name, effort):
            levels = {"F16": calls(0, 1000), "Q4_0": calls(wrong[len(efforts)], 1000)}
            run, efforts[name] = load_run(write_run(folder / name, levels)), effort
            quant = run.result.quants[1]
            return _Tried(None, None, None, quant, shape, standing(run, quant, cfg.pick))

    cfg = SimpleNamespace(
        shrink=ShrinkConfig(), pick=PickConfig(accuracy_tolerance=0.02, against="full")
    )
    found = Scripted(SimpleNamespace(config=SMOLLM2), SimpleNamespace(cfg=cfg), None, 0)._walk()
    return efforts, found and str(found.shape)


@pytest.mark.parametrize(
    ("wrong", "tried", "holding"),
    [
        ((45, 50, 0), ["14x576x768", "6x576x768", "14x576x768-longer"], "14x576x768"),
        ((45, 45, 45), ["14x576x768", "6x576x768", "14x576x768-longer"], None),
        (
            (50, 45, 60, 0),
            ["14x576x768", "6x576x768", "6x384x512", "6x576x768-longer"],
            "6x576x768",
        ),
        (
            (0, 40, 60, 40),
            ["14x576x768", "6x576x768", "6x384x512", "6x576x768-longer"],
            "14x576x768",
        ),
        (
            (20, 25, 60, 60),
            ["14x576x768", "6x576x768", "6x384x512", "14x576x768-longer"],
            None,
        ),
    ],
)
def test_the_walk_goes_on_while_the_misses_are_near_or_improve(wrong, tried, holding, tmp_path):
    efforts, found = walk(wrong, tmp_path)
    assert (list(efforts), found) == (tried, holding)


@pytest.mark.parametrize(
    ("retries", "holding"),
    [((0,), "6x256x512"), ((30, 0), "6x384x512"), ((30, 30, 0), "6x576x768"), ((30,) * 3, None)],
)
def test_after_a_near_miss_larger_shapes_get_as_many_rows(retries, holding, tmp_path):
    efforts, found = walk((90, 80, 70, 30, 90, *retries), tmp_path)
    # Layers × width × (width + MLP), against those of 6x256x512.
    longer = {"6x256x512-longer": 1, "6x384x512-longer": 1.75, "6x576x768-longer": 3.9375}
    assert list(efforts.items())[5:] == list(longer.items())[: len(retries)]
    assert found == holding


def test_a_miss_that_is_far_behind_is_the_only_one_trained_longer(tmp_path):
    efforts, found = walk((90, 80, 70, 90, 70), tmp_path)
    assert (list(efforts)[4:], found) == (["6x384x512-longer"], None)


@pytest.mark.parametrize(
    ("wrong", "named"),
    [((30, 19), "Q2_K, 88.0 MB, came near: 1.9 points"), ((30, 35), "Q4_0"), ((50, 45), None)],
)
def test_a_much_smaller_file_that_came_near_is_named(wrong, named, tmp_path):
    levels = {"F16": 0, "Q8_0": 25, "Q4_0": wrong[0], "Q2_K": wrong[1]}  # Q8_0 saves too little
    run = load_run(write_run(tmp_path, {x: calls(count, 1000) for x, count in levels.items()}))
    rows = build_rows([run])
    advice = advise(rank(rows, PickConfig(accuracy_tolerance=0.02, against="full"))[0], rows)
    notes = [note for note in advice.notes if "came near" in note]
    assert advice.headline.startswith("Pick: F16") and len(notes) == bool(named)
    assert all(x.startswith(named) and x.endswith(f"gguf/{named[:4]}.gguf.") for x in notes)


@pytest.mark.parametrize(
    ("wrong_by_size", "picked"),
    [
        ({90: 10, 5: 17, 2: 19}, 5),  # 1.7 points, and a standard error of 0.41
        ({90: 10, 5: 19, 2: 17}, 2),
        ({90: 10, 5: 21, 2: 30}, 90),
        ({40: 10, 5: 17}, 40),
        ({90: 10, 5: 10, 2: 17}, 5),
    ],
)
def test_the_best_of_the_far_smaller_files_needs_no_margin(wrong_by_size, picked):
    files = [
        Candidate("", size, (np.arange(1000) < wrong).astype(float))
        for size, wrong in ({270: 0} | wrong_by_size).items()
    ]
    assert files[AgainstFull(files, np.ones(1000), 0.02, 1.0).pick()[0]].bytes == picked
