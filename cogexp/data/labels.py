"""The labels of the data's parts: one spelling for each, and those that training lacks."""

from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from cogexp.core import console
from cogexp.core.console import counted
from cogexp.core.errors import DataError
from cogexp.core.store import Store
from cogexp.data.examples import Record, survey
from cogexp.data.frames import (
    LABEL_KINDS,
    Spellings,
    kind_of,
    label_counts,
    labels_in,
    spellings_in,
    text_answer,
)
from cogexp.data.records.stage import Records, rewritten

_VERSION = 1


def has_labels(records: Records) -> bool:
    """Every row must have its answer."""
    if records.counts.is_text:
        return False
    answers = _answers(records, survey(records.answers))
    return bool(answers) and kind_of(answers, records.counts.labelled)[0] in LABEL_KINDS


def answers_of(records: Records) -> Counter[str]:
    _, firsts, counts = np.unique(records.answers, return_index=True, return_counts=True)
    return _answers(records, dict(zip(firsts.tolist(), counts.tolist(), strict=True)))


def _answers(records: Records, weights: Mapping[int, float]) -> Counter[str]:
    rows, counts = records.mapped(), Counter[str]()
    for at, weight in weights.items():
        if text := text_answer(rows[at]):
            counts[text] += weight  # type: ignore[assignment]
    return Counter({text: round(count) for text, count in counts.items()})


def respelled(records: Records, spellings: Spellings, store: Store) -> Records:
    if all(spellings.answer(text) == text for text in answers_of(records)):
        return records
    return rewritten(records, spellings.record, [_VERSION, spellings.usual], store)


def without_invented(answered: Records, own: Collection[Records], store: Store) -> Records:
    """A teacher's rows in the user's spelling, but for those with a label that is not the user's.

    A student that learnt such a label would give replies that no program expects.
    """
    spellings = spellings_in(*map(answers_of, own))
    known = set(spellings.usual.values())
    given = answers_of(answered)
    new = label_counts(Counter(map(spellings.answer, given.elements())))
    new = Counter({label: count for label, count in new.items() if label not in known})

    def is_known(record: Record) -> bool:
        return known.issuperset(labels_in(text) if (text := text_answer(record)) else ())

    answered = respelled(answered, spellings, store)
    if not new:
        return answered
    kept = np.fromiter((is_known(record) for record, _ in answered.stream()), bool)
    what = f"{counted(len(new), 'label')} that none of your rows has, most often {_commonest(new)}"
    if not kept.any():
        raise DataError(
            f"{answered.name}: objective.teacher gives only {what}. Choose a teacher that knows "
            "your labels, or list them in data.system."
        )
    console.warn(
        f"{counted(int((~kept).sum()), 'row')} of {answered.name} left out, as the teacher gives "
        f"{what}. To keep a label, give it to one row yourself; the first is "
        f"{next(answered.where(~kept).stream())[1]}."
    )
    return answered.where(kept)


def say_unknown(records: Records, part: str, training: Records, is_given: bool) -> None:
    """Such rows stay in the score, since a model that is in use will meet their like."""
    known, answers = label_counts(answers_of(training)), answers_of(records)
    due = label_counts(answers)
    if not (new := Counter({label: count for label, count in due.items() if label not in known})):
        return
    # Where no training label comes twice, new ones are to be expected.
    if is_given and new == due and max(known.values(), default=0) > 1:
        raise DataError(
            f"{records.name}: every {part} row has a label that training lacks, such as "
            f"{_commonest(new)}, where training has {_commonest(known)}. Write the labels alike "
            "in both. If they are hidden, leave that file out of the command."
        )
    rows = sum(count for text, count in answers.items() if new.keys() & labels_in(text))
    console.warn(
        f"{rows:,} of {counted(len(records), f'{part} row')} {'has' if rows == 1 else 'have'} a "
        f"label that training lacks: {_commonest(new)}. Add training rows with it."
    )


def _commonest(labels: Counter[str]) -> str:
    return ", ".join(f"{label[:60]!r} ({count:,})" for label, count in labels.most_common(5))
