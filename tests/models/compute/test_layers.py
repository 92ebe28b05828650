"""The lean layers in bf16, against transformers' own in fp32."""

from functools import partial

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from cogexp.models.compute import layers, matmul
from tests.models.compute.twins import assert_near, assert_twins
from tests.training.helpers import CPU, random_model


def test_the_rotary_embedding():
    torch.manual_seed(0)
    angles = torch.rand(2, 21, 32).repeat(1, 1, 2) * 6

    def turned(rotary, query, key):
        return torch.cat(rotary(query, key, angles.cos(), angles.sin()), 1)

    lean, plain = partial(layers._rotary, None), apply_rotary_pos_emb
    assert_twins(partial(turned, lean), partial(turned, plain), (2, 3, 21, 64), (2, 1, 21, 64))


@pytest.mark.parametrize("name", ["input_layernorm", "mlp"])
def test_the_norm_and_the_gated_mlp(name):
    model = random_model()
    module = model.model.layers[0].get_submodule(name)

    def lean(hidden):
        with layers.swapped(layers.lean_forwards(model, CPU)):
            return module(hidden)

    assert_twins(lean, module, (1, 37, 32))


def test_a_weight_and_its_transpose_are_rounded_once(monkeypatch):
    monkeypatch.setattr(matmul, "prefers_kernel", lambda: False)
    torch.manual_seed(0)
    weight, rows = torch.randn(24, 24, requires_grad=True), torch.randn(5, 24)
    with matmul.casting_once(), torch.no_grad():
        for own in (weight, weight.mT):
            assert_near(matmul.project(rows.bfloat16(), own), rows @ own.mT)
        assert len(matmul._casts) == 1
