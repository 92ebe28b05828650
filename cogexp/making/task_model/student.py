"""The student: a tiny Llama that learns the teacher's answers, its doubts, meanings and tags."""

from dataclasses import dataclass, replace
from random import Random
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from cogexp.data.framing import ABSENT, TEXT, Frame, Row
from cogexp.making.prune.shapes import Shape
from cogexp.making.task_model.pool import RIVALS, Pool
from cogexp.making.task_model.probe import Choices
from cogexp.making.task_model.steps import OwnLoss, Step
from cogexp.making.task_model.teacher import BEGINS, EDGES, INSIDE, OUTSIDE, tagging_loss
from cogexp.making.task_model.tokens import Speller
from cogexp.making.task_model.variation import Varier
from cogexp.models.compute.matmul import linear
from cogexp.models.compute.packing import Pack
from cogexp.training.fast.objective import PackedObjective
from cogexp.training.objective import IGNORED

_HEAD_WIDTH = 32
_STEP_TOKENS, _FEWEST_ROWS = 2048, 8
_OWN_SHARE, _VARIED, _VARIED_WITH_COPIES = 0.15, 0.4, 0.7
_TAGGING = 0.3
_LEAST_ODDS, _SAMPLED = 2e-3, 300
_TARGETS, _MOST_UNSURE = RIVALS + 2, 1.5  # with the answer's own token, and the fallback

# A piece of an answer: a token or, below 0, the complement of a value's number. Where the teacher
# has doubts, other tokens follow, and the weight of each.
Piece = tuple[int, tuple[list[int], list[float]] | None]


def weight_of_meaning(frame: Frame, has_little_text: bool) -> float:
    """Of the loss on the teacher's embedding. It steers choices more than copies."""
    if frame.copies:
        return 4.0 if has_little_text and Choices(frame).is_open.any() else 0.5
    return 8.0 if has_little_text else 3.0


def new_student(shape: Shape, tokenizer: Any, context: int, fallback: str | None) -> Any:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.hidden // _HEAD_WIDTH,
        max_position_embeddings=context,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        initializer_range=0.5 * shape.hidden**-0.5,
    )
    if fallback:
        config.fallback_reply = fallback
    model = LlamaForCausalLM(config)
    nn.init.constant_(model.model.norm.weight, 0.3)  # or at first each token would predict itself
    return model


@dataclass(frozen=True)
class _Batch:
    pack: Pack
    among: Tensor  # the tokens that the softmax is over
    targets: Tensor  # [labels, _TARGETS] different places among those
    weights: Tensor  # of each
    rows: int
    knowing: Tensor  # the labels at which the student is to know its request's meaning
    meanings: Tensor  # [knowing, width]
    tags: Tensor | None  # [tokens, 2]


