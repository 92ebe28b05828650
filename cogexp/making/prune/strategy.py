"""Which file a search tries next: a pure function of how those before it fared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cogexp.core.config.shipping import QuantizingConfig, ShrinkConfig
from cogexp.making.prune.shapes import Cut, Shape
from cogexp.making.quantize.stage import grid_type
from cogexp.models.compute.grids import GRIDS

Phase = Literal["full", "smaller", "longer", "coarser", "trimmed"]
_OF_THE_FULL_MODEL = ("Q8_0", "Q4_0")
_RETRIED = 3  # shapes at most, since each costs about twice the one before


@dataclass(frozen=True)
class Trial:
    """All that it takes to make a file from the full model."""

    phase: Phase = "full"
    cuts: tuple[Cut, ...] = ()
    level: str | None = None  # None: the reference
    method: str = "plain"

    @property
    def shape(self) -> str | None:
        """A shape that comes twice was trained for longer."""
        if not self.cuts:
            return None
        again = len(self.cuts) > 1 and self.cuts[-2].shape == self.cuts[-1].shape
        return f"{self.cuts[-1].shape}{'-longer' * again}"


@dataclass(frozen=True)
class Tried:
    trial: Trial
    gap: float  # behind the full model
    holds: bool  # the pick's rule lets it ship
    is_near: bool
    minutes: float = 0.0  # that it took
    block: int = 256  # the most weights that the rows of all its matrices divide into


History = Sequence[Tried]


@dataclass(frozen=True)
class Pruning:
    """Down a ladder of shapes, then down the levels of the smallest that holds."""

    full_shape: Shape
    ladder: Sequence[Shape]
    shrink: ShrinkConfig
    gguf: QuantizingConfig

    def next(self, history: History) -> Trial | None:
        """The first of the `history` is the full model, whose minutes include its training."""
        shrunk = [tried for tried in history if tried.trial.cuts]
        # The next trial costs about what the one before did.
        minutes = sum(tried.minutes for tried in (*history, *shrunk[-1:]))
        if minutes <= (self.shrink.minutes or minutes) and (trial := self.wanted(history)):
            return trial
        if any(tried.holds for tried in shrunk):
            return None
        done = [tried.trial for tried in history]
        whole = (Trial(level=level) for level in _OF_THE_FULL_MODEL)
        return next((trial for trial in whole if trial not in done), None)

    def wanted(self, history: History) -> Trial | None:
        """The shrunk model to try next, if time were no object."""
        phases = self._smaller, self._longer, self._coarser, self._trimmed
        return next(filter(None, (phase(history) for phase in phases)), None)

    def _smaller(self, history: History) -> Trial | None:
        walked, missed = _of("smaller", history), _missed(history)
        # A smaller model trains for longer and may do better, and near misses differ by chance.
        is_lost = len(missed) > 1 and not missed[-1].is_near and missed[-1].gap >= missed[-2].gap
        if is_lost or len(walked) == len(self.ladder):
            return None
        cuts = tuple(Cut(shape, self.shrink.effort) for shape in self.ladder[: len(walked) + 1])
        return Trial("smaller", cuts, self.gguf.levels[0], self.gguf.method)

    def _longer(self, history: History) -> Trial | None:
        """The best miss, and if that is near, larger ones: they saw fewer rows for their cost."""
        missed, retried = _missed(history), _of("longer", history)
        if not missed or not self.shrink.effort or any(tried.holds for tried in retried):
            return None
        at = min(range(len(missed)), key=lambda place: missed[place].gap)
        left = missed[at::-1][len(retried) : _RETRIED if missed[at].is_near else 1]
        if not left:
            return None
        trial, best = left[0].trial, missed[at].trial.cuts[-1].shape
        shape = trial.cuts[-1].shape
        again = Cut(shape, self.shrink.effort * (shape.weights / best.weights))
        return replace(trial, phase="longer", cuts=(*trial.cuts, again))

    def _coarser(self, history: History) -> Trial | None:
        holding = [x for x in (*_of("smaller", history), *_of("longer", history)) if x.holds]
        lowered = _of("coarser", history)
        if not holding or not all(tried.holds for tried in lowered):
            return None
        grids = {level: GRIDS.get(grid_type(level)) for level in self.gguf.levels[1:]}
        block = holding[-1].block
        left = [x for x, grid in grids.items() if not grid or block % grid.stored_block == 0]
        if len(left) == len(lowered):
            return None
        return Trial("coarser", holding[-1].trial.cuts, left[len(lowered)], "trained")

    def _trimmed(self, history: History) -> Trial | None:
        """The whole model with the task's tokens alone, which needs no training."""
        has_one = any(tried.holds for tried in history if tried.trial.cuts)
        if has_one or not self.shrink.vocabulary or _of("trimmed", history):
            return None
        return Trial("trimmed", (Cut(self.full_shape, 0),), self.gguf.levels[0])


def _of(phase: Phase, history: History) -> list[Tried]:
    return [tried for tried in history if tried.trial.phase == phase]


def _missed(history: History) -> list[Tried]:
    """The shapes since the last one that held."""
    walked = _of("smaller", history)
    return walked[max((at + 1 for at, x in enumerate(walked) if x.holds), default=0) :]
