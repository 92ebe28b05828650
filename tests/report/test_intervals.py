import numpy as np
import pytest
from scipy import stats

from cogexp.select.contest import Gaps


def binary(lost, won, count):
    values = np.array([1.0] * lost + [-1.0] * won + [0.0] * (count - lost - won))
    return Gaps(values, np.ones(count), worst=1.0)


@pytest.mark.parametrize("count", [10, 128, 1000])
@pytest.mark.parametrize("lost", [0, 1, 5])
@pytest.mark.parametrize("alpha", [0.05, 0.003])
def test_with_only_losses_and_ties_the_bound_is_clopper_pearsons(count, lost, alpha):
    exact = stats.beta.ppf(1 - alpha, lost + 1, count - lost)
    assert binary(lost, 0, count).upper_bound(alpha) == pytest.approx(exact, rel=0.01)


def test_the_approximation_matches_sampled_weights_on_skewed_gaps():
    rng = np.random.default_rng(0)
    values, weights = rng.lognormal(-3, 1.5, 40), rng.uniform(0.2, 1.8, 40)
    weights /= weights.mean()
    limit = 0.35
    terms = np.append(weights * (values - limit), 3 - limit)
    sampled = np.mean(rng.exponential(size=(200_000, 41)) @ terms > 0)
    assert 0.005 < sampled < 0.3
    assert Gaps(values, weights, worst=3).chance_above(limit) == pytest.approx(sampled, rel=0.06)


@pytest.mark.parametrize("count", [10, 40, 100])
@pytest.mark.parametrize("tolerance", [0.03, 0.08, 0.3])
def test_a_file_exactly_at_the_tolerance_passes_in_at_most_five_percent(count, tolerance):
    """Summed over every possible outcome, for any rate of disagreement."""
    passing = []
    for won in range(count + 1):
        for lost in range(count - won + 1):
            if binary(lost, won, count).chance_above(tolerance) > 0.05:
                break
            passing.append((lost, won, count - lost - won))
    assert passing
    for wins in np.linspace(0, (1 - tolerance) / 2 - 1e-9, 25):
        chances = [wins + tolerance, wins, 1 - 2 * wins - tolerance]
        assert stats.multinomial.pmf(passing, count, chances).sum() <= 0.05


def test_ten_ties_prove_little():
    assert binary(0, 0, 10).upper_bound(0.05) > 0.25


def test_a_file_that_loses_everywhere_has_a_bound_of_one():
    assert binary(10, 0, 10).upper_bound(0.05) == 1
