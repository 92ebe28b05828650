"""Each C++ kernel against torch's own operations in fp32."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from cogexp.making.quantize.tuned.rounding import round_matrix
from cogexp.models.compute import fused, kernels
from cogexp.models.compute.attention import Layout
from cogexp.models.compute.grids import GRIDS
from cogexp.models.compute.matmul import project, weight_gradient
from cogexp.models.compute.packing import pack
from tests.training.helpers import CPU, random_examples

pytestmark = pytest.mark.skipif(not kernels.available(), reason="the processor lacks AVX512-BF16")


@pytest.fixture(autouse=True, params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True, params=["as it is", "without AMX"], scope="module")
def instructions(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "without AMX":
            patch.setattr(kernels, "_has_amx", lambda: False)
        kernels._library.cache_clear()
        assert kernels.available()
        yield
    kernels._library.cache_clear()


def assert_near(ours, exact):
    assert (ours.float() - exact).norm() < 0.01 * exact.norm()


def assert_twins(kernel, plain, *shapes):
    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    wide = [x.detach().float().requires_grad_() for x in inputs]
    ours, exact = kernel(*inputs), plain(*wide)
    assert_near(ours, exact)
    slope = torch.randn(exact.shape).bfloat16()
    for pair in zip(
        torch.autograd.grad(ours, inputs, slope),
        torch.autograd.grad(exact, wide, slope.float()),
        strict=True,
    ):
        assert_near(*pair)


@pytest.mark.parametrize(("rows", "width"), [(1, 32), (37, 72), (130, 577)])
def test_norm_gate_and_products_at_awkward_sizes(rows, width):
    shape = 1, rows, width
    assert_twins(
        lambda x, w: fused.RmsNorm.apply(x, w, 1e-5),
        lambda x, w: functional.rms_norm(x, (width,), w, 1e-5),
        *(shape, (width,)),
    )
    assert_twins(
        lambda a, b: fused.SiluGate.apply(a, b, None),
        lambda a, b: functional.silu(a) * b,
        shape,
        shape,
    )
    x, weight, grad = torch.randn(rows, width), torch.randn(75, width), torch.randn(rows, 75)
    assert_near(project(x.bfloat16(), weight), x @ weight.T)
    assert_near(project(grad.bfloat16(), weight.mT), grad @ weight)
    assert_near(weight_gradient(grad.bfloat16(), x.bfloat16()), grad.T @ x)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(2101, 34, 530), (33, 4130, 161), (150, 1090, 1030)]
)
def test_products_in_several_panels_are_exact_on_small_integers(rows, inputs, outputs):
    x, weight, grad, total = (
        torch.randint(-2, 3, shape).float()
        for shape in [(rows, inputs), (outputs, inputs), (rows, outputs), (outputs, inputs)]
    )
    for own in (weight, weight.bfloat16()):
        assert torch.equal(project(x.bfloat16(), own), (x @ weight.T).bfloat16())
        assert torch.equal(project(grad.bfloat16(), own.mT), (grad @ weight).bfloat16())
    expected = total + grad.T @ x
    assert torch.equal(weight_gradient(grad.bfloat16(), x.bfloat16(), total), expected)


def test_the_rotary_embedding():
    angles = torch.rand(1, 21, 32).repeat(1, 1, 2) * 6

    def plain(x):
        return x * angles.cos() + torch.cat([-x[..., 32:], x[..., :32]], -1) * angles.sin()

    assert_twins(lambda x: fused.Rotate.apply(x, angles.cos(), angles.sin()), plain, (1, 3, 21, 64))


@pytest.mark.parametrize("window", [None, 9])
def test_attention_over_a_tree_of_examples(window):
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

    tree = Layout(row, CPU).tree
    assert_twins(
        lambda *parts: fused.Attention.apply(*parts, tree, 0.2, window),
        plain,
        *((1, 6, count, 64), (1, 2, count, 64), (1, 2, count, 64)),
    )


@pytest.mark.parametrize("kind", ["Q4_0", "Q2_K", "IQ4_NL"])
def test_rounding_chooses_as_its_twin_does(kind, monkeypatch):
    weight, mixing = 0.05 * torch.randn(16, 256), torch.randn(256, 512)
    ours = round_matrix(weight, GRIDS[kind], mixing @ mixing.T).levels
    monkeypatch.setattr(kernels, "available", lambda: False)
    assert (
        np.mean((ours == round_matrix(weight, GRIDS[kind], mixing @ mixing.T).levels).numpy()) > 0.9
    )
