import numpy as np
import pytest
import torch

from cogexp.making.quantize.tuned.gradients import Drift
from cogexp.making.quantize.tuned.rounding import round_matrix
from cogexp.models.compute.grids import GRIDS
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.files import decoded
from cogexp.runtime.llama.header import TENSOR_TYPES
from tests.making.quantize.in_child import through_ggml


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def correlated(width, seed):
    mixing = normal(width, width, seed=seed) * torch.logspace(0, -1.5, width)
    return mixing @ mixing.T + 0.01 * torch.eye(width)


PLAIN = 0.05 * normal(24, 512)
AWKWARD = PLAIN.clone()
AWKWARD[0], AWKWARD[1], AWKWARD[2, :32] = 0, 0.3, 0
AWKWARD[3] = AWKWARD[3].abs() + 1
AWKWARD[4] = -AWKWARD[4].abs()
AWKWARD[5] *= 1e-7
AWKWARD[6, 77] = 90
TYPE_IDS = {name: number for number, (name, *_) in TENSOR_TYPES.items()}
INPUTS, OUTPUTS = correlated(512, 1), correlated(24, 2)


@pytest.fixture(scope="module")
def both_sides():
    """For each type: our rounding, ggml's decoding of its bytes, and ggml's own rounding."""
    ours = {kind: round_matrix(AWKWARD, grid, INPUTS, OUTPUTS) for kind, grid in GRIDS.items()}
    stored = {TYPE_IDS[kind]: GRIDS[kind].encode(rounded).numpy() for kind, rounded in ours.items()}
    theirs = run_in_child(through_ggml, stored, PLAIN.numpy())
    return {kind: (ours[kind].values(), *found) for kind, found in zip(ours, theirs, strict=True)}


@pytest.mark.parametrize("kind", GRIDS)
def test_ggml_decodes_the_values_that_were_chosen(kind, both_sides):
    ours, theirs, _ = both_sides[kind]
    assert ours.isfinite().all()
    np.testing.assert_allclose(theirs, ours, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("kind", GRIDS)
def test_the_doctors_decoding_is_ggmls(kind, both_sides):
    stored = GRIDS[kind].encode(round_matrix(AWKWARD, GRIDS[kind], INPUTS, OUTPUTS)).numpy()
    np.testing.assert_allclose(decoded(stored, TYPE_IDS[kind]), both_sides[kind][1], 1e-5, 1e-7)


@pytest.mark.parametrize("kind", GRIDS)
def test_with_nothing_to_go_by_the_error_is_about_ggmls_own(kind, both_sides):
    ours = round_matrix(PLAIN, GRIDS[kind], torch.eye(512)).values()
    theirs = torch.from_numpy(both_sides[kind][2])
    assert (ours - PLAIN).square().mean() < 1.05 * (theirs - PLAIN).square().mean()


@pytest.mark.parametrize("kind", ["Q4_0", "Q3_K", "Q5_K"])
def test_errors_cancel_along_both_sides(kind):
    def harm(*moments):
        error = round_matrix(PLAIN, GRIDS[kind], *moments).values() - PLAIN
        return torch.trace(OUTPUTS @ error @ INPUTS @ error.T)

    assert harm(INPUTS) < 0.5 * harm(torch.eye(512))
    assert harm(INPUTS, OUTPUTS) < 0.6 * harm(INPUTS)


def test_a_linear_miss_is_made_up_for_and_noise_is_not():
    weight, change = normal(40, 32, seed=1), 0.1 * normal(40, 32, seed=2)

    def shift(miss):
        drift = Drift(32, 40, torch.device("cpu"))
        for seed in range(10, 14):
            rows = normal(256, 32, seed=seed)
            drift.add(rows, miss(rows, seed), torch.ones(256, 1))
        drift.close()
        return drift.for_outputs(weight, None) - weight

    assert (shift(lambda rows, seed: rows @ change.T) - change).norm() < 0.15 * change.norm()
    least_squares = (40 * 32 / 1024) ** 0.5  # what a plain fit takes from noise of size 1
    assert shift(lambda rows, seed: normal(256, 40, seed=seed + 9)).norm() < 0.3 * least_squares
