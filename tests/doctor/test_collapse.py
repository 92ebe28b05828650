import pytest

from cogexp.core.results import QuantResult, Score
from cogexp.doctor.examine import collapsed, explain_collapse
from tests.doctor.faults import quantized


def result(level="Q2_K", loss=0.1, accuracy=0.95, **others):
    scores = {} if accuracy is None else {"tool_accuracy": Score(accuracy, 0, 1, 100)}
    return QuantResult(level=level, eval_loss=loss, scores=scores, **others)


@pytest.mark.parametrize(
    ("quant", "reference", "expected"),
    [
        (result(loss=0.3, accuracy=0.8, kld=0.2), result(), False),
        (result(accuracy=0.4), result(), True),
        (result(accuracy=0.0), result(accuracy=0.1), False),
        (result(loss=1.0, accuracy=None), result(accuracy=None), True),
        (result(loss=6.0, kld=2.0), result(loss=6.0), True),
        (result(loss=None), result(), True),
        (result(loss=None, accuracy=None), result(loss=None, accuracy=None), False),
    ],
)
def test_what_counts_as_a_collapse(quant, reference, expected):
    assert collapsed(quant, reference) is expected


def test_a_collapse_is_explained_from_the_runs_own_scores(talker, broken):
    quantized("Q2_K")(talker, broken)
    quants = [
        result("F16", bytes=16),
        result("Q8_0", bytes=8),
        result("Q4_0", accuracy=0.9, bytes=4),
        result("Q2_K", accuracy=0.1, bytes=2),
    ]
    [finding] = explain_collapse(broken, talker, quants[-1], quants)
    assert finding["cause"] == "quantization_damage"
    assert "its tool accuracy is 10% (F16: 95%)" in finding["evidence"]
    assert "(Q2_K, off by" in finding["evidence"]
    assert finding["remedy"].startswith("Q4_0 is the smallest")
