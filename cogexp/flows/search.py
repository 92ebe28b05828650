"""Shipping shrunk models: the one that was asked for, or the smallest that does the task."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.errors import ConfigError
from cogexp.core.files import share
from cogexp.core.metrics import PER_TOKEN
from cogexp.core.results import QuantResult
from cogexp.core.runs import Run
from cogexp.flows.shipping import Shipping
from cogexp.making.prune.shapes import Shape, ladder, steps_to
from cogexp.making.prune.stage import Shrinker
from cogexp.making.quantize.stage import grid_type
from cogexp.models.compute.grids import GRIDS
from cogexp.runtime.llama.files import GgufFile
from cogexp.runtime.llama.header import read_header
from cogexp.select.verdicts import Standing, pick_among, standing
from cogexp.training.stage import SavedModel

T = TypeVar("T")
FULL_MODEL = "full_model"
_OF_THE_FULL_MODEL = ("Q8_0", "Q4_0")
_RETRIED = 3  # shapes at most, since each costs about twice the one before


def check_search(cfg: Config, shipping: Shipping) -> None:
    if not cfg.gguf_eval.enabled or not cfg.gguf_eval.levels:
        raise ConfigError("+experiment=smallest scores GGUF files. Give gguf_eval.quant a level.")
    if not shipping.examiner.scorers or cfg.pick.metric in PER_TOKEN:
        raise ConfigError(
            "+experiment=smallest ranks by a task's metric, since losses cannot be compared across "
            "vocabularies. It needs rows with answers, a scorer, and a pick.metric of replies."
        )
    if not shipping.data.eval.examples:
        raise ConfigError("+experiment=smallest needs rows to choose by. Raise data.eval_fraction.")


def ship_shrunk(shrinker: Shrinker, shipping: Shipping, full: SavedModel) -> None:
    model, cfg = full, shipping.cfg
    steps = steps_to(shrinker.target, shrinker.config) if cfg.shrink.effort else [shrinker.target]
    for shape in steps:
        model = shrinker.step(full, model, shape, cfg.shrink.effort)
    _replace_model(shipping, model)
    if cfg.gguf_eval.enabled:
        shipping.score_full(full)
        small = shipping.narrowed(shrinker.tokenizer, shrinker.data, str(shrinker.target))
        reference = small.ship_reference(model)
        for level in cfg.gguf_eval.levels:
            small.ship_level(level, reference, model)
        small.finish()


def _replace_model(shipping: Shipping, model: SavedModel) -> None:
    (shipping.folder / "model").rename(shipping.folder / FULL_MODEL)
    share(model.folder, shipping.folder / "model")


@dataclass
class _Tried:
    shipping: Shipping
    model: SavedModel
    file: GgufFile
    quant: QuantResult
    shape: Shape
    standing: Standing


@dataclass
class Search:
    shrinker: Shrinker
    shipping: Shipping
    full: SavedModel
    started: float  # on the monotonic clock, when the run began
    _tried: list[_Tried] = field(default_factory=list)
    _last_minutes: float = 0.0

    def run(self) -> None:
        shipping, cfg = self.shipping, self.shipping.cfg
        self._small = shipping.narrowed(self.shrinker.tokenizer, self.shrinker.data, "")
        reference = shipping.reference_of(self.full)
        shipping.result.reference = reference.level
        self._score(shipping, self.full, reference, self.shrinker.full_shape)
        shipping.finish()  # a scorer that fails must not cost an hour
        if holding := self._walk():
            self._lower_the_level(holding)
        elif not self._try_the_vocabulary_alone():
            for level in _OF_THE_FULL_MODEL:
                file = shipping.quantized(level, "plain", reference, self.full)
                self._score(shipping, self.full, file, self.shrinker.full_shape)
        chosen = pick_among(self._run(), cfg.pick)
        for each in self._tried:
            if each.quant is chosen or each.file is reference:
                each.shipping.score_unseen(each.file, each.quant)
            if each.quant is chosen and each.model is not self.full:
                _replace_model(shipping, each.model)
        self._small.finish(with_doctor=False)

    def _walk(self) -> _Tried | None:
        """The smallest that holds."""
        holding, missed, model = None, list[_Tried](), self.full
        effort = self.shipping.cfg.shrink.effort
        for shape in self._while_there_is_time(ladder(self.shrinker.config)):
            console.say(
                f"\nTrying {shape.layers} layers, {shape.hidden} wide, with an MLP of {shape.mlp}."
            )
            tried = self._try(model, shape, str(shape), effort)
            model = tried.model
            now = tried.standing
            holding, missed = (tried, []) if now.holds else (holding, [*missed, tried])
            # A smaller model trains for longer and may do better, and near misses differ by chance.
            if len(missed) > 1 and not now.is_near and now.gap >= missed[-2].standing.gap:
                break
        return (self._train_longer(missed, effort) if missed and effort else None) or holding

    def _train_longer(self, missed: list[_Tried], effort: float) -> _Tried | None:
        """The best miss, and if that is near, larger ones: they saw fewer rows for their cost."""
        at = min(range(len(missed)), key=lambda place: missed[place].standing.gap)
        best = missed[at]
        chosen = missed[at::-1][: _RETRIED if best.standing.is_near else 1]
        for miss in self._while_there_is_time(iter(chosen)):
            console.say(f"\nTraining {miss.shape} for longer.")
            own = effort * (miss.shape.weights / best.shape.weights)
            tried = self._try(miss.model, miss.shape, f"{miss.shape}-longer", own)
            if tried.standing.holds:
                return tried
        return None

    def _try(self, parent: SavedModel, shape: Shape, name: str, effort: float) -> _Tried:
        model, gguf = (
            self.shrinker.step(self.full, parent, shape, effort),
            self.shipping.cfg.gguf_eval,
        )
        small = self._small.named(name)
        file = small.quantized(gguf.levels[0], gguf.method, small.reference_of(model), model)
        return self._score(small, model, file, shape)

    def _try_the_vocabulary_alone(self) -> bool:
        """Whether that holds. It needs no training."""
        cfg, whole = self.shipping.cfg, [self.shrinker.full_shape]
        for shape in self._while_there_is_time(iter(whole if cfg.shrink.vocabulary else [])):
            console.say("\nTrying the whole model, with the task's tokens alone.")
            model = self.shrinker.step(self.full, self.full, shape, effort=0)
            small = self._small.named(str(shape))
            reference = small.reference_of(model)
            file = small.quantized(cfg.gguf_eval.levels[0], "plain", reference, model)
            return self._score(small, model, file, shape).standing.holds
        return False

    def _lower_the_level(self, holding: _Tried) -> None:
        small, model, gguf = holding.shipping, holding.model, self.shipping.cfg.gguf_eval
        reference = small.reference_of(model)
        widths = [x.shape[0] for x in read_header(reference.path).tensors if len(x.shape) == 2]
        for level in self._while_there_is_time(iter(gguf.levels[1:])):
            grid = GRIDS.get(grid_type(level))
            if grid and any(width % grid.stored_block for width in widths):
                continue
            file = small.quantized(level, "trained", reference, model)
            if not self._score(small, model, file, holding.shape).standing.holds:
                break

    def _score(self, shipping: Shipping, model: SavedModel, file: GgufFile, shape: Shape) -> _Tried:
        quant = shipping.ship_candidate(file)
        found = standing(self._run(), quant, self.shipping.cfg.pick)
        outcome = "" if not self._tried else ": it holds" if found.holds else ": it falls short"
        console.say(
            f"{file.level} of {shipping.shape or 'the full model'}, "
            f"{console.size(quant.bytes)}, {found.score}{outcome}. "
            f"{self._minutes():.0f} minutes so far."
        )
        self._tried.append(_Tried(shipping, model, file, quant, shape, found))
        return self._tried[-1]

    def _run(self) -> Run:
        return Run(self.shipping.folder, self.shipping.result, examples=self.shipping.examples)

    def _minutes(self) -> float:
        return (time.monotonic() - self.started) / 60

    def _while_there_is_time(self, items: Iterator[T]) -> Iterator[T]:
        """Each costs about what the one before did."""
        limit = self.shipping.cfg.shrink.minutes
        for item in items:
            if limit and self._minutes() + self._last_minutes > limit:
                self.shipping.result.out_of_time = True
                return
            before = self._minutes()
            yield item
            self._last_minutes = self._minutes() - before
