"""Where a search goes, given how many of 1,000 rows each file gets wrong."""

import pytest
from transformers import LlamaConfig

from cogexp.core.config.shipping import QuantizingConfig, ShrinkConfig
from cogexp.making.prune.shapes import ladder, shape_of
from cogexp.making.prune.strategy import Pruning, Trial, Tried

SMOLLM2 = LlamaConfig(
    hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9
)


def search(wrong, levels=("Q4_0",), minutes=None, vocabulary=False, block=256):
    """All that is tried after the full model. Each takes a minute, and holds under 20 wrong."""
    shrink = ShrinkConfig(search=True, minutes=minutes, vocabulary=vocabulary)
    gguf = QuantizingConfig(quant=list(levels), method="tuned")
    strategy = Pruning(shape_of(SMOLLM2), list(ladder(SMOLLM2)), shrink, gguf)
    history, counts = [Tried(Trial(), 0, True, True, 1)], iter(wrong)
    while trial := strategy.next(history):
        count = next(counts) if trial.cuts else 0
        history.append(Tried(trial, count / 1000, count < 20, count <= 40, 1, block))
    assert next(counts, None) is None
    return history[1:]


def walk(wrong):
    """The effort that each shape was tried with, by name, and the shape that holds."""
    shrunk = [tried for tried in search(wrong) if tried.trial.cuts]
    holding = [str(tried.trial.cuts[-1].shape) for tried in shrunk if tried.holds]
    efforts = {tried.trial.shape: tried.trial.cuts[-1].effort for tried in shrunk}
    return efforts, holding[-1] if holding else None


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
def test_the_walk_goes_on_while_the_misses_are_near_or_improve(wrong, tried, holding):
    efforts, found = walk(wrong)
    assert (list(efforts), found) == (tried, holding)


@pytest.mark.parametrize(
    ("retries", "holding"),
    [((0,), "6x256x512"), ((30, 0), "6x384x512"), ((30, 30, 0), "6x576x768"), ((30,) * 3, None)],
)
def test_after_a_near_miss_larger_shapes_get_as_many_rows(retries, holding):
    efforts, found = walk((90, 80, 70, 30, 90, *retries))
    # Layers × width × (width + MLP), against those of 6x256x512.
    longer = {"6x256x512-longer": 1, "6x384x512-longer": 1.75, "6x576x768-longer": 3.9375}
    assert list(efforts.items())[5:] == list(longer.items())[: len(retries)]
    assert found == holding


def test_a_miss_that_is_far_behind_is_the_only_one_trained_longer():
    efforts, found = walk((90, 80, 70, 90, 70))
    assert (list(efforts)[4:], found) == (["6x384x512-longer"], None)


def named(history):
    return [f"{x.trial.shape} {x.trial.level} {x.trial.method}" for x in history]


@pytest.mark.parametrize(
    ("wrong", "block", "levels"),
    [((0, 0), 256, ["Q3_K_S", "Q2_K"]), ((30,), 256, ["Q3_K_S"]), ((), 64, [])],
)
def test_the_smallest_that_holds_goes_down_the_levels_that_fit_it(wrong, block, levels):
    history = search((0, 50, 60, 50, *wrong), ["Q4_0", "Q3_K_S", "Q2_K"], block=block)
    assert named(history[4:]) == [f"14x576x768 {level} trained" for level in levels]


@pytest.mark.parametrize(("wrong", "then"), [(0, []), (50, ["None Q8_0 plain", "None Q4_0 plain"])])
def test_where_no_shape_holds_the_whole_model_is_tried(wrong, then):
    history = search((50, 60, 50, wrong), vocabulary=True)
    assert named(history[3:]) == ["30x576x1536 Q4_0 plain", *then]


def test_no_trial_starts_that_would_end_past_the_budget():
    assert named(search((0, 0), minutes=3.5)) == ["14x576x768 Q4_0 tuned", "6x576x768 Q4_0 tuned"]
    assert named(search((), minutes=0.5)) == ["None Q8_0 plain", "None Q4_0 plain"]
