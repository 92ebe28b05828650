"""What a figure is: the one table that reports, loggers and the pick read.

A scorer's metric needs no entry here. Without one, its name is its title, and higher is better.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cogexp.core import console
from cogexp.core.results import NO_CALL, TOOL_STEPS, ExampleResult, Quality, Score

GRAMMAR = "_grammar"  # ends the name of a metric on replies that were held to a grammar
PREFERENCE = "preference_accuracy"
GENERAL = "general."  # starts that of one on gguf_eval.general
CALIBRATION = "calibration_error"
OF_A_FALLBACK = ANSWERED, ANSWERED_ACCURACY, CAUGHT = (
    "answered",
    "answered_accuracy",
    "off_topic_caught",
)
_CONFIDENCE_BINS = 10
_SHARE = "{:.1%}".format


def _number(pattern: str) -> Callable[[float], str]:
    """A collapsed file's perplexity can have thirty digits."""
    return lambda value: format(value, pattern if abs(value) < 1e5 else ".1e")


def _gigabytes(value: float) -> str:
    return console.size(value * 1e9)


@dataclass(frozen=True)
class Metric:
    key: str  # a key of `scores`, a field of QuantResult, or a dotted path to either
    title: str
    meaning: str = ""
    write: Callable[[Any], str] = _SHARE
    higher_is_better: bool = True
    short: str = ""  # for the head of a column, where the title is too long
    per_token: str = ""  # the field of an example's line, for a mean over tokens and not replies
    detail: int = 0  # a narrow table drops the highest first; 3 is shown only file by file

    @property
    def column(self) -> str:
        return self.short or self.title

    @property
    def is_share(self) -> bool:
        return self.write is _SHARE

    def score(self, quality: Quality) -> Score | None:
        holder, name = self._place(quality)
        return getattr(holder, "scores", {}).get(name)

    def of(self, quality: Quality) -> Any:
        score = self.score(quality)
        return score.value if score else getattr(*self._place(quality), None)

    def cell(self, quality: Quality) -> str:
        value = self.of(quality)
        return "" if value is None or (self.key == "bytes" and not value) else self.write(value)

    def estimate(self, quality: Quality) -> str:
        """With its 95% interval in brackets, or its standard error after ±."""
        holder, name = self._place(quality)
        if score := self.score(quality):
            bound = (lambda x: f"{100 * x:.0f}") if self.is_share else self.write
            return f"{self.cell(quality)} ({bound(score.low)}-{bound(score.high)})"
        stderr = getattr(holder, f"{name}_stderr", None)
        return self.cell(quality) + (
            f" ± {self.write(stderr)}" if stderr and self.of(quality) else ""
        )

    def _place(self, quality: Quality) -> tuple[Any, str]:
        if self.key in quality.scores:
            return quality, self.key
        *path, name = self.key.split(".")
        holder: Any = quality
        for step in path:
            holder = getattr(holder, step, None)
        return holder, name


LOSS = Metric(
    "eval_loss", "held-out loss", "Held-out loss in nats a token. Lower is better.",
    _number(".4f"), False, "loss", "loss",
)  # fmt: skip
_OF_THE_FILE = [
    Metric("bytes", "size", "The file's size on disk.", console.size),
    Metric(
        "bits_per_weight",
        "bits a weight",
        "True bits per weight, over all tensors.",
        _number(".2f"),
        short="bits",
        detail=1,
    ),
    LOSS,
    Metric(
        "perplexity", "perplexity", "The exponential of the loss.", _number(".3f"), False, detail=2
    ),
    Metric(
        "kld",
        "KL divergence",
        "KL divergence from the same model's reference file.",
        _number(".5f"),
        False,
        "KL",
        "kld",
        1,
    ),
    Metric(
        "top1_agreement",
        "same top token",
        "Tokens where the reference's first choice wins.",
        short="same top",
        per_token="top1_agreement",
        detail=2,
    ),
    Metric(
        "tokens_per_s",
        "reply tokens/s",
        "Speed in llama.cpp when it was scored.",
        "{:,.0f}".format,
        short="tokens/s",
        detail=1,
    ),
    Metric(
        "replies_per_s",
        "replies a second",
        "Asked one at a time, in llama.cpp.",
        _number(",.1f"),
        short="replies/s",
        detail=1,
    ),
    Metric("prompt_tokens_per_s", "prompt tokens/s", write="{:,.0f}".format, detail=3),
    Metric("memory_gb", "memory", write=_gigabytes, detail=3),
    Metric("fallback_tensors", "tensors in fallback types", write=str, detail=3),
]
_OF_REPLIES = [
    Metric(
        "tool_accuracy",
        "tool accuracy",
        "Exactly the right tool calls, or rightly none.",
        short="accuracy",
    ),
    Metric(
        "tool_accuracy_lenient",
        "lenient",
        "Right calls, in whatever format.",
        short="any format",
        detail=2,
    ),
    Metric("valid_json", "valid JSON", "Replies whose calls can be parsed.", detail=2),
    *(Metric(step, step.replace("_", " "), detail=3) for step in (*TOOL_STEPS[1:], NO_CALL)),
    Metric(
        "label_accuracy",
        "label accuracy",
        "Replies that are exactly the right label.",
        short="accuracy",
    ),
    Metric("label_macro_f1", "macro F1", "F1, averaged over the labels.", detail=1),
    Metric(
        "label_valid", "valid label", "Replies that are one of the labels.", short="valid", detail=2
    ),
    Metric("labels_match", "labels match", "Replies with exactly the right labels, in any order."),
    Metric("labels_micro_f1", "micro F1", "F1 over the labels of all rows together.", detail=1),
    Metric("exact_match", "exact match", "Replies that equal the answer, white space aside."),
    Metric(
        "number_accuracy",
        "number accuracy",
        "Replies whose last number is right.",
        short="accuracy",
    ),
    Metric("json_match", "JSON match", "Replies that equal the answer as JSON, key order aside."),
    Metric(
        "json_field_f1", "field F1", "F1 over the filled fields of all rows together.", detail=1
    ),
    Metric("json_valid", "valid JSON", "Replies that parse as JSON.", detail=2),
    Metric(
        PREFERENCE,
        "preference accuracy",
        "Pairs whose chosen answer is the likelier.",
        short="preference",
    ),
    Metric("chrf", "chrF", "Character n-grams that the reply shares with the answer."),
    Metric("judge_score", "judge's score", "The judge's grade, from 0 to 100%.", short="judge"),
    Metric(ANSWERED, "answered", "Ordinary rows that did not get the fallback.", detail=1),
    Metric(
        ANSWERED_ACCURACY,
        "right among the answered",
        "Right replies, among those that are not the fallback.",
        short="of those right",
        detail=1,
    ),
    Metric(CAUGHT, "off topic caught", "Off-topic rows that got the fallback.", detail=1),
    Metric(
        CALIBRATION,
        "calibration error",
        "How far the confidence is from the share of right replies. Lower is better.",
        _number(".3f"),
        False,
        detail=3,
    ),
]
_ELSEWHERE = [
    Metric("text.tokens", "text tokens scored", write="{:,}".format, detail=3),
    Metric(
        "text.perplexity",
        "text perplexity",
        "Perplexity on gguf_eval.text.",
        _number(".3f"),
        False,
        "text ppl",
        detail=1,
    ),
    Metric(
        "text.kld", "text KL", "KL divergence on gguf_eval.text.", _number(".5f"), False, detail=2
    ),
]
METRICS = {metric.key: metric for metric in (*_OF_THE_FILE, *_OF_REPLIES, *_ELSEWHERE)}


