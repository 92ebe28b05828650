"""Holding a fast form in bf16 to its plain twin in fp32."""

import torch


def assert_near(ours, exact):
    assert (ours.float() - exact).norm() < 0.01 * exact.norm()


def assert_twins(fast, plain, *shapes):
    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    wide = [x.detach().float().requires_grad_() for x in inputs]
    ours, exact = fast(*inputs), plain(*wide)
    assert_near(ours, exact)
    slope = torch.randn(exact.shape).bfloat16()
    for pair in zip(
        torch.autograd.grad(ours, inputs, slope),
        torch.autograd.grad(exact, wide, slope.float()),
        strict=True,
    ):
        assert_near(*pair)
