import pytest
import torch

from cogexp.models.lora import untrained_tokens
from tests.training.helpers import random_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tokens_that_were_learnt_are_told_from_their_unused_neighbours(dtype):
    """With the cosines of SmolLM2's turn tokens: 0.993 in its chat model, 0.9998 in its base."""
    model = random_model()
    weight = model.get_input_embeddings().weight.data
    for token, cosine in enumerate([0.993] * 20 + [0.9998] * 20):
        unused, other = weight[50 + token], weight[token]
        apart = other - unused * (other @ unused) / (unused @ unused)
        weight[token] = (
            cosine * unused + (1 - cosine**2) ** 0.5 * apart * unused.norm() / apart.norm()
        )
    weight[40] *= 0.01
    assert untrained_tokens(model.to(dtype), range(45)) == list(range(20, 41))