PER_TOKEN = ("perplexity", *(metric.key for metric in _OF_THE_FILE if metric.per_token))


def row_values(key: str, lines: Sequence[ExampleResult]) -> list[float]:
    """A value for each line. Their mean is the metric, and their spread gives its interval.

    An F1 is no mean over rows, so each gets the whole figure plus its own influence on it, which
    can take it beyond 0 and 1. Macro F1 counts each label apart, and micro F1 all as one.
    """
    if key == CALIBRATION:
        return _calibration_gaps(lines)
    counts = [line.counts.get(key, {}) for line in lines]
    found, seen = Counter[str](), Counter[str]()
    for row in counts:
        for label, (right, wrong) in row.items():
            found[label] += 2 * right
            seen[label] += 2 * right + wrong
    if not (f1 := {label: found[label] / count for label, count in seen.items() if count}):
        return [line.scores[key] for line in lines]

    def influence(label: str, right: int, wrong: int) -> float:
        return (2 * right - f1[label] * (2 * right + wrong)) / seen[label] if label in f1 else 0

    figure, scale = sum(f1.values()) / len(f1), len(lines) / len(f1)
    return [figure + scale * sum(influence(x, *row[x]) for x in row) for row in counts]


def _calibration_gaps(lines: Sequence[ExampleResult]) -> list[float]:
    """Each line's confidence less its verdict, with the sign that makes its bin's sum positive."""
    gaps, sums = [], defaultdict[int, float](float)
    for line in lines:
        confidence = line.confidence or 0.0
        place = min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)
        gaps.append((place, confidence - bool(line.correct)))
        sums[place] += gaps[-1][1]
    return [gap if sums[place] >= 0 else -gap for place, gap in gaps]


def describe(
    key: str, among: Iterable[Quality] = (), lower_is_better: Collection[str] = ()
) -> Metric:
    """The values `among` some results show whether a metric without an entry is a share."""
    if key in METRICS:
        return METRICS[key]
    if key.startswith(GENERAL):
        inner = describe(key.removeprefix(GENERAL), [x.general for x in among if x.general])
        meaning = f"{inner.title.capitalize()} on gguf_eval.general."
        return Metric(
            key, f"general {inner.column}", meaning, inner.write, inner.higher_is_better, detail=1
        )
    if (free := key.removesuffix(GRAMMAR)) in METRICS:
        inner, meaning = METRICS[free], f"{METRICS[free].title.capitalize()}, under a grammar."
        short = "with grammar" if not inner.detail else f"{inner.column}, grammar"
        return replace(
            inner,
            key=key,
            title=f"{inner.title} with a grammar",
            meaning=meaning,
            short=short,
            detail=inner.detail + 1,
        )
    scores = [quality.scores[key] for quality in among if key in quality.scores]
    write = _SHARE if all(0 <= x.low <= x.high <= 1 for x in scores) else _number(".4g")
    return Metric(key, key, "From your own scorer.", write, key not in lower_is_better)


def measured(results: Sequence[Quality], detail: int = 2) -> list[Metric]:
    """The metrics that have something to say of these results."""
    scored = dict.fromkeys(key for quality in results for key in quality.scores)
    if all(
        x.scores.get("tool_accuracy_lenient") in (None, x.scores.get("tool_accuracy"))
        for x in results
    ):
        scored.pop("tool_accuracy_lenient", None)
    general = [key for x in results if x.general for key in (LOSS.key, *list(x.general.scores)[:1])]
    keys = [
        *(metric.key for metric in _OF_THE_FILE),
        *scored,
        *(metric.key for metric in _ELSEWHERE),
        *(GENERAL + key for key in dict.fromkeys(general)),
    ]
    metrics = (describe(key, results) for key in keys)
    return [x for x in metrics if x.detail <= detail and any(map(x.cell, results))]
