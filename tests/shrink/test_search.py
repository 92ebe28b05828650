"""Where the walk goes and what it says, given how many of 1,000 rows each file gets wrong."""

from types import SimpleNamespace

import numpy as np
import pytest
from transformers import LlamaConfig

from cogexp.config.pick import PickConfig
from cogexp.config.shrink import ShrinkConfig
from cogexp.report.ranking.advice import advise
from cogexp.report.ranking.pick import AgainstFull, Candidate
from cogexp.report.ranking.rows import build_rows
from cogexp.report.ranking.runs import load_run
from cogexp.report.ranking.verdicts import rank, standing
from cogexp.shrink.search import Search, _Tried
from tests.report.made_up import calls, write_run

SMOLLM2 = LlamaConfig(
    hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9
)
LEVELS = ("Q8_0", "Q4_K_M", "Q4_0", "Q2_K")  # they stand for the files, from large to small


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
    levels = {level: calls(count, 1000) for level, count in zip(LEVELS, wrong, strict=False)}
    run, names = load_run(write_run(tmp_path, {"F16": calls(0, 1000)} | levels)), []

    class Scripted(Search):
        def _try(self, parent, shape, name, effort):
            names.append(name)
            quant = run.result.quants[len(names)]
            return _Tried(None, None, None, quant, shape, standing(run, quant, cfg.pick))

    cfg = SimpleNamespace(
        shrink=ShrinkConfig(), pick=PickConfig(accuracy_tolerance=0.02, against="full")
    )
    found = Scripted(SimpleNamespace(config=SMOLLM2), SimpleNamespace(cfg=cfg), None, 0)._walk()
    assert (names, found and str(found.shape)) == (tried, holding)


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
