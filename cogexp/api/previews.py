"""A data file as training would read it. Nothing is stored."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

from cogexp.api.rows import as_path
from cogexp.core import console
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.console import counted
from cogexp.core.errors import DataError
from cogexp.core.store import Store
from cogexp.data.examples import ROWS_READ
from cogexp.data.framing import Frame, NoFrame
from cogexp.data.read.rows import whole_request
from cogexp.data.read.sources import find_sources
from cogexp.data.records.reading import Item, ReadCounts, read_whole
from cogexp.data.records.shapes import lacks_answer
from cogexp.evaluate.task import task_from, task_of
from cogexp.launch.data_options import training_data

if TYPE_CHECKING:
    from cogexp.data.examples import Split

T = TypeVar("T")

_STAND_IN = {"role": "assistant", "content": "(the teacher's reply)"}


class Preview:
    def __init__(self, path: str | None, overrides: Sequence[str]) -> None:
        self.cfg, objective = training_data(path, overrides)
        self._has_teacher = objective in ("distill", "grpo")
        self._unanswered = 0

    def read(self, take: Callable[[Iterator[Item]], T]) -> T:
        """What `take` makes of all the items. It starts anew if some turn out to lack answers."""
        try:
            return take(self._items(self._has_teacher))
        except DataError as error:
            if self._has_teacher:
                raise
            refusal = error
        taken = take(self._items(may_lack_answer=True))
        console.warn(
            f"Only objective=distill and grpo take rows without answers. Others stop: {refusal}"
        )
        return taken

    def tokens(self, model: str, take: Callable[[Any, "Split"], T]) -> T:
        """What `take` makes of the model's tokenizer, as training amends it, and the examples."""
        from cogexp.data.prepare import prepare_file
        from cogexp.models.source import locate
        from cogexp.models.tokenizer import load_tokenizer

        cfg = self.cfg
        find_sources(cfg.path, whole_request(cfg.path, cfg))  # a wrong path fails before a download
        tokenizer = load_tokenizer(locate(model, weights=False).tokenizer_folder)
        with TemporaryDirectory(prefix="cogexp-") as folder:
            store = Store(Path(folder), quiet=True)
            try:
                suited, split = prepare_file(cfg.path, cfg, tokenizer, store, part="data")
                console.say(task_of(split).announcement(ScoringConfig()))
            except DataError:
                records = self.read(lambda items: list(map(_answered, items)))
                if not self._unanswered:
                    raise
                path = as_path(records, store, "rows")
                cfg = replace(cfg, path=path, columns={}, split="train", subset=None, encoding=None)
                suited, split = prepare_file(path, cfg, tokenizer, store, part="data")
            return take(suited, split)

    def _items(self, may_lack_answer: bool) -> Iterator[Item]:
        """Every item, and then a word on what was read."""
        request = replace(whole_request(self.cfg.path, self.cfg), may_lack_answer=may_lack_answer)
        counts = ReadCounts()
        sample: list[tuple[int, int, dict[str, Any]]] = []  # by the least digests, so from all over
        self._unanswered = 0
        for number, item in enumerate(read_whole(request, counts)):
            if lacks_answer(item.record):
                self._unanswered += 1
            else:
                keep = heapq.heappush if len(sample) < 4 * ROWS_READ else heapq.heappushpop
                keep(sample, (item.digest(), number, {} if counts.is_text else item.record))
            yield item
        if self._unanswered:
            console.say(f"  {counted(self._unanswered, 'row')} without an answer.")
        if sample:
            records = [record for *_, record in sample]
            console.say(task_from(records, counts.labelled).announcement(ScoringConfig()))
            try:
                console.say(f"Frame: {Frame(records, counts.labelled)}.")
            except NoFrame as reason:
                console.say(f"No frame, so +experiment=smallest prunes: {reason}.")


def _answered(item: Item) -> dict[str, Any]:
    record = item.record
    return (
        record | {"messages": [*record["messages"], _STAND_IN]} if lacks_answer(record) else record
    )
