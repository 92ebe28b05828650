"""What `cogexp evaluate` prints: a column for each file."""

from collections.abc import Callable, Sequence
from pathlib import Path

from cogexp import console
from cogexp.evaluate.verdicts import NO_CALL, STEPS
from cogexp.results import QuantResult

Cell = Callable[[QuantResult], str | None]


def _plain(value: float | None, form: str) -> str | None:
    return None if value is None else format(value, form)


def _estimate(value: float | None, stderr: float | None, form: str) -> str | None:
    return f"{value:{form}} ± {stderr:{form}}" if value and stderr else _plain(value, form)


def _share(value: float | None, interval: list[float] | None) -> str | None:
    if value is None or interval is None:
        return None
    return f"{value:.1%} ({100 * interval[0]:.0f}-{100 * interval[1]:.0f})"


def _step(name: str) -> Cell:
    def cell(result: QuantResult) -> str | None:
        step = result.tool_steps.get(name)
        return _share(step.share, step.interval) if step else None

    return cell


_ROWS: dict[str, Cell] = {
    "level": lambda r: r.level,
    "status": lambda r: "failed" if r.error else None,
    "size": lambda r: console.size(r.bytes),
    "bits a weight": lambda r: _plain(r.bits_per_weight, ".2f"),
    "tensors in fallback types": lambda r: _plain(r.fallback_tensors or None, "d"),
    "memory": lambda r: None if r.memory_gb is None else console.size(r.memory_gb * 1e9),
    "prompt tokens/s": lambda r: _plain(r.prompt_tokens_per_s, ",.0f"),
    "reply tokens/s": lambda r: _plain(r.tokens_per_s, ",.1f"),
    "text tokens scored": lambda r: _plain(r.text.tokens if r.text else None, ",d"),
    "perplexity": lambda r: (
        "not a number"
        if r.text and r.perplexity is None
        else _estimate(r.perplexity, r.perplexity_stderr, ".3f")
    ),
    "KL divergence": lambda r: _estimate(r.kld, r.kld_stderr, ".5f"),
    "same top token": lambda r: _estimate(r.top1_agreement, r.top1_agreement_stderr, ".1%"),
    "tool cases": lambda r: _plain(r.tool_cases, "d"),
    "tool accuracy": lambda r: _share(r.tool_accuracy, r.tool_accuracy_interval),
    "  lenient": lambda r: _share(r.tool_accuracy_lenient, r.tool_accuracy_lenient_interval),
    "  with a grammar": lambda r: _share(r.tool_accuracy_grammar, r.tool_accuracy_grammar_interval),
    **{step.replace("_", " ").replace("json", "JSON"): _step(step) for step in (*STEPS, NO_CALL)},
}


def side_by_side(results: Sequence[QuantResult]) -> str:
    names = [Path(result.path).name for result in results]
    if len(set(names)) < len(names):
        names = [result.path for result in results]
    cells = {name: [cell(result) for result in results] for name, cell in _ROWS.items()}
    rows = [[name, *(cell or "-" for cell in row)] for name, row in cells.items() if any(row)]
    notes = ["± is one standard error."] if any(result.text for result in results) else []
    if any(result.tool_cases for result in results):
        notes.append("Brackets hold 95% intervals.")
    return "\n".join([console.table(["", *names], rows), " ".join(notes)]).rstrip()