class Lessons:
    """Each step's rows are drawn from the pool, and many of them varied once more."""

    def __init__(self, pool: Pool, varier: Varier, speller: Speller, seed: int) -> None:
        self._pool, self._varier, self._speller, self._seed = pool, varier, speller, seed
        self._frame, self._size = varier.frame, speller.core.get_vocab_size()
        self._answers: list[list[Piece] | None] = [None] * len(pool.rows)
        self._centre = (
            torch.from_numpy(pool.meanings[:: len(pool.rows) // 4096 + 1]).float().mean(0)
        )
        # Until this step, the softmax has the step's own tokens and a sample of the others.
        self.whole_from = 0
        self._always = np.array([*range(2 * _TARGETS), *speller.fixed_ids])
        some = pool.rows[: pool.own : pool.own // 256 + 1]
        length = sum(len(speller(row.request)) for row in some) / len(some)
        self.step_tokens = max(_STEP_TOKENS, round(_FEWEST_ROWS * length))

    def step(self, number: int) -> Step:
        pool, speller, frame = self._pool, self._speller, self._frame
        random, varied = (
            Random(f"{self._seed} {number}"),
            _VARIED_WITH_COPIES if frame.copies else _VARIED,
        )
        ids: list[int] = []
        labels: list[int] = []
        drawn, starts, prompts, firsts, spans, doubts = [], [], [], [], [], []
        while len(ids) < self.step_tokens:
            at = int(
                random.random() * (pool.own if random.random() < _OWN_SHARE else len(pool.rows))
            )
            row = pool.rows[at]
            if random.random() < varied:
                row = self._varier.kept(row, random)
            drawn.append(at)
            starts.append(len(ids))
            firsts.append(len(labels))
            ids.append(speller.start)
            values = []
            for place, own in enumerate(speller.parts(row.parts)):
                if place % 2:
                    tag, part = row.tags[place // 2], row.parts[place]
                    spans.append(
                        (len(ids) + (own[:1] == [speller.space]), len(ids) + len(own), tag)
                    )
                    is_plain = part.isprintable() and '"' not in part and "\\" not in part
                    values.append(speller(part if is_plain else frame.spelt(tag, part)))
                ids += own
            values += [speller(frame.spelt(field, text)) for field, text in row.texts]
            prompts.append(len(ids))
            for token, doubt in self._answers[at] or self._answer(at):
                if doubt:
                    doubts.append((len(labels), *doubt))
                labels += [token] if token >= 0 else values[~token]
            ids += [speller.reply, *labels[firsts[-1] : -1]]
        return Step.of(
            len(ids),
            self._batch(number, ids, labels, drawn, starts, prompts, firsts, spans, doubts),
        )

    def _batch(
        self,
        number: int,
        ids: list[int],
        labels: list[int],
        drawn: list[int],
        starts: list[int],
        prompts: list[int],
        firsts: list[int],
        spans: list[tuple[int, int, int]],
        doubts: list[tuple[int, list[int], list[float]]],
    ) -> _Batch:
        edges, places = np.array([*starts, len(ids)]), np.arange(len(ids))
        row_of = np.repeat(np.arange(len(starts)), np.diff(edges))
        is_answer = places >= np.array(prompts)[row_of]
        pack = Pack(
            np.array(ids),
            places - edges[row_of],
            edges[row_of + 1],
            places[is_answer],
            np.array(labels),
        )
        among = np.arange(self._size)
        if number < self.whole_from:
            some = np.random.RandomState(number).randint(self._size, size=_SAMPLED)
            among = np.unique(np.concatenate([self._always, pack.ids, some]))
        targets = (among.searchsorted(pack.labels)[:, None] + np.arange(_TARGETS)) % len(among)
        weights = np.zeros(targets.shape, np.float32)
        weights[:, 0] = 1
        if doubts:
            at, tokens, shares = zip(*doubts, strict=True)
            targets[list(at)], weights[list(at)] = among.searchsorted(tokens), shares
        tags = None
        if self._frame.copies:
            tags = np.full((len(ids), 2), IGNORED)
            tags[~is_answer, 0] = OUTSIDE
            for start, end, field in spans:
                tags[start:end] = INSIDE, field
                tags[start, 0] = BEGINS
        # Each choice is made from the whole request, and not the first alone.
        is_choice = np.flatnonzero(pack.labels != self._speller.end)
        knowing = np.array(firsts) if self._frame.spells else np.union1d(firsts, is_choice)
        meant = self._pool.meanings[np.array(drawn)[row_of[pack.predictors[knowing]]]]
        meanings = torch.from_numpy(meant).float() - self._centre
        return _Batch(
            pack,
            torch.from_numpy(among),
            torch.from_numpy(targets),
            torch.from_numpy(weights),
            len(drawn),
            torch.from_numpy(knowing),
            meanings,
            None if tags is None else torch.from_numpy(tags),
        )

    def _answer(self, at: int) -> list[Piece]:
        """A rival option counts at the first token in which its answer parts from this one."""
        row, options = self._pool.rows[at], self._frame.options
        fallback, confidence = self._speller.fallback, float(self._pool.confidence[at])
        if not confidence:
            return [(token, None) for token in (*fallback, self._speller.end)]
        own = self._tokens(row, row.chosen)
        odds_at: dict[int, dict[int, float]] = {}
        if fallback and own[0] >= 0:  # it is as likely as the answer is to be wrong
            odds_at[0] = {own[0]: 1.0, fallback[0]: min(1 / confidence - 1, _MOST_UNSURE)}
        for rival, odds in zip(
            self._pool.rivals[at].tolist(), self._pool.odds[at].tolist(), strict=True
        ):
            if odds < _LEAST_ODDS or options[rival][1] == TEXT:
                continue
            chosen = [x for x in row.chosen if options[x][0] != options[rival][0]]
            other = self._tokens(
                row, tuple(sorted(chosen + [rival] * (options[rival][1] != ABSENT)))
            )
            place = next(
                (x for x, (a, b) in enumerate(zip(own, other, strict=False)) if a != b), None
            )
            if place is not None and min(own[place], other[place]) >= 0:
                found = odds_at.setdefault(place, {own[place]: 1.0})
                found[other[place]] = found.get(other[place], 0.0) + odds
        answer: list[Piece] = [(token, None) for token in own]
        for place, found in odds_at.items():
            spare = [x for x in range(2 * _TARGETS) if x not in found][: _TARGETS - len(found)]
            total = sum(found.values())
            answer[place] = (
                own[place],
                ([*found, *spare], [x / total for x in found.values()] + [0.0] * len(spare)),
            )
        self._answers[at] = answer
        return answer

    def _tokens(self, row: Row, chosen: tuple[int, ...]) -> list[int]:
        fixed, pieces = self._speller.fixed, self._frame.pieces(row.filled, chosen)
        return [
            *(y for x in pieces for y in (fixed[x] if isinstance(x, str) else [~x])),
            self._speller.end,
        ]


class Learning(OwnLoss, PackedObjective):
    """The two heads serve training alone, and do not ship."""

    model: Any

    def __init__(
        self, model: Any, device: torch.device, meaning_width: int, fields: int, weight: float
    ) -> None:
        super().__init__(model.to(device), device)
        width, self._weight = model.config.hidden_size, weight
        self.meaning = nn.Linear(width, meaning_width, bias=False, device=device)
        self.tagging = nn.Linear(
            width, EDGES + fields + (EDGES + fields) % 2, bias=False, device=device
        )

    def loss_of(self, batch: _Batch) -> Tensor:
        targets, weights, knowing, meanings = (
            x.to(self.device) for x in (batch.targets, batch.weights, batch.knowing, batch.meanings)
        )
        # An answer can use only what the last layer reads of the request, so that is tagged.
        read: list[Tensor] = []
        norm = self.model.model.layers[-1].input_layernorm
        with norm.register_forward_hook(lambda _, __, output: read.append(output)):
            output = self.predict_packed(batch.pack)
        table = output.head.weight.index_select(0, batch.among.to(self.device))
        head: Any = SimpleNamespace(weight=table, bias=None)
        loss = replace(output, head=head).total(
            targets, lambda log_probs, rows: -(log_probs * weights[rows]).sum(), 1 / batch.rows
        )
        guessed = linear(output.hidden[knowing], self.meaning.weight, None).float()
        apart = 1 - torch.cosine_similarity(guessed, meanings).mean()
        if batch.tags is None:
            return loss + self._weight * apart
        tagged = tagging_loss(
            linear(read[0][0], self.tagging.weight, None), batch.tags.to(self.device)
        )
        return loss + self._weight * apart + _TAGGING * tagged / batch.rows
