"""LFM2's short convolution over a packed row, whose neighbours may be of other examples."""

from typing import Any

from torch import Tensor, nn

from cogexp.models.compute.attention import Layout


def packed_convolution(module: Any, hidden: Tensor, layout: Layout) -> Tensor:
    """Each tap reads one step further up the token's example. `hidden` is [1, tokens, width]."""
    before, after, signal = module.in_proj(hidden)[0].chunk(3, -1)
    taps = module.conv.weight[:, 0].mT.flip(0).contiguous()  # the token's own first
    earlier = before * signal
    mixed = earlier * taps[0]
    for tap in taps[1:]:
        earlier = nn.functional.pad(earlier, (0, 0, 1, 0)).index_select(0, layout.parents + 1)
        mixed = mixed + earlier * tap
    if module.conv.bias is not None:
        mixed = mixed + module.conv.bias
    return module.out_proj((after * mixed)[None])
