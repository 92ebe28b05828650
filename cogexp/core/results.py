"""What a run stores about its outcome: result.json, examples.jsonl and metrics.jsonl.

Later releases must read these: a new field has a default, and the reader turns a retired one into
its successor.
A figure that was not measured is None. An interval is [low, high] at 95%.
"""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from cogexp.core.errors import CogexpError, first_line
from cogexp.core.files import read_json, write_json, write_text

SCHEMA = 1
RESULT_FILE = "result.json"
EXAMPLES_FILE = "examples.jsonl"
COMPARISON_FILE = "comparison.json"
METRICS_FILE = "metrics.jsonl"
CARD_FILE, CARD_MARK = "README.md", "with cogexp."
UNTRAINED, TEACHER, TF_IDF = "untrained", "teacher", "TF-IDF"
OFF_TOPIC = "off_topic"  # the split of requests that a file should not answer
# Where a call is due. A reply that fails a step fails those after it.
TOOL_STEPS = ("valid_json", "known_tool", "valid_schema", "right_tool", "right_arguments")
NO_CALL = "rightly_no_call"
_TOOL_SHARES = ("tool_accuracy", "tool_accuracy_lenient", "tool_accuracy_grammar")
_OF_HELD_OUT_ROWS = (
    *("test", "examples", "perplexity", "perplexity_stderr", "kld", "kld_stderr", "imatrix_kld"),
    *("top1_agreement", "top1_agreement_stderr"),
)

T = TypeVar("T")


@dataclass
class TrainResult:
    steps: int = 0
    examples: int = 0
    tokens: int = 0
    seconds: float = 0.0
    tokens_per_s: float | None = None
    peak_memory_gb: float | None = None
    parameters: int | None = None
    loss: float | None = None
    eval_loss_before: float | None = None
    eval_loss: float | None = None
    reused: bool = False
    resumed_from_step: int | None = None
    key: str | None = None  # runs that share it share one trained model


@dataclass
class Score:
    """A metric's mean over `n` replies."""

    value: float
    low: float
    high: float
    n: int


@dataclass
class FieldScore:
    """One key of JSON answers."""

    accuracy: Score  # among the rows where the answer or the reply has it
    recall: dict[str, Score] = field(default_factory=dict)  # of a choice: by each value, as JSON


@dataclass
class Quality:
    """How a model does on one set of examples."""

    eval_loss: float | None = None
    eval_loss_stderr: float | None = None
    scores: dict[str, Score] = field(default_factory=dict)  # by the metric's name
    failures: dict[str, int] = field(default_factory=dict)  # replies that a scorer could not score
    fields: dict[str, FieldScore] = field(default_factory=dict)  # of JSON answers, by key
    general: "Quality | None" = None  # on gguf_eval.general


@dataclass
class TextScore:
    """Scores on a text, by llama-perplexity's method."""

    tokens: int = 0
    perplexity: float | None = None
    perplexity_stderr: float | None = None
    kld: float | None = None
    kld_stderr: float | None = None
    top1_agreement: float | None = None
    top1_agreement_stderr: float | None = None


@dataclass
class QuantResult(Quality):
    """One GGUF file, and its scores on the held-out examples."""

    level: str = ""
    method: str | None = None  # None for the reference, and for files made elsewhere
    shape: str | None = None  # of a shrunk model: layers x hidden width x MLP width
    path: str = ""  # empty where a search did not keep the file
    bytes: int = 0
    bits_per_weight: float | None = None
    fallback_tensors: int | None = None
    examples: int | None = None
    perplexity: float | None = None
    perplexity_stderr: float | None = None
    kld: float | None = None
    kld_stderr: float | None = None
    top1_agreement: float | None = None
    top1_agreement_stderr: float | None = None
    imatrix_kld: float | None = None  # for a tuned file: that of the same level with an imatrix
    tokens_per_s: float | None = None  # while generating one reply
    prompt_tokens_per_s: float | None = None
    replies_per_s: float | None = None  # one at a time; measured in a search
    threads: int | None = None  # with which the speeds were measured
    memory_gb: float | None = None
    text: TextScore | None = None  # on gguf_eval.text
    error: str | None = None  # why `cogexp evaluate` could not score the file
    test: Quality | None = None  # on data.test_path
    # The parts, "eval" or "test", that this file was trained on too. Their scores are those of
    # its twin, which was made in the same way without them.
    scored_as_twin: list[str] = field(default_factory=list)
    findings: list[dict[str, Any]] = field(default_factory=list)  # the doctor's, on a collapse

    @property
    def rows(self) -> int:
        """That it was scored on. One that is too long has a score, but no loss."""
        counts = (score.n for name, score in self.scores.items() if name != "off_topic_caught")
        return max([self.examples or 0, *counts])

    @property
    def lost_to_imatrix(self) -> bool:
        return self.kld is not None and self.imatrix_kld is not None and self.kld > self.imatrix_kld

    def on_test_rows(self) -> "QuantResult":
        """With the test rows' figures in place of all those of the held-out rows."""
        assert self.test is not None
        figures: dict[str, Any] = vars(self.test) | dict.fromkeys(_OF_HELD_OUT_ROWS)
        return replace(self, **figures)

    def quality(self) -> Quality:
        return Quality(**{item.name: getattr(self, item.name) for item in fields(Quality)})


