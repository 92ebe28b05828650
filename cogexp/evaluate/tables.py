"""What `cogexp evaluate` prints: a column for each file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cogexp.core import console
from cogexp.core.metrics import LOSS, measured
from cogexp.core.results import QuantResult

_SAME_AS_ABOVE = (LOSS.key, "text.perplexity", "text.kld")


def side_by_side(results: Sequence[QuantResult]) -> str:
    names = [Path(result.path).name for result in results]
    if len(set(names)) < len(names):
        names = [result.path for result in results]
    results = [replace(x, fallback_tensors=x.fallback_tensors or None) for x in results]
    cells = {
        "level": [x.level for x in results],
        "status": ["failed" * bool(x.error) for x in results],
    }
    for metric in measured(results, detail=3):
        if metric.key not in _SAME_AS_ABOVE:
            cells[metric.title] = [metric.estimate(result) for result in results]
    if any(result.text for result in results):
        cells["perplexity"] = [
            "not a number" if result.text and result.perplexity is None else cell
            for result, cell in zip(
                results, cells.get("perplexity", [""] * len(results)), strict=True
            )
        ]
    cells["replies scored"] = [
        f"{max(s.n for s in x.scores.values()):,}" if x.scores else "" for x in results
    ]
    for scorer in sorted({name for result in results for name in result.failures}):
        cells[f"failures of {scorer}"] = [f"{x.failures.get(scorer, 0):,}" for x in results]
    rows = [[name, *(cell or "-" for cell in row)] for name, row in cells.items() if any(row)]
    notes = ["± is one standard error."] if any(result.text for result in results) else []
    if any(result.scores for result in results):
        notes.append("Brackets hold 95% intervals.")
    return "\n".join([console.table(["", *names], rows), " ".join(notes)]).rstrip()
