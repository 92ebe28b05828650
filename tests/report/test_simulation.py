"""A short form of scripts/simulate_pick.py."""

import numpy as np
import pytest
from scipy import stats

from cogexp.select.contest import Contest
from scripts.simulate_pick import LIMITS, SCENARIOS, SEARCHES, simulate

TRIALS = 120
# With a true rate of 5%, a share above this comes up once in a thousand runs.
MOST = stats.binom.ppf(0.999, TRIALS, 0.05) / TRIALS


@pytest.mark.parametrize("count", [10, 100, 1000])
def test_bad_files_are_seldom_shipped(count):
    shares = {scenario.name: simulate(scenario, count, TRIALS)["bad"] for scenario in SCENARIOS}
    assert max(shares.values()) <= MOST, shares
    assert np.mean(list(shares.values())) <= 0.05


@pytest.mark.parametrize("scenario", [s for s in SCENARIOS if "good" in s.name])
def test_good_small_files_are_shipped_once_there_is_evidence(scenario):
    assert simulate(scenario, 10, 30)["smaller"] == 0
    assert simulate(scenario, 100, 30)["smaller"] >= 0.9


def test_a_search_seldom_ships_a_file_that_is_twice_the_tolerance_behind():
    shares = simulate(SEARCHES[1], 1000, TRIALS)
    assert shares["bad"] <= MOST and shares["smaller"] >= 0.9


def test_a_wrong_model_chosen_on_thin_data_is_never_called_decided():
    shares = simulate(LIMITS[0], 10, TRIALS)
    assert shares["bad"] > 0
    assert shares["decided_bad"] == 0


def test_the_simulation_catches_a_rule_without_a_share_of_the_error_for_each_file(monkeypatch):
    start = Contest.__init__

    def careless(self, *arguments, **options):
        start(self, *arguments, **options)
        self._alpha = 0.05

    monkeypatch.setattr(Contest, "__init__", careless)
    assert simulate(SCENARIOS[1], 100, TRIALS)["bad"] > MOST
