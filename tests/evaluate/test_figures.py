import numpy as np
import pytest
from scipy import special, stats

from cogexp.evaluate import measure
from cogexp.evaluate.estimates import (
    FLOOR,
    Predictions,
    Sum,
    Sums,
    over_examples,
    over_tokens,
    perplexity,
    score_of,
)
from tests.tiny import tiny_tokenizer


def total(values):
    result = Sum()
    for value in values:
        result.add(value)
    return result


def scored(rows, ids, path, keep):
    scorer, sums = Predictions(rows.shape[1], path, keep), Sums()
    for at, row in enumerate(rows, 1):
        scorer.add(0, ids, at, row, sums)
    scorer.finish(0, ids)
    scorer.close()
    return sums


@pytest.mark.parametrize("spread", [1.0, 3.0, 8.0])  # from nearly flat to sharp predictions
def test_the_kl_divergence_from_samples_is_the_exact_one(tmp_path, spread):
    random = np.random.default_rng(0)
    reference = (spread * random.standard_normal((600, 20_000))).astype(np.float32)
    other = reference + 0.4 * random.standard_normal(reference.shape, np.float32)
    ids, path = random.integers(20_000, size=601).tolist(), tmp_path / "text.predictions"
    scored(reference, ids, path, keep=True)
    sums = scored(other, ids, path, keep=False)

    log_p, log_q = (special.log_softmax(rows, axis=1) for rows in (reference, other))
    exact = (np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean()
    assert over_tokens(sums.kld)[0] == pytest.approx(exact, rel=0.02)
    assert over_tokens(sums.loss)[0] == pytest.approx(-log_q[range(600), ids[1:]].mean(), rel=1e-5)
    assert sums.agreement.total == (reference.argmax(axis=1) == other.argmax(axis=1)).sum()
    assert path.stat().st_size / 600 < 1.02 * 8 / FLOOR
    assert scored(reference, ids, path, keep=False).kld.total == 0
    assert scored(other[:5], [0, *ids], path, keep=False).kld.count == 0  # other tokens


@pytest.mark.parametrize(("right", "count"), [(0, 10), (10, 10), (7, 9), (115, 128)])
def test_intervals_are_wilson_s(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    score = score_of([1] * right + [0] * (count - right))
    assert (score.low, score.high) == pytest.approx(expected)


def test_the_interval_of_a_mean_is_students():
    values = [3.0, 5.5, 9.0, 4.0]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (score_of(values).low, score_of(values).high) == pytest.approx(tuple(expected))


def test_standard_errors():
    values = [1.0, 2.0, 4.0, 9.0]
    expected = pytest.approx((4, stats.sem(values)))
    assert over_tokens(total(values)) == expected
    # Repeating each example's tokens adds no evidence.
    assert over_examples([total([value] * 50) for value in values]) == expected
    assert over_examples([total([1.0, 3.0])]) == (2, None)
    assert over_examples([]) == over_tokens(total([np.nan])) == (None, None)
    assert perplexity((1e6, 1.0)) == (None, None)


@pytest.mark.parametrize("marks_the_start", [False, True])
def test_a_text_read_in_blocks_has_the_tokens_of_the_whole(story, monkeypatch, marks_the_start):
    tokenizer, seen = tiny_tokenizer(), []

    def tokenize(piece):
        seen.append(len(piece))
        return tokenizer.encode(" " + piece if marks_the_start and piece else piece)

    monkeypatch.setattr(measure, "_BLOCK", 300)
    chunks = list(measure.chunks(story, tokenize, 64, bos=None))
    assert max(seen) < 900
    whole = tokenize(story.read_text()[:-1])
    assert chunks == [whole[at : at + 64] for at in range(0, len(whole) - 63, 64)]
    with_bos = list(measure.chunks(story, tokenize, 64, bos=0))
    assert with_bos[:2] == [[0, *whole[:63]], [0, *whole[64:127]]]
