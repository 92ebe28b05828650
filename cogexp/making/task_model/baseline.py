"""What counting words can do: the TF-IDF baseline, and how near a request is to a training row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cogexp.data.framing import ABSENT, Frame, Row

_PAIRS_AT_ONCE = 20_000_000


def _features(known: Sequence[str], asked: Sequence[str], letters: bool) -> tuple[Any, Any]:
    from sklearn.feature_extraction.text import TfidfVectorizer  # which takes a second
    from sklearn.pipeline import make_union

    parts = [TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|\S|^")]
    parts += [TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)] * letters
    union = make_union(*parts)
    return union.fit_transform(known), union.transform(asked)


def tf_idf_answers(
    frame: Frame, rows: Sequence[Row], requests: Sequence[str]
) -> list[tuple[str, float]]:
    """By a linear classifier for each field, with the narrowest margin. It cannot copy."""
    from sklearn.svm import LinearSVC

    known, asked = _features([row.request for row in rows], requests, letters=True)
    wanted = np.full((len(rows), len(frame.fields)), -1)
    for own, row in zip(wanted, rows, strict=True):
        due = frame.wanted(row)
        own[[frame.options[x][0] for x in due]] = due
    chosen, margins = [], np.full(len(requests), 1e9)
    for field, options in enumerate(wanted.T):
        given = np.flatnonzero(options >= 0)
        if len(set(options[given])) > 1:
            classifier = LinearSVC(C=0.5, tol=0.01, dual=True, random_state=0)
            chosen.append(classifier.fit(known[given], options[given]).predict(asked).tolist())
            scores = classifier.decision_function(asked)
            lead = abs(scores) * 2 if scores.ndim == 1 else np.diff(np.sort(scores)[:, -2:])[:, 0]
            margins = np.minimum(margins, lead)
        else:
            first = next(at for at, option in enumerate(frame.options) if option[0] == field)
            chosen.append([int(options[given[0]]) if len(given) else first] * len(requests))
    answers = (
        tuple(x for x in own if frame.options[x][1] != ABSENT) for own in zip(*chosen, strict=True)
    )
    texts = (frame.write(Row(("",), chosen=own)) for own in answers)
    return list(zip(texts, margins.tolist(), strict=True))


def least_alike(known: Sequence[str], requests: Sequence[str]) -> set[int]:
    """The third of the requests that share the least with their nearest known one."""
    theirs, ours = _features(known, requests, letters=False)
    size = max(_PAIRS_AT_ONCE // len(known), 1)
    parts = (ours[at : at + size] @ theirs.T for at in range(0, len(requests), size))
    nearest = np.concatenate([part.max(axis=1).toarray().ravel() for part in parts])
    return set(np.argsort(nearest, kind="stable")[: -(-len(requests) // 3)].tolist())
