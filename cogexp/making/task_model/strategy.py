"""Which size of task model a search tries next: from small to large, until one holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cogexp.data.framing import Frame
from cogexp.making.prune.shapes import Cut, Shape
from cogexp.making.prune.strategy import History, Trial

TRAINED_LEVEL = "Q4_0"  # a student can end on its grid
_WORDS_A_TOKEN, _WIDE_VOCABULARY = 3, 7000


@dataclass(frozen=True)
class Size:
    shape: Shape
    tokens: int  # at most, in its vocabulary
    effort: float = 1.0


_TO_CHOOSE = (
    Size(Shape(2, 128, 256), 4000),
    Size(Shape(3, 128, 384), 6000, 1.5),
    Size(Shape(4, 256, 512), 8000, 2.0),
)
# Copying takes two layers, and finding what to copy one more.
_TO_SPELL = (Size(Shape(3, 128, 256), 2700), Size(Shape(4, 192, 384), 7500, 1.6))


def sizes_for(frame: Frame, words: int, has_little_text: bool = False) -> list[Size]:
    """It saves the time of the smallest where that has no room for the task's different `words`."""
    sizes = list(_TO_SPELL if frame.spells else _TO_CHOOSE)
    if has_little_text:  # room for words that the rows lack, which no more layers make up for
        sizes = sizes if frame.spells else sizes[:1]
        return [replace(size, tokens=max(size.tokens, _WIDE_VOCABULARY)) for size in sizes]
    return sizes[words > _WORDS_A_TOKEN * sizes[0].tokens :]


@dataclass(frozen=True)
class Growing:
    sizes: Sequence[Size]
    level: str
    minutes: float | None = None

    def next(self, history: History) -> Trial | None:
        """The minutes of the first of the `history` include the teacher's."""
        if not (trial := self.wanted(history)) or not history or not self.minutes:
            return trial
        spent = sum(tried.minutes for tried in (*history, history[-1]))
        return trial if spent <= self.minutes else None

    def wanted(self, history: History) -> Trial | None:
        """The model to try next, if time were no object."""
        is_lost = len(history) > 1 and history[-1].gap >= history[-2].gap
        if is_lost or len(history) == len(self.sizes) or any(tried.holds for tried in history):
            return None
        size = self.sizes[len(history)]
        method = "trained" if self.level == TRAINED_LEVEL else "plain"
        return Trial(cuts=(Cut(size.shape, size.effort),), level=self.level, method=method)

    def size_of(self, trial: Trial) -> Size:
        return next(size for size in self.sizes if size.shape == trial.cuts[0].shape)
