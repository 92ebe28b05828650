"""The teacher: the encoder, tuned with a head for the frame's choices and one that tags copies."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from cogexp.core import console
from cogexp.core.config.training import OptimizerConfig
from cogexp.data.framing import ABSENT, ITEM, NUMBER, TEXT, UNIT, Frame, Row, cut
from cogexp.making.task_model.encoder import Encoder
from cogexp.making.task_model.probe import SCALE, Choices
from cogexp.making.task_model.steps import OwnLoss, Step, fit
from cogexp.making.task_model.variation import Varier
from cogexp.models.compute import layers
from cogexp.models.compute.device import Hardware
from cogexp.training.objective import IGNORED

OUTSIDE, BEGINS, INSIDE, EDGES = 0, 1, 2, 3  # where a token lies. A tag is that, and a field
_BODY_RATE, _HEAD_RATE = 1.5e-4, 3e-3
_STEP_TOKENS, _MOST_ROWS, _READ_TOKENS, _READ_ROWS = 512, 32, 2048, 4096
_VARIED, _SURE = 0.5, 0.8
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Reading:
    """What the teacher makes of one request."""

    request: str
    meaning: Floats  # its sentence embedding
    chances: Floats  # [options], which add up to 1 within each field
    tags: Floats  # [tokens, edges + fields], as log-probabilities
    offsets: list[tuple[int, int]]  # of those tokens in the request


class Teacher(nn.Module):
    def __init__(self, encoder: Encoder, frame: Frame, hardware: Hardware) -> None:
        super().__init__()
        self.encoder, self.frame, self.hardware, self.body = (
            encoder,
            frame,
            hardware,
            encoder.body(),
        )
        for name, weight in self.body.named_parameters():
            # Words that the rows lack must stay where they are among those that they have.
            weight.requires_grad_("embeddings" not in name and "pooler" not in name)
        self.body.pooler = None
        width = self.body.config.hidden_size
        self.choices = nn.Linear(width, len(frame.options))
        self.tags = nn.Linear(width, EDGES + len(frame.fields)).requires_grad_(frame.copies)
        for weight in (*self.choices.parameters(), *self.tags.parameters()):
            nn.init.zeros_(weight)
        self.options = Choices(frame)
        self.to(hardware.device)
        is_slow = hardware.precision == "fp32"  # torch's own products, on some processors
        self._lean = layers.lean_forwards(self.body, hardware.device) if is_slow else {}

    def active(self) -> AbstractContextManager[Any]:
        return layers.swapped(self._lean)

    def forward(self, texts: Sequence[list[Any]]) -> tuple[Tensor, Tensor]:
        """Each text's meaning, and the states of all their tokens, end to end."""
        windows = [window.ids for own in texts for window in own]
        lengths = np.array(list(map(len, windows)))
        is_real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(is_real.shape, np.int64)
        ids[is_real] = [x for window in windows for x in window]
        owners = np.repeat(np.arange(len(texts)), list(map(len, texts))).repeat(lengths)
        given, mask, owner = (
            torch.from_numpy(x).to(self.hardware.device) for x in (ids, is_real, owners)
        )
        states = self.body(input_ids=given, attention_mask=mask.long())[0][mask].float()
        sums = states.new_zeros(len(texts), states.shape[1]).index_add(0, owner, states)
        return normalize(sums, dim=1), states

    def log_chances(self, meanings: Tensor) -> Tensor:
        with torch.autocast(meanings.device.type, enabled=False):
            return self.options.log_chances(self.choices(SCALE * meanings))

    def probe(self, meanings: Tensor, rows: Sequence[Row]) -> None:
        """Fit the choices' head to the frozen encoder, so that tuning starts from a good one."""
        head = self.options.fitted(meanings, self.options.wanted(rows))
        self.choices.load_state_dict(head.state_dict())

    def tune(
        self,
        varier: Varier,
        soft: Floats,
        tokens: float,
        length: float,
        rate: float,
        seed: int,
        work: Path,
    ) -> None:
        """On about that many `tokens`, `length` to a row. `rate` is a share of the usual.

        `soft` has the chances of the varier's last rows, whose answers are guesses.
        """
        rows, size = varier.rows, min(max(round(_STEP_TOKENS / length), 4), _MOST_ROWS)
        per_epoch, known = math.ceil(len(rows) / size), len(rows) - len(soft)
        guessed = self.options.normalized(torch.from_numpy(soft))

        @lru_cache(1)
        def batches(epoch: int) -> list[list[tuple[int, Row]]]:
            random = Random(f"{seed} {epoch}")
            varied = [varier.kept(x, random) if random.random() < _VARIED else x for x in rows]
            # Rows of one length are padded less.
            ordered = sorted(
                enumerate(varied), key=lambda x: len(x[1].request) * random.uniform(0.85, 1.15)
            )
            return random.sample(
                [ordered[at : at + size] for at in range(0, len(rows), size)], per_epoch
            )

        def make(number: int) -> Step:
            places, own = zip(*batches(number // per_epoch)[number % per_epoch], strict=True)
            texts, wanted = self.encoder.windows([x.request for x in own]), self.options.wanted(own)
            guess = torch.tensor(places) - known
            is_due = self.options.in_fields(wanted[guess >= 0], "sum")
            wanted[guess >= 0] = is_due * guessed[guess[guess >= 0]]
            count = sum(len(x) for windows in texts for x in windows)
            return Step.of(count, (own, texts, wanted, size))

        groups = [
            {"params": [x for x in part.parameters() if x.requires_grad], "lr": rate * own}
            for part, own in (
                (self.body, _BODY_RATE),
                (self.choices, _HEAD_RATE / 3),
                (self.tags, _HEAD_RATE),
            )
        ]
        for module in self.modules():
            if isinstance(module, nn.Dropout):  # the variations do its job, at less cost
                module.p = 0.0
        optimizer = torch.optim.AdamW([x for x in groups if x["params"]], fused=True)
        steps, schedule = math.ceil(tokens / length / size), OptimizerConfig(schedule="linear")
        fit(
            _Tuning(self, self.hardware.device),
            optimizer,
            make,
            steps,
            self.hardware,
            work,
            schedule,
        )

    def read(self, requests: Sequence[str], name: str = "the teacher") -> Iterator[Reading]:
        self.eval()
        with console.progress(f"Asking {name}", len(requests), " rows") as bar:
            for start in range(0, len(requests), _READ_ROWS):
                some = requests[start : start + _READ_ROWS]
                with torch.no_grad(), self.active(), self.hardware.autocast():
                    found = dict(self._read(some))
                yield from (found[at] for at in range(len(some)))
                bar.update(len(some))

    def _read(self, requests: Sequence[str]) -> Iterator[tuple[int, Reading]]:
        texts = self.encoder.windows(requests)
        lengths = [sum(map(len, windows)) for windows in texts]
        order = sorted(range(len(texts)), key=lengths.__getitem__, reverse=True)
        while order:
            size = max(_READ_TOKENS // lengths[order[0]], 1)
            some, order = order[:size], order[size:]
            meanings, states = self([texts[at] for at in some])
            tags = self.tags(states if self.frame.copies else states[:0]).float()
            tags = torch.cat([tags[:, :EDGES].log_softmax(1), tags[:, EDGES:].log_softmax(1)], 1)
            by_row = np.split(tags.cpu().numpy(), np.cumsum([lengths[at] for at in some])[:-1])
            chances = self.log_chances(meanings).exp().cpu().numpy()
            for at, meaning, own, tagged in zip(
                some, meanings.cpu().numpy(), chances, by_row, strict=True
            ):
                offsets = _offsets(texts[at]) if self.frame.copies else []
                yield at, Reading(requests[at], meaning, own, tagged, offsets)


class _Tuning(OwnLoss):
    model: Teacher

    def active(self) -> AbstractContextManager[Any]:
        return self.model.active()

    def loss_of(self, batch: tuple[list[Row], list[list[Any]], Tensor, int]) -> Tensor:
        (rows, texts, chances, size), teacher = batch, self.model
        meanings, states = teacher(texts)
        loss = -(teacher.log_chances(meanings) * chances.to(self.device)).sum()
        if teacher.frame.copies:
            wanted = [
                x for row, own in zip(rows, texts, strict=True) for x in _tags(row, _offsets(own))
            ]
            loss = loss + tagging_loss(
                teacher.tags(states), torch.tensor(wanted, device=self.device)
            )
        return loss / size


def tagging_loss(logits: Tensor, wanted: Tensor) -> Tensor:
    """Summed over tokens. `wanted` [tokens, 2] has each one's edge and field."""
    edges, fields = logits[:, :EDGES].float(), logits[:, EDGES:].float()
    return cross_entropy(edges, wanted[:, 0], reduction="sum") + cross_entropy(
        fields, wanted[:, 1], reduction="sum"
    )


def _offsets(windows: Sequence[Any]) -> list[tuple[int, int]]:
    return [offset for window in windows for offset in window.offsets]


def _spans(row: Row) -> list[tuple[int, int]]:
    edges = np.cumsum([len(part) for part in row.parts]).tolist()
    return list(zip(edges[:-1:2], edges[1::2], strict=True))


def _tags(row: Row, offsets: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    tags = [(OUTSIDE if end > start else IGNORED, IGNORED) for start, end in offsets]
    for span, field in zip(_spans(row), row.tags, strict=True):
        for number, at in enumerate(_tokens_in(span, offsets)):
            tags[at] = INSIDE if number else BEGINS, field
    return tags


def _tokens_in(span: tuple[int, int], offsets: Sequence[tuple[int, int]]) -> list[int]:
    return [at for at, (start, end) in enumerate(offsets) if start < span[1] and span[0] < end]


class Answerer:
    """From what the teacher reads to rows whose answers fit the frame."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.fields = np.array([field for field, _ in frame.options])
        self.starts = np.flatnonzero(np.diff(self.fields, prepend=-1))
        self._writes = np.array([literal != ABSENT for _, literal in frame.options])
        self._leads = np.array(sorted(frame.allowed))
        self._lead_options = np.where(self._leads < 0, frame.absences[frame.lead], self._leads)
        self._open, self._taggable = {}, {}
        for lead, allowed in frame.allowed.items():
            may, must = (
                np.isin(self.fields, list(allowed)),
                np.isin(self.fields, list(frame.required[lead])),
            )
            self._open[lead] = np.where(self._writes, may, ~must).astype(np.float32)
            self._open[lead][self.fields == frame.lead] = 1
            self._taggable[lead] = [at for at in sorted(allowed) if frame.fields[at].copied]

    def answered(self, reading: Reading) -> tuple[Row, Floats, float]:
        """The row, the chance of each option, and how sure the teacher is of the copies."""
        lead = int(self._leads[reading.chances[self._lead_options].argmax()])
        chances = reading.chances * self._open[lead]
        spans, sure = self._copies(reading) if self._taggable[lead] else ([], 1.0)
        fields, sure_of_fields = self._named(reading, spans, lead)
        kept = [span for span, field in zip(spans, fields, strict=True) if field >= 0]
        tags = tuple(field for field in fields if field >= 0)
        row = Row(cut(reading.request, kept), tags, self.likeliest(chances))
        return row, chances, min(sure, sure_of_fields)

    def confirmed(
        self, reading: Reading, row: Row, is_new: Sequence[bool], is_guess: bool
    ) -> tuple[Row, Floats]:
        """A row whose answer is known. Which field a new value belongs in, the teacher may know."""
        lead = self.frame.lead_of(row)
        chances = reading.chances * self._open[lead]
        # Where choices decide which copies there are, they must stay the row's.
        if is_guess and not self.frame.copies:
            return self.answered(reading)[:2]
        if not is_guess or self.likeliest(chances) != row.chosen:
            chances *= 0.49
            chances[self.frame.wanted(row)] += 0.51
        if row.texts:
            return row, chances * 0
        if any(is_new):
            fields, sure = self._named(reading, _spans(row), lead)
            moved = {x for a, b in zip(fields, row.tags, strict=True) if a != b for x in (a, b)}
            stay = all(new or a == b for new, a, b in zip(is_new, fields, row.tags, strict=True))
            if sure > _SURE and stay and not moved & self.frame.required[lead]:
                row = row._replace(tags=tuple(fields))
        return row._replace(chosen=self.likeliest(chances)), chances

    def missing(self, row: Row) -> set[int]:
        """The fields that it lacks: its choices ask for a text, or such answers always have one."""
        frame, said = self.frame, [self.frame.options[option] for option in row.chosen]
        texts = {field for field, literal in said if literal == TEXT}.difference(row.filled)
        if not frame.spells:
            return texts
        own = frame.covered([*row.filled, *(field for field, _ in said)])
        return texts | (frame.required[frame.lead_of(row)] - own)

    def confidence(self, chances: Floats) -> float:
        """In the likeliest option of every field at once."""
        tops, sums = (x.reduceat(chances, self.starts) for x in (np.maximum, np.add))
        return float(np.prod(tops[sums > 0] / sums[sums > 0]))

    def likeliest(self, chances: Floats) -> tuple[int, ...]:
        tops = np.maximum.reduceat(chances, self.starts)[self.fields]
        found = np.flatnonzero((chances == tops) & (chances > 0)).tolist()
        best = {self.frame.options[at][0]: at for at in reversed(found)}  # of equals, the first
        return tuple(sorted(at for at in best.values() if self._writes[at]))

    def _copies(self, reading: Reading) -> tuple[list[tuple[int, int]], float]:
        """Each unit of the request lies where its first token does."""
        spans: list[tuple[int, int]] = []
        edges, offsets = np.exp(reading.tags[:, :EDGES]).tolist(), reading.offsets
        sure, at, is_open, last = 1.0, 0, False, -1
        for unit in UNIT.finditer(reading.request):
            while at < len(offsets) and offsets[at][1] <= unit.start():
                at += 1
            if at == len(offsets):
                break
            outside, begins, inside = edges[at]
            if outside > 0.5:
                sure, is_open = min(sure, outside), False
            elif is_open and (inside > begins or at == last):
                spans[-1], sure = (spans[-1][0], unit.end()), min(sure, max(inside, begins))
            else:
                spans.append(unit.span())
                sure, is_open = min(sure, begins), True
            last = at
        return spans, sure

    def _named(
        self, reading: Reading, spans: Sequence[tuple[int, int]], lead: int
    ) -> tuple[list[int], float]:
        """The field of each span, or -1. The surest choose first, and only a list takes several."""
        offers = []
        for at, span in enumerate(spans):
            tokens = _tokens_in(span, reading.offsets) or [0]
            chances = np.exp(reading.tags[tokens, EDGES:]).mean(0).tolist()
            offers += [(chances[field], at, field) for field in self._taggable[lead]]
        fields, sure = [-1] * len(spans), 1.0
        for chance, at, field in sorted(offers, reverse=True):
            if chance < 0.01:
                break
            own = self.frame.fields[field]
            fits = (
                own.quoted or not own.path or NUMBER.fullmatch(reading.request[slice(*spans[at])])
            )
            if fields[at] < 0 and fits and (field not in fields or ITEM in own.path):
                fields[at], sure = field, min(sure, chance)
        return fields, 0.0 if -1 in fields else sure
