"""Where the walk goes, given how many of 1,000 rows each shape in turn gets wrong."""

from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

from cogexp.config.pick import PickConfig
from cogexp.config.shrink import ShrinkConfig
from cogexp.report.ranking.runs import load_run
from cogexp.shrink.search import Search, _Tried
from tests.report.made_up import calls, write_run

SMOLLM2 = LlamaConfig(
    hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9
)
LEVELS = ("Q8_0", "Q4_K_M", "Q4_0", "Q2_K")  # they stand for the files, from large to small


@pytest.mark.parametrize(
    ("wrong", "tried", "holding"),
    [
        ((40, 50, 0), ["14x576x768", "6x576x768", "14x576x768-longer"], "14x576x768"),
        ((40, 40, 40), ["14x576x768", "6x576x768", "14x576x768-longer"], None),
        (
            (50, 40, 60, 0),
            ["14x576x768", "6x576x768", "6x384x512", "6x576x768-longer"],
            "6x576x768",
        ),
        (
            (0, 40, 60, 40),
            ["14x576x768", "6x576x768", "6x384x512", "6x576x768-longer"],
            "14x576x768",
        ),
    ],
)
def test_the_walk_goes_on_while_the_misses_improve(wrong, tried, holding, tmp_path):
    levels = {level: calls(count, 1000) for level, count in zip(LEVELS, wrong, strict=False)}
    run, names = load_run(write_run(tmp_path, {"F16": calls(0, 1000)} | levels)), []

    class Scripted(Search):
        def _try(self, parent, shape, name, effort):
            names.append(name)
            return _Tried(None, None, None, run.result.quants[len(names)], shape)

        def _run(self):
            return run

    cfg = SimpleNamespace(
        shrink=ShrinkConfig(), pick=PickConfig(accuracy_tolerance=0.02, against="full")
    )
    found = Scripted(SimpleNamespace(config=SMOLLM2), SimpleNamespace(cfg=cfg), None, 0)._walk()
    assert (names, found and str(found.shape)) == (tried, holding)
