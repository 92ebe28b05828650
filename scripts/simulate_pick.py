"""How often does the pick ship a file that is truly beyond the tolerance?

    python scripts/simulate_pick.py [--trials 2000]

Each scenario draws per-example scores whose true means are known. Its bad files are smaller than
its good ones, and lie just beyond the tolerance, which is where they are hardest to catch.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cogexp.core import console
from cogexp.core.config.shipping import PickConfig
from cogexp.select.contest import ACCURACY, LOSS, AgainstFull, Contest, Criterion, Entrant

Random = np.random.Generator
Draw = Callable[[Random, int, float], np.ndarray]  # per-example costs with this true mean gap
JUST_BEYOND = 1.01


@dataclass(frozen=True)
class Scenario:
    name: str
    metric: Criterion
    # Given the number of examples, a way to draw files that share those examples.
    examples: Callable[[Random, int], Callable[[float], np.ndarray]]
    gaps: tuple[float, ...]  # in tolerances, from the largest file down
    models: int = 1  # the files are dealt out among this many
    rule: type[Contest] = Contest
    tolerance: float = 0.08


def calls(base: float, shared: float) -> Callable:
    """The best file gets `base` wrong. A share of the examples is equally hard for all files."""

    def examples(rng: Random, count: int) -> Callable[[float], np.ndarray]:
        ease, common = rng.random(count), rng.random(count) < shared
        return lambda gap: (np.where(common, ease, rng.random(count)) < base + gap).astype(float)

    return examples


def losses(damage: Draw) -> Callable:
    def examples(rng: Random, count: int) -> Callable[[float], np.ndarray]:
        base = rng.lognormal(0, 1, count)
        return lambda gap: base + rng.normal(0, 0.02, count) + damage(rng, count, gap)

    return examples


def noisy(rng: Random, count: int, gap: float) -> np.ndarray:
    return rng.normal(gap, 0.3, count)


def skewed(sigma: float) -> Draw:
    return lambda rng, count, gap: gap * rng.lognormal(-(sigma**2) / 2, sigma, count)


def rare(nats: float) -> Draw:
    return lambda rng, count, gap: nats * (rng.random(count) < gap / nats)


ONE_BAD, MANY_BAD = (0, JUST_BEYOND), (0, *[JUST_BEYOND] * 14)
MIXED = (0, 0, 0, JUST_BEYOND, JUST_BEYOND)
SCENARIOS = [
    Scenario("calls: 1 bad file, best never wrong", ACCURACY, calls(0, 1), ONE_BAD),
    Scenario("calls: 14 bad files, best never wrong", ACCURACY, calls(0, 0), MANY_BAD),
    Scenario("calls: 14 bad files, 70%, unrelated errors", ACCURACY, calls(0.3, 0), MANY_BAD),
    Scenario("calls: 3 good and 2 bad, 95%", ACCURACY, calls(0.05, 0.9), MIXED),
    Scenario("loss: 1 bad file, normal noise", LOSS, losses(noisy), ONE_BAD),
    Scenario("loss: 14 bad files, normal noise", LOSS, losses(noisy), MANY_BAD),
    Scenario("loss: 1 bad file, lognormal damage", LOSS, losses(skewed(1.5)), ONE_BAD),
    Scenario("loss: 14 bad files, lognormal damage", LOSS, losses(skewed(1.5)), MANY_BAD),
    Scenario("loss: 14 bad files, rare 1-nat damage", LOSS, losses(rare(1)), MANY_BAD),
    Scenario("loss: 3 good and 2 bad, lognormal damage", LOSS, losses(skewed(1)), MIXED),
]
# No rule can keep the promise here. They show how the pick fares all the same.
LIMITS = [
    Scenario(
        "limit: 3 models, 2 of them bad", ACCURACY, calls(0.05, 0.5), (0, *[JUST_BEYOND] * 2) * 3, 3
    ),
    Scenario("limit: 1 bad file, rare 5-nat damage", LOSS, losses(rare(5)), ONE_BAD),
]
# A search's rule is a choice and no proof. Its files are shapes, each worse than the one before.
SEARCHES = [
    Scenario(f"search: {name}", ACCURACY, calls(0.07, 0.9), gaps, rule=AgainstFull, tolerance=0.02)
    for name, gaps in {
        "2 good, 1 just beyond": (0, 0, 0.5, JUST_BEYOND),
        "2 good, 2 at twice and thrice": (0, 0, 0.5, 2, 3),
    }.items()
]


def simulate(scenario: Scenario, count: int, trials: int, seed: int = 0) -> dict[str, float]:
    """The shares of trials that ship a bad file, that call that decided, and that ship a good
    file smaller than the reference."""
    rng, metric = np.random.default_rng(seed), scenario.metric
    tolerance = metric.tolerance(PickConfig(accuracy_tolerance=scenario.tolerance), count)
    seen: Counter[str] = Counter()
    for _ in range(trials):
        draw = scenario.examples(rng, count)
        files = [
            Entrant(
                str(at % scenario.models),
                1000 - 10 * (at // scenario.models),
                draw(gap * tolerance),
                rng.random(),
            )
            for at, gap in enumerate(scenario.gaps)
        ]
        tokens = np.ones(count) if metric.is_share else rng.integers(5, 200, count) * 1.0
        file, decided = metric.contest(files, tokens, tolerance, scenario.rule).pick()
        bad = scenario.gaps[file] > 1
        seen.update(
            bad=int(bad),
            decided_bad=int(bad and decided),
            smaller=int(not bad and file >= scenario.models),
        )
    return {key: seen[key] / trials for key in ("bad", "decided_bad", "smaller")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    rows = []
    for scenario in [*SCENARIOS, *LIMITS, *SEARCHES]:
        for count in (10, 100, 1000):
            shares = simulate(scenario, count, trials)
            rows.append([scenario.name, str(count), *(f"{share:.1%}" for share in shares.values())])
    header = ["scenario", "examples", "ships a bad file", "as decided", "ships a good small file"]
    print(console.table(header, rows))


if __name__ == "__main__":
    main()