@dataclass(slots=True)
class ExampleResult:
    """One held-out example under one file. `id` pairs it with the same example under others."""

    level: str  # a QuantResult's level, UNTRAINED, or that of a rival
    id: str
    method: str | None = None
    shape: str | None = None
    split: str = "eval"  # or "test", "general" or OFF_TOPIC
    source: str = ""
    loss: float | None = None  # mean over `tokens` trained tokens
    tokens: int = 0
    prompt: str | None = None  # the last turn before the answer
    expected: str | None = None
    reply: str | None = None
    confidence: float | None = None  # the probability of the whole reply
    correct: bool | None = None  # None where no scorer tells right from wrong
    reason: str | None = None  # why it is not correct
    call_due: bool | None = None  # False where the right answer is to make no call
    failed_step: str | None = None  # one of TOOL_STEPS, or NO_CALL
    correct_lenient: bool | None = None
    grammar_reply: str | None = None
    correct_grammar: bool | None = None
    kld: float | None = None  # these two are means over `tokens` too
    top1_agreement: float | None = None
    ended: bool | None = None  # False where the reply was cut off
    unlike: bool = False  # on a teacher's line: it is among the rows least like the training rows
    scores: dict[str, float] = field(default_factory=dict)  # by the metric's name
    fields: dict[str, bool] = field(default_factory=dict)  # of a JSON answer: which are right
    # An F1 is pooled over the rows. By its name, and then by label: how many are right, and wrong.
    counts: dict[str, dict[str, list[int]]] = field(default_factory=dict)

    @property
    def fell_back(self) -> bool:
        """Whether an ordinary row got the file's fallback in place of an answer."""
        return self.scores.get("answered") == 0


@dataclass
class TaskResult:
    """How the replies were scored."""

    scorers: list[str] = field(default_factory=list)
    why: str = ""
    metric: str | None = None  # the first scorer's first
    lower_is_better: list[str] = field(default_factory=list)  # among a user's own metrics
    commonest: str | None = None  # of the scored rows' answers
    baseline: dict[str, Score] = field(default_factory=dict)  # of always giving that one
    test_baseline: dict[str, Score] = field(default_factory=dict)  # the same, of the test rows
    columns: dict[str, str] = field(default_factory=dict)  # role -> column, as they were read


@dataclass
class Pick:
    path: str
    bytes: int
    metric: str
    level: str = ""
    scores: dict[str, Score] = field(default_factory=dict)  # what everything else quotes
    split: str = "eval"  # the rows of `scores`: "test", or "eval", which also chose the file
    of_twin: bool = False  # `scores` are its twin's: see QuantResult.scored_as_twin

    def quoted(self, file: QuantResult) -> QuantResult:
        """The picked `file`'s entry, with the figures to quote. A pick of 0.2.0 has none."""
        file = file.on_test_rows() if self.split == "test" and file.test else file
        return replace(file, scores=self.scores or file.scores)

    @property
    def rows(self) -> str:
        """What to say after a figure of `scores`."""
        rows = "test" if self.split == "test" else "validation"
        return f"on the {rows} rows" + ", before it was trained on those too" * self.of_twin


@dataclass
class Origin:
    """For the model card."""

    base: str | None = None  # a hub id
    license: str | None = None
    encoder: str | None = None  # the hub id of the one that taught a task model
    prompt: str | None = None  # one turn in the chat template, with {prompt} for the user's words


@dataclass
class Doubt:
    """A request that a task model's teacher would have a person look at."""

    prompt: str
    source: str  # such as "faq.csv, row 214"
    reply: str  # the teacher's
    confidence: float  # in that reply
    expected: str | None = None  # a training row's own answer


