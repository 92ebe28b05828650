"""Each C++ kernel against torch's own operations in fp32, and how the library is built."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from cogexp.core.files import cache_folder
from cogexp.making.quantize.tuned.rounding import round_matrix
from cogexp.models.compute import attention, kernels, matmul
from cogexp.models.compute.grids import GRIDS
from cogexp.models.compute.matmul import project, weight_gradient
from cogexp.models.compute.packing import pack
from tests.models.compute.twins import assert_near, assert_twins
from tests.training.helpers import CPU, random_examples

pytestmark = pytest.mark.skipif(
    not kernels.suit_processor(), reason="the processor lacks AVX512-BF16"
)


@pytest.fixture(params=[1, 3])
def in_use(request, monkeypatch):
    """On this many threads. torch's twins would pass these tests too, so they may not stand in."""
    kernels.check()
    assert kernels.available()
    monkeypatch.setattr(matmul, "prefers_kernel", lambda: True)
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("rows", "width"), [(1, 32), (37, 72), (130, 577)])
def test_products_at_awkward_sizes(in_use, rows, width):
    x, weight, grad = torch.randn(rows, width), torch.randn(75, width), torch.randn(rows, 75)
    assert_near(project(x.bfloat16(), weight), x @ weight.T)
    assert_near(project(grad.bfloat16(), weight.mT), grad @ weight)
    assert_near(weight_gradient(grad.bfloat16(), x.bfloat16()), grad.T @ x)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(2101, 34, 530), (33, 4130, 161), (150, 1090, 1030)]
)
def test_products_in_several_panels_are_exact_on_small_integers(in_use, rows, inputs, outputs):
    x, weight, grad, total = (
        torch.randint(-2, 3, shape).float()
        for shape in [(rows, inputs), (outputs, inputs), (rows, outputs), (outputs, inputs)]
    )
    for own in (weight, weight.bfloat16()):
        assert torch.equal(project(x.bfloat16(), own), (x @ weight.T).bfloat16())
        assert torch.equal(project(grad.bfloat16(), own.mT), (grad @ weight).bfloat16())
    expected = total + grad.T @ x
    assert torch.equal(weight_gradient(grad.bfloat16(), x.bfloat16(), total), expected)


@pytest.mark.parametrize("window", [None, 9])
def test_attention_over_a_tree_of_examples(in_use, window, monkeypatch):
    monkeypatch.delattr(attention, "_BlockAttention")
    row = pack(random_examples(0, shared=True))
    count, (ends, positions) = len(row.ids), map(torch.from_numpy, (row.ends, row.positions))
    at = torch.arange(count)
    sees = (
        (at <= at[:, None])
        & (at[:, None] < ends)
        & (positions[:, None] - positions < (window or count))
    )

    def plain(*parts):
        return functional.scaled_dot_product_attention(
            *parts, sees, scale=0.2, enable_gqa=True
        ).transpose(1, 2)

    def packed(*parts):
        options = {"packed_layout": attention.Layout(row, CPU), "sliding_window": window}
        return attention.packed_attention(None, *parts, None, scaling=0.2, **options)[0]

    assert_twins(packed, plain, (1, 6, count, 64), (1, 2, count, 64), (1, 2, count, 64))


@pytest.mark.parametrize("kind", ["Q4_0", "Q2_K", "IQ4_NL"])
def test_rounding_chooses_as_its_twin_does(in_use, kind, monkeypatch):
    weight, mixing = 0.05 * torch.randn(16, 256), torch.randn(256, 512)
    ours = round_matrix(weight, GRIDS[kind], mixing @ mixing.T).levels
    monkeypatch.setattr(kernels, "available", lambda: False)
    twin = round_matrix(weight, GRIDS[kind], mixing @ mixing.T).levels
    assert (ours == twin).float().mean() > 0.9


def forget():
    kernels._library.cache_clear()
    kernels.available.cache_clear()


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the C++ to edit, with an empty cache beside it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernels, "_SOURCES", shutil.copytree(kernels._SOURCES, tmp_path / "cpp"))
    forget()
    yield kernels._SOURCES
    forget()


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("vectors.h", "#pragma once", "#error a slip", "do not compile.*a slip"),
        ("attention.cpp", "mean) * scaling", "mean) * scaling * 1.02f", "queries differs.*2.0%"),
        ("rounding.cpp", "harm *= size * size", "harm *= size", "rounding to .* differs"),
        ("matmul.cpp", "(deep + 1) / 2", "deep / 2", "weight gradient differs"),
    ],
)
def test_a_fault_is_named_and_torch_takes_over(sources, capsys, file, old, new, reason):
    (sources / file).write_text((sources / file).read_text().replace(old, new))
    assert not kernels.available()
    assert re.search(f"Warning: .*{reason}", capsys.readouterr().err)


def test_without_a_compiler_torch_takes_over(sources, monkeypatch, capsys):
    monkeypatch.setenv("CXX", str(sources / "absent"))
    assert not kernels.available()
    assert "needs g++ 11" in capsys.readouterr().err


def test_a_damaged_library_is_built_again_and_a_whole_one_is_not(sources, monkeypatch):
    def works():
        """In a new process, since this one would keep a library that it has loaded."""
        code = "from cogexp.models.compute import kernels; kernels.check()"
        return subprocess.run([sys.executable, "-c", code]).returncode == 0

    kernels.check()
    (path,) = cache_folder().glob("*.so")
    whole = path.read_bytes()
    path.unlink()  # this process has it mapped
    path.write_bytes(whole[: len(whole) // 2])
    assert works()
    monkeypatch.setenv("CXX", str(sources / "absent"))
    assert works()


def test_the_check_leaves_the_random_numbers_of_a_training_alone():
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.no_grad():
        kernels.check()
    assert torch.equal(torch.get_rng_state(), state)
