"""The layout of each row of one file, from its first rows and, if need be, from its values."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

from cogexp.core.config.data import ROLES
from cogexp.core.errors import DataError
from cogexp.data.read.rows import BadRow, Request, as_text, is_blank, simplify
from cogexp.data.records import guessing
from cogexp.data.records.columns import Layout, UnknownShape, has_some, override, recognise, truth

Cells = Mapping[str, Any]
_BESIDE_A_QUESTION = ("input", "system", "history")


def layouts_of(
    first: Sequence[Cells], again: Callable[[], Iterator[Cells]], request: Request, path: str
) -> "Layouts":
    if not (request.may_lack_answer and first):
        return Layouts(first, again, request, path)

    # The rows with an answer may be few, and come late. They are the fullest.
    def filled(cells: Cells) -> int:
        return sum(not is_blank(value) for value in cells.values())

    most = max(map(filled, islice(again(), guessing.ROWS_SURVEYED)))

    def fullest() -> Iterator[Cells]:
        return (x for x in islice(again(), guessing.ROWS_SURVEYED) if filled(x) == most)

    asking = replace(request, needs_answer=False, may_have_other_columns=True, guessed={})
    try:
        found = Layouts(list(islice(fullest(), len(first))), fullest, request, path)
    except DataError as error:
        # A second column may hold answers under a name that says nothing, and must not be lost.
        with suppress(DataError):
            found = Layouts(first, again, asking, path)
            if most == 1 or not found.of(first[0]).unused:
                return found
            if not guessing.has_spare_text(again(), found.of(first[0]).unused):
                return found
        raise error from None
    is_text = found.of(first[0]).shape == "text" and "text" not in request.cfg.columns
    return Layouts(first, again, asking, path) if is_text and request.text_is_prompt else found


class Layouts:
    """Rows of a JSON file may differ, but one that lacks a key is just bad."""

    def __init__(
        self,
        first: Sequence[Cells],
        again: Callable[[], Iterator[Cells]],
        request: Request,
        path: str,
    ) -> None:
        """`again` reads the file from its start once more."""
        self._request, self._path = request, path
        self._chosen = dict(request.cfg.columns)
        self._for_names = lru_cache(maxsize=1024)(self._choose)
        self._usual: Layout | None = None
        self._labels: set[str] = set()
        self.has_labels = False
        if not first:
            return
        seen = [names for names, _ in Counter(map(tuple, first)).most_common()]
        failure = self._take_first_that_fits(seen, first)
        if self._may_be_labelled():
            self._guess(seen[0], again)
        if self._usual is None:
            assert failure is not None
            raise DataError(f"{path}: {failure}{guessing.advice(failure, first)}")
        output = self._usual.columns.get("output", "")
        self.has_labels = "output" in request.guessed or simplify(output) in guessing.LABEL_NAMES
        self._labels = {
            as_text(value).strip().lower()
            for cells in first
            for name, value in cells.items()
            if simplify(name) == "label" and not is_blank(value)
        }

    def of(self, cells: Cells) -> Layout:
        layout = self._for_names(tuple(cells))
        if layout.shape == "text" or "keep" in self._chosen or not self._request.needs_answer:
            return layout
        return self._with_verdict(layout, cells)

    def _take_first_that_fits(
        self, seen: Sequence[Sequence[str]], first: Sequence[Cells]
    ) -> UnknownShape | None:
        request, failure = self._request, None
        for chosen in self._mappings(seen[0]):
            known = guessing.named_columns(seen[0], chosen)
            unset = guessing.misnamed_roles(first, known)
            self._chosen = dict.fromkeys(unset, "") | chosen
            if request.is_for_prediction:  # what these hold must not matter
                self._chosen |= {"output": "", "rejected": ""}
            for names in seen:
                try:
                    self._usual = recognise(names, self._chosen, request.needs_answer)
                    return None
                except UnknownShape as error:
                    failure = failure or (error if chosen is not request.guessed else None)
        return failure

    def _mappings(self, names: Sequence[str]) -> Iterator[dict[str, str]]:
        """What data.columns might be for this file, from the likeliest down."""
        request, chosen = self._request, self._request.cfg.columns
        if request.guessed:
            yield request.guessed
        if not request.may_have_other_columns:
            yield chosen
            return
        asking = chosen.get("instruction", "")
        if request.is_for_prediction and asking and has_some(asking, names):
            # Where the question's name was its own, so are those of the columns beside it.
            others = () if simplify(asking) in ROLES["instruction"] else _BESIDE_A_QUESTION
            there = {role: path for role, path in chosen.items() if has_some(path, names)}
            yield dict.fromkeys([*others, *chosen], "") | there
            return
        yield from (chosen, {})

    def _may_be_labelled(self) -> bool:
        if any(self._chosen.get(role) for role in ("text", "messages", "output")):
            return False
        if self._request.is_for_prediction and self._chosen.get("instruction"):
            return False
        usual = self._usual
        return usual is None or (
            usual.shape == "text" and bool(usual.unused or not self._request.needs_answer)
        )

    def _guess(self, names: Sequence[str], again: Callable[[], Iterator[Cells]]) -> None:
        request, chosen = self._request, dict(self._chosen)
        known = guessing.named_columns(names, chosen)
        if not request.needs_answer:
            asking = known.get("text") or guessing.only_text_column(again())
            guessed = {**chosen, "instruction": asking} if asking else None
        elif guessed := guessing.labelled_columns(again(), chosen, known, self._path):
            text, label = guessed["instruction"], guessed["output"]
            request.notes.append(
                f'"{text}" is read as a question, and "{label}" as its label. '
                f"To read the file as plain text instead, pass {override('text', text)}"
            )
        elif self._usual is not None:
            guessed = {**chosen, "text": self._usual.columns["text"]}
        if guessed:
            with suppress(UnknownShape):  # the first failure is the one to report
                self._usual = recognise(names, guessed, request.needs_answer)
                self._chosen = request.guessed = guessed

    def _choose(self, names: tuple[str, ...]) -> Layout:
        try:
            own = recognise(names, self._chosen, self._request.needs_answer)
        except UnknownShape as error:
            if self._usual is None:
                raise DataError(f"{self._path}: {error}") from error
            return self._usual
        usual = self._usual = self._usual or own
        only_lacks_keys = set(own.columns.values()) <= set(usual.columns.values())
        other_kind = (own.shape == "text") != (usual.shape == "text")
        if only_lacks_keys or other_kind:
            return replace(usual, flags=own.flags, unused=own.unused)
        return own

    def _with_verdict(self, layout: Layout, cells: Cells) -> Layout:
        """Beside an answer, a label of false marks it as one not to give. Others are remarks."""
        name = next((name for name in layout.unused if _is_label(name)), None)
        if name is None or truth(value := cells.get(name)) is not False:
            return layout
        word = as_text(value).strip().lower()
        if word == "false":
            return replace(layout, flags=(*layout.flags, name))
        if self._labels <= {"0", "1", "0.0", "1.0", "yes", "no"}:
            raise BadRow(
                f'"{name}" is {word}, which may mark a bad answer',
                f"Leave such rows out with {override('keep', name)}, train them with "
                "+data.columns.keep=''",
            )
        return layout


@lru_cache(maxsize=1024)
def _is_label(name: str) -> bool:
    return simplify(name) == "label"