@dataclass
class RunResult:
    status: str = "ok"  # or "failed"
    error: str | None = None
    train: TrainResult | None = None
    eval_data: str | None = None  # equal for runs that were asked the same questions
    test_data: str | None = None
    untrained: Quality = field(default_factory=Quality)
    reference: str | None = None
    quants: list[QuantResult] = field(default_factory=list)
    task: TaskResult = field(default_factory=TaskResult)
    pick: Pick | None = None
    origin: Origin = field(default_factory=Origin)
    # Of objective.teacher on the held-out rows, or of a task model's on the rows of `pick.scores`.
    teacher: Quality | None = None
    rivals: list[QuantResult] = field(default_factory=list)  # of a task model: TEACHER and TF_IDF
    full: QuantResult | None = None  # before shrinking, where it is not among `quants`
    doubted: list[Doubt] = field(default_factory=list)  # training rows, the likeliest wrong first
    to_label: list[Doubt] = field(default_factory=list)  # unlabelled rows, the most useful first
    warnings: list[str] = field(default_factory=list)  # as the terminal gave them
    out_of_time: bool = False  # shrink.minutes ended a search, or cut its training

    @property
    def picked(self) -> QuantResult | None:
        return next((x for x in self.quants if self.pick and x.path == self.pick.path), None)


def finite(value: Any) -> Any:
    """`value` with NaN and infinities as None, since JSON has no words for them."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return value


@cache
def _reader(cls: Any) -> TypeAdapter[Any]:
    return TypeAdapter(cls)


def from_json(cls: type[T], values: Any) -> T:
    """Build one of the classes above, passing over fields that a later release added."""
    try:
        built: T = _reader(cls).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    return built


def _with_scores(old: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 judged tool calls alone, and had a field for each score."""
    count = old.get("tool_cases") or 0
    shares = {
        name: {"share": old[name], "interval": old.get(f"{name}_interval"), "count": count}
        for name in _TOOL_SHARES
        if old.get(name) is not None
    } | old.get("tool_steps", {})
    scores = {
        name: Score(x["share"], *(x["interval"] or [x["share"]] * 2), x["count"])  # type: ignore[call-arg]
        for name, x in shares.items()
    }
    test = old.get("test") and _with_scores(old["test"])
    return old | {"scores": old.get("scores") or scores, "test": test}


def _line_with_scores(old: dict[str, Any]) -> dict[str, Any]:
    if "scores" in old:
        return old
    verdicts = zip(_TOOL_SHARES, ("correct", "correct_lenient", "correct_grammar"), strict=True)
    return {"scores": {name: old[key] for name, key in verdicts if old.get(key) is not None}} | old


def write_result(run: Path, result: RunResult) -> None:
    write_json(run / RESULT_FILE, {"schema": SCHEMA, **finite(asdict(result))})


def read_result(run: Path) -> RunResult:
    path = run / RESULT_FILE
    try:
        values = read_json(path)
        if values["schema"] > SCHEMA:
            raise CogexpError(f"{path} is from a newer cogexp. Upgrade cogexp to read it.")
        values["quants"] = [_with_scores(quant) for quant in values.get("quants", ())]
        values["untrained"] = _with_scores(values.get("untrained", {}))
        return from_json(RunResult, values)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CogexpError(f"{path} is not a cogexp result: {first_line(error)}") from error


def is_card(path: Path) -> bool:
    """Whether a README is a run's model card, and not the user's own."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text.startswith("---") and "\n- cogexp\n" in text and CARD_MARK in text


def write_examples(folder: Path, examples: Iterable[ExampleResult]) -> None:
    write_text(folder / EXAMPLES_FILE, "".join(json_line(asdict(item)) for item in examples))


def read_examples(folder: Path) -> list[ExampleResult]:
    path = folder / EXAMPLES_FILE
    try:
        return [from_json(ExampleResult, _line_with_scores(line)) for line in _read_lines(path)]
    except ValueError as error:
        raise CogexpError(f"{path} is damaged: {error}") from error


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return list(_read_lines(folder / METRICS_FILE))


def json_line(values: dict[str, Any]) -> str:
    return json.dumps(finite(values)) + "\n"


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    # What follows the last newline is nothing, or a line that its run is still writing.
    *lines, _ = path.read_text(encoding="utf-8", errors="replace").split("\n")
    for number, line in enumerate(lines, 1):
        try:
            yield json.loads(line)
        except ValueError as error:
            raise CogexpError(f"{path}, line {number} is damaged: {error}") from error
