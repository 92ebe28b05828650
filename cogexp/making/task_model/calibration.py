"""A student's last touch: a temperature for its confidence, and the rate of its fallback.

Both go into weights that are there already, so any server gives them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cogexp.making.task_model.optimizer import on_q4_0
from cogexp.making.task_model.tokens import Speller

_TOP, _BATCH_TOKENS, _MOST_ROWS = 64, 8192, 256
_TEMPERATURES = torch.logspace(-0.5, 0.5, 101)
_USUAL_SPREAD, _MISLABELLED = 0.3, 0.005  # of the temperature's logarithm; of the rows
_LEAST_SCALE, _MOST_SCALE, _SAFE_LEAD = 0.3, 2.5, 2.0


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    scale: float = 1.0  # of the fallback's first token

    @torch.no_grad()
    def apply(self, model: Any, speller: Speller, is_rounded: bool) -> None:
        model.model.norm.weight.div_(self.temperature)
        for token in speller.fallback[:1]:
            row = model.get_input_embeddings().weight[token]
            row.copy_(on_q4_0(row * self.scale) if is_rounded else row * self.scale)


@dataclass(frozen=True)
class Reply:
    """A greedy one, with the fallback ruled out."""

    text: str
    logits: Tensor  # [tokens, _TOP]: the largest at each
    fallback: Tensor  # [tokens]: its logit


def scale_for(replies: Sequence[Reply], rate: float) -> float:
    """At which the fallback wins on that share of them, and never in the middle of one."""
    firsts = torch.tensor([[x.logits[0, 0], x.fallback[0]] for x in replies])
    needed = (firsts[:, 0] / firsts[:, 1].clamp(min=1e-3)).sort().values
    # The k-th of n values has k / (n + 1) of new ones below it.
    place = (rate * (len(needed) + 1) - 1) / max(len(needed) - 1, 1)
    later = [(x.logits[1:, 0] - _SAFE_LEAD) / x.fallback[1:].clamp(min=1e-3) for x in replies]
    safe = torch.cat([*later, torch.tensor([_MOST_SCALE])]).min().clamp(min=1)
    # Too few to tell: it was trained to win where an answer is as likely wrong as right.
    scale = needed.quantile(min(place, 1)) if place >= 0 else needed[0].clamp(max=1)
    return float(scale.clamp(_LEAST_SCALE, float(safe)))


def temperature_for(replies: Sequence[Reply], rights: Sequence[bool], scale: float) -> float:
    """The likeliest, given which replies are right. On few rows it stays near 1."""
    costs = (_TEMPERATURES.log() / _USUAL_SPREAD) ** 2 / 2
    for reply, is_right in zip(replies, rights, strict=True):
        logits = torch.cat([reply.logits, scale * reply.fallback[:, None]], 1)
        if logits[0, -1] <= logits[0, 0]:
            sure = (logits / _TEMPERATURES[:, None, None]).log_softmax(2)[..., 0].sum(1).exp()
            costs -= (_MISLABELLED + (sure if is_right else 1 - sure)).log()
    return float(_TEMPERATURES[costs.argmin()])


@torch.no_grad()
def replies_to(model: Any, speller: Speller, requests: Sequence[str], longest: int) -> list[Reply]:
    """`longest` is in tokens."""
    room = model.config.max_position_embeddings - longest - 2
    prompts = [[speller.start, *speller(x)[:room], speller.reply] for x in requests]
    order = sorted(range(len(prompts)), key=lambda at: -len(prompts[at]))
    found: dict[int, Reply] = {}
    while order:
        size = min(max(_BATCH_TOKENS // len(prompts[order[0]]), 1), _MOST_ROWS)
        some, order = order[:size], order[size:]
        found |= zip(
            some, _greedy(model, speller, [prompts[x] for x in some], longest), strict=True
        )
    return [found[at] for at in range(len(prompts))]


def _greedy(model: Any, speller: Speller, prompts: list[list[int]], longest: int) -> list[Reply]:
    tops, fallbacks, width = [], [], len(prompts[0])

    def watch(_: Tensor, logits: Tensor) -> Tensor:
        fallbacks.append(torch.full((len(logits),), -1e4))
        for token in speller.fallback[:1]:
            fallbacks[-1], logits[:, token] = logits[:, token].clone(), -1e4
        tops.append(logits.topk(_TOP).values)
        return logits

    ids = torch.tensor([[-1] * (width - len(x)) + x for x in prompts])
    made = model.generate(
        ids.clamp(min=0),
        attention_mask=ids >= 0,
        logits_processor=[watch],
        max_new_tokens=longest,
        do_sample=False,
        pad_token_id=speller.end,
    )
    replies = []
    for tokens, logits, fallback in zip(
        made[:, width:].tolist(), torch.stack(tops, 1), torch.stack(fallbacks, 1), strict=True
    ):
        end = [*tokens, speller.end].index(speller.end)
        replies.append(Reply(speller.text(tokens[:end]), logits[: end + 1], fallback[: end + 1]))
    return replies
