"""How scores are written in a table for people, in the terminal or on a page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from cogexp import console
from cogexp.report.rows import untrained_scores
from cogexp.report.seeds import SeedGroup, Spread
from cogexp.report.settings import short_names, show
from cogexp.results import QuantResult, RunResult


@dataclass(frozen=True)
class Column:
    key: str  # the field of QuantResult, or a dotted path from it
    title: str
    write: Callable[[Any], str]
    meaning: str

    def cell(self, scores: QuantResult) -> str:
        value = reduce(lambda part, name: part and getattr(part, name), self.key.split("."), scores)
        return "" if value is None or (self.key == "bytes" and not value) else self.write(value)


def _number(pattern: str) -> Callable[[float], str]:
    """A collapsed file's perplexity can have thirty digits."""
    return lambda value: format(value, pattern if abs(value) < 1e5 else ".1e")


_SHARE = "{:.1%}".format
COLUMNS = [
    Column("bytes", "size", console.size, "The file's size on disk."),
    Column("bits_per_weight", "bits", _number(".2f"), "True bits per weight, over all tensors."),
    Column("eval_loss", "loss", _number(".4f"), "Held-out loss in nats a token. Lower is better."),
    Column("perplexity", "perplexity", _number(".3f"), "The exponential of the loss."),
    Column("kld", "KL", _number(".5f"), "KL divergence from the same model's reference file."),
    Column("top1_agreement", "same top", _SHARE, "Tokens where the reference's first choice wins."),
    Column("tokens_per_s", "tokens/s", _number(".0f"), "Speed in llama.cpp when it was scored."),
    Column("valid_json", "valid JSON", _SHARE, "Replies that parse as JSON."),
    Column("tool_accuracy", "accuracy", _SHARE, "Exactly the right tool calls, or rightly none."),
    Column("tool_accuracy_lenient", "any format", _SHARE, "Right calls, in whatever format."),
    Column("tool_accuracy_grammar", "with grammar", _SHARE, "Right calls under a grammar."),
    Column("text.perplexity", "text ppl", _number(".3f"), "Perplexity on gguf_eval.text."),
    Column("text.kld", "text KL", _number(".5f"), "KL divergence on gguf_eval.text."),
]


def measured(scores: Sequence[QuantResult], without: Sequence[str] = ()) -> list[Column]:
    """The columns that have something to say."""
    if all(quant.tool_accuracy_lenient in (None, quant.tool_accuracy) for quant in scores):
        without = [*without, "tool_accuracy_lenient"]
    kept = (column for column in COLUMNS if column.key not in without)
    return [column for column in kept if any(map(column.cell, scores))]


def with_untrained(result: RunResult) -> list[QuantResult]:
    """A run's files, after the untrained model where that was scored."""
    return [*filter(None, [untrained_scores(result)]), *result.quants]


def seed_table(groups: Sequence[SeedGroup]) -> tuple[list[str], list[list[str]], int]:
    """The header, the rows, and how many columns hold words, not figures."""
    keys = list(groups[0].settings)
    columns = [column for column in COLUMNS if column.key in ("eval_loss", "tool_accuracy")]
    columns = [column for column in columns if any(group.spread(column.key) for group in groups)]
    header = [*short_names(keys).values(), "level", "seeds", *(c.title for c in columns)]
    rows = [
        [
            *(show(value) for value in group.settings.values()),
            group.level,
            str(len(group.rows)),
            *(write_spread(group.spread(column.key), column.write) for column in columns),
        ]
        for group in groups
    ]
    return header, rows, len(keys) + 1


def write_spread(spread: Spread | None, write: Callable[[float], str]) -> str:
    if spread is None:
        return ""
    return write(spread.mean) + ("" if spread.stdev is None else f" ± {write(spread.stdev)}")


def causes(scores: QuantResult) -> str:
    return ", ".join(str(finding.get("cause")) for finding in scores.findings)


def fallback_note(quants: Sequence[QuantResult]) -> str | None:
    counts = {quant.level: quant.fallback_tensors for quant in quants if quant.fallback_tensors}
    if not counts:
        return None
    listed = ", ".join(f"{count} in {level}" for level, count in counts.items())
    return (
        f"Tensors fell back to other types ({listed}), as their rows do not divide into the "
        "level's blocks. The bits column gives the true size."
    )
