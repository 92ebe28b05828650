"""The layout of each row of one file, from its first rows and, if need be, from its values."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

from cogexp.core.config.data import ROLES
from cogexp.core.errors import DataError
from cogexp.data.read.rows import BadRow, Request, as_text, is_blank, simplify
from cogexp.data.records import guessing
from cogexp.data.records.annotations import Marks
from cogexp.data.records.columns import (
    Layout,
    UnknownShape,
    cell,
    has_some,
    names_an_answer,
    override,
    recognise,
    truth,
)
from cogexp.data.records.exports import Export

Cells = Mapping[str, Any]
_BESIDE_A_QUESTION = ("input", "system", "history")


def layouts_of(
    first: Sequence[Cells],
    again: Callable[[], Iterator[Cells]],
    request: Request,
    path: str,
    export: Export,
) -> "Layouts":
    if not (request.may_lack_answer and first) or export.columns:
        return Layouts(first, again, request, path, export)

    # The rows with an answer may be few, and come late. They are the fullest.
    ticked = guessing.Survey(islice(again(), 1000)).ticked()

    def filled(cells: Cells) -> int:
        return sum(not is_blank(value) and name not in ticked for name, value in cells.items())

    most = max(map(filled, islice(again(), guessing.ROWS_SURVEYED)))

    def fullest() -> Iterator[Cells]:
        return (x for x in islice(again(), guessing.ROWS_SURVEYED) if filled(x) == most)

    asking = replace(request, needs_answer=False, may_have_other_columns=True, guessed={})
    try:
        found = Layouts(list(islice(fullest(), len(first))), again, request, path, export, fullest)
    except DataError as error:
        # A second column may hold answers under a name that says nothing, and must not be lost.
        with suppress(DataError):
            found = Layouts(first, again, asking, path, export)
            if most == 1 or not (unused := found.of(first[0]).unused):
                return found
            has_text = any(column.could_be_text() for column in found.survey.among(unused))
            if not (has_text or guessing.unused_answers(found.survey, None, unused, first)):
                return found
        raise error from None
    is_text = found.of(first[0]).shape == "text" and "text" not in request.cfg.columns
    if is_text and request.text_is_prompt:
        return Layouts(first, again, asking, path, export)
    return found


class Layouts:
    """Rows of a JSON file may differ, but one that lacks a key is just bad."""

    def __init__(
        self,
        first: Sequence[Cells],
        again: Callable[[], Iterator[Cells]],
        request: Request,
        path: str,
        export: Export,
        answered: Callable[[], Iterator[Cells]] | None = None,
    ) -> None:
        """`again` reads the file from its start once more; `answered`, its rows with answers."""
        self._request, self._path, self._again, self._export = request, path, again, export
        self._chosen = dict(request.cfg.columns)
        self._for_names = lru_cache(maxsize=1024)(self._choose)
        self._usual: Layout | None = None
        self._labels: set[str] = set()
        self.has_labels = self.has_marks = self._has_flags = False
        if not first:
            return
        seen = [names for names, _ in Counter(map(tuple, first)).most_common()]
        seen.append(tuple(dict.fromkeys(name for names in seen for name in names)))
        failure = self._take_first_that_fits(seen, first)
        if self._may_be_labelled():
            self._guess(seen[-1], first, guessing.Survey(answered()) if answered else self.survey)
        if self._usual is None:
            assert failure is not None
            raise DataError(f"{path}: {failure}{guessing.advice(failure, first)}")
        if request.needs_answer and self._usual.shape == "instruction":
            self._look_at_answers(self._usual)
        self._labels = {
            as_text(value).strip().lower()
            for cells in first
            for name, value in cells.items()
            if simplify(name) == "label" and not is_blank(value)
        }

    @cached_property
    def survey(self) -> guessing.Survey:
        return guessing.Survey(self._again())

    def _look_at_answers(self, layout: Layout) -> None:
        """A list under a name such as "output" is an answer in JSON, and stays as it is."""
        output, parts, export = layout.columns["output"], layout.parts("output"), self._export
        if output == export.columns.get("output"):
            self.has_labels = self.has_marks = export.is_annotated
            return
        is_guessed = output == self._request.guessed.get("output")
        self.has_labels = is_guessed or simplify(output) in guessing.LABEL_NAMES
        if self.has_labels or (self._chosen.get("output") and not names_an_answer(output)):
            columns = self.survey.among(parts)
            self._has_flags = len(columns) > 1 and all(column.is_flag for column in columns)
            self.has_marks = len(parts) > 1 or any(
                x.has_spans
                or x.could_be_labels(self.survey.count)
                or (
                    self.has_labels
                    and not x.is_odd
                    and (x.nested or "form" in self._request.guessed)
                )
                for x in columns
            )

    @property
    def are_in_cells(self) -> bool:
        """Whether the labels are text in a table's cells, and not lists or flags."""
        parts = self._usual.parts("output") if self._usual else ()
        return not self._has_flags and any(not x.nested for x in self.survey.among(parts))

    @property
    def are_single_labels(self) -> bool:
        columns = self.survey.among(self._usual.parts("output") if self._usual else ())
        return len(columns) == 1 and not (columns[0].nested or columns[0].separator)

    def marks(self, cells: Cells, layout: Layout, written: Cells | None = None) -> Marks:
        """Offsets count in the text as it is `written`, before a table trims it."""
        marks, parts = Marks(), layout.parts("output")
        if self._has_flags:
            marks.add_flags({name: cells.get(name) for name in parts})
            return marks
        asked = max(layout.parts("instruction"), key=lambda name: simplify(name) == "text")
        text = (written or cells).get(asked) or cell(cells, asked)
        for name in parts:
            marks.add(name, cell(cells, name), text if isinstance(text, str) else "", cells)
        return marks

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
            is_guess = chosen is request.guessed
            chosen = self._with_export({x: y for x, y in chosen.items() if x in ROLES}, is_guess)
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
                    failure = failure or (None if is_guess else error)
        return failure

    def _with_export(self, chosen: dict[str, str], is_guess: bool) -> dict[str, str]:
        """A tool's own columns give way only to those that the user named for this very file."""
        if is_guess or self._request.may_have_other_columns:
            return chosen | dict(self._export.columns)
        return dict(self._export.columns) | chosen

    def _mappings(self, names: Sequence[str]) -> Iterator[dict[str, str]]:
        """What data.columns might be for this file, from the likeliest down."""
        request, chosen = self._request, self._request.cfg.columns
        if request.guessed.keys() & ROLES:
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
        if any(self._chosen.get(role) for role in ("text", "messages")):
            return False
        if self._chosen.get("instruction") and (
            self._chosen.get("output") or self._request.is_for_prediction
        ):
            return False
        usual = self._usual
        return usual is None or (
            usual.shape == "text" and bool(usual.unused or not self._request.needs_answer)
        )

    def _guess(self, names: Sequence[str], first: Sequence[Cells], survey: guessing.Survey) -> None:
        request, chosen = self._request, dict(self._chosen)
        names = list(dict.fromkeys([*names, *survey.columns]))
        known = guessing.named_columns(names, chosen)
        if not request.needs_answer:
            asking = known.get("text") or guessing.only_text_column(survey)
            guessed = {**chosen, "instruction": asking} if asking else None
        elif guessed := guessing.labelled_columns(survey, chosen, known, self._path):
            text, label = guessed["instruction"], guessed["output"]
            if not chosen.get("output"):
                request.notes.append(
                    f'"{text}" is read as a question, and "{label}" as its label. '
                    f"To read the file as plain text instead, pass {override('text', text)}"
                )
        elif self._usual is not None:
            text = self._usual.columns["text"]
            if unused := guessing.unused_answers(
                survey, text, [x for x in names if x != text], first
            ):
                raise DataError(
                    f'{self._path}: "{unused[0]}" may be the answer to "{text}". Pass '
                    f"{override('instruction', text)} {override('output', unused[0])} if it is, "
                    f"or {override('text', text)} for plain text."
                )
            guessed = {**chosen, "text": text}
        if guessed:
            with suppress(UnknownShape):  # the first failure is the one to report
                self._usual = recognise(names, guessed, request.needs_answer)
                self._chosen = guessed
                request.guessed = {
                    x: y for x, y in request.guessed.items() if x not in ROLES
                } | guessed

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
