"""The sizes that a model can be cut to, and the steps down to them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from cogexp.core.config.shipping import ShrinkConfig
from cogexp.core.errors import ConfigError
from cogexp.models.families import FAMILIES, MLP, Family, family_of

# What each step of a search keeps of the layers, the hidden width and the MLP: about half in all.
# A task needs little of the depth and the MLP, so they go first.
_FIRST_CUTS = ((0.45, 1, 1 / 2), (0.45, 1, 1))
_LATER_CUTS = ((1, 2 / 3, 2 / 3), (1, 2 / 3, 1), (2 / 3, 1, 1 / 2), (1 / 2, 1, 1))
_NARROWEST = 128
_LEAST_KEPT = 0.25  # of the weights, in one step: a model recovers better from several


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int

    def __str__(self) -> str:
        return f"{self.layers}x{self.hidden}x{self.mlp}"

    @property
    def weights(self) -> int:
        """Roughly, without the embeddings."""
        return 3 * self.layers * self.hidden * (self.hidden + self.mlp)


@dataclass(frozen=True)
class Cut:
    shape: Shape
    effort: float  # of the training after it


def prunable_family(config: Any) -> Family:
    if config is None or (family := family_of(config)) is None:
        kind = getattr(config, "model_type", "own")
        raise ConfigError(
            f"This {kind} model cannot be shrunk. These types can: {', '.join(FAMILIES)}."
        )
    return family


def shape_of(config: Any) -> Shape:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    part = next(x for x in prunable_family(config).parts(model) if x.kind == MLP)
    mlp = model.get_submodule(part.writer).weight.numel() // config.hidden_size
    return Shape(config.num_hidden_layers, config.hidden_size, mlp)


def _fewest_layers(config: Any) -> int:
    """A hybrid needs one of each kind."""
    return 1 + ("conv" in (vars(config).get("layer_types") or ()))


def heads_for(config: Any, hidden: int) -> int | None:
    """None where no number of heads suits that width."""
    share = config.num_attention_heads * hidden / config.hidden_size
    if share.is_integer():
        return int(share)
    if not prunable_family(config).own_head_width:
        return None
    return next(count for count in range(math.ceil(share), 0, -1) if hidden % count == 0)


def asked_for(cfg: ShrinkConfig, config: Any) -> Shape:
    full = shape_of(config)
    shape = replace(full, **{name: x for name in vars(full) if (x := getattr(cfg, name))})
    for name, most in vars(full).items():
        if getattr(shape, name) > most:
            raise ConfigError(
                f"shrink.{name}={getattr(shape, name)} is more than the model's {most}."
            )
    if shape.layers < _fewest_layers(config):
        raise ConfigError("This model has two kinds of layer, so shrink.layers must be at least 2.")
    if heads_for(config, shape.hidden) is None:
        raise ConfigError(
            f"shrink.hidden={shape.hidden} is no whole number of attention heads. "
            f"Use a multiple of {math.lcm(32, full.hidden // config.num_attention_heads)}."
        )
    return shape


def ladder(config: Any) -> Iterator[Shape]:
    """Ever smaller shapes, for as long as there are any."""
    shape = shape_of(config)
    for layers, hidden, mlp in (*_FIRST_CUTS, *(_LATER_CUTS * 8)):
        widths = [x for x in _widths(shape.hidden) if heads_for(config, x)]
        smaller = Shape(
            max(round(shape.layers * layers), _fewest_layers(config)),
            _nearest(shape.hidden, hidden, widths),
            _nearest(shape.mlp, mlp, _widths(shape.mlp)),
        )
        if smaller.weights < 0.85 * shape.weights:
            shape = smaller
            yield shape


def steps_to(target: Shape, config: Any) -> Iterator[Shape]:
    """The target, after as few of the ladder's shapes as keep each cut moderate."""
    last = shape_of(config)
    for step in ladder(config):
        if target.weights >= _LEAST_KEPT * last.weights:
            break
        between = Shape(*map(max, vars(step).values(), vars(target).values()))
        if between not in (last, target):
            last = between
            yield last
    yield target


def _widths(below: int) -> list[int]:
    return list(range(_NARROWEST, below, _NARROWEST))


def _nearest(width: int, share: float, options: list[int]) -> int:
    """A multiple of 256 is preferred, since it opens the K-quant grids."""
    if share == 1 or not options:
        return width
    return min(options, key=lambda x: abs(math.log(x / width / share)) + 0.2 * bool(x % 256))
