"""The rows of a comparison: each file once, with the settings that tell its run apart."""

import math
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from cogexp.core.config.training import STEERING
from cogexp.core.metrics import describe
from cogexp.core.results import TEACHER, UNTRAINED, ExampleResult, Quality, QuantResult, RunResult
from cogexp.core.runs import Run

LR, SEED, FOLDER = "optimizer.lr", "seed", "run"
FILE_KEYS = "gguf_eval."

# Keys that only steer the work, and those that the table shows as level and method.
_DULL = (
    *("store", "fresh", "*.threads", "logger", "logger.*", "hub.*", "pick.*", "hydra*"),
    *(f"trainer.{key}" for key in STEERING),
    *("gguf_eval.quant", "gguf_eval.method", "gguf_eval.reference", "gguf_eval.gpu_layers"),
    *("gguf_eval", "gguf_eval.enabled"),
)

Settings = dict[str, Any]

FILE, TRAINED = "file", "trained"


def varying_settings(runs: Sequence[Run]) -> list[Settings]:
    """For each run, its values of the keys that differ among `runs`."""
    # A choice of group, such as optimizer=sgd, stands for the many keys that come with it.
    typed = dict.fromkeys(key for run in runs for key in run.overrides)
    groups = [key for key in typed if not any(key in run.config for run in runs)]
    groups = [key for key in groups if _differ([run.overrides.get(key) for run in runs])]
    known = dict.fromkeys([*typed, *(key for run in runs for key in run.config)])
    keys = [
        key
        for key in known
        if not any(fnmatchcase(key, pattern) for pattern in _DULL)
        and (key in groups or _differ([run.config[key] for run in runs if key in run.config])
             or (key in typed and _differ([run.config.get(key) for run in runs if run.config])))
        and (key in typed or key == LR or key.partition(".")[0] not in groups)
    ]  # fmt: skip
    keys.sort(key=lambda key: key == SEED)
    settings = [{key: run.config.get(key, run.overrides.get(key)) for key in keys} for run in runs]
    if _ambiguous(runs, settings):
        root = os.path.commonpath([run.folder for run in runs])
        first = {run.model: run for run in reversed(runs)}
        for run, values in zip(runs, settings, strict=True):
            values[FOLDER] = os.path.relpath(first[run.model].folder, root)
    return settings


def _differ(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)


def _ambiguous(runs: Sequence[Run], settings: Sequence[Settings]) -> bool:
    """Whether different models have the same settings, as after an edit to the data."""
    models: dict[str, str] = {}
    return any(
        models.setdefault(repr(values), run.model) != run.model
        for run, values in zip(runs, settings, strict=True)
        if run.result.train
    )


def of_training(settings: Settings) -> Settings:
    """Without the keys that only affect quantizing and scoring."""
    return {key: value for key, value in settings.items() if not key.startswith(FILE_KEYS)}


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """`lr` for `optimizer.lr`, unless the last word alone would be unclear."""
    last = {key: key.rpartition(".")[2] for key in keys}
    counts = Counter(last.values())
    vague = ("name", "path", "_target_", "type", "kind", "level", "method")
    return {key: key if counts[word] > 1 or word in vague else word for key, word in last.items()}


def show(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        if 0 < abs(value) < 0.01:
            digits, exponent = f"{value:.3e}".split("e")
            return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}"
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.10g}"
    return " ".join(str(value).split())


def label(settings: Mapping[str, Any], without: Sequence[str] = ()) -> str:
    names = short_names(list(settings))
    shown = {key: value for key, value in settings.items() if key not in without}
    return ", ".join(f"{names[k]}={show(value)}" for k, value in shown.items() if value is not None)


def order(settings: Mapping[str, Any]) -> list[tuple[int, Any]]:
    """A sort key that puts numbers in their order, whatever else a column holds."""
    return [
        (0, value) if isinstance(value, int | float) else (1, show(value))
        for value in settings.values()
    ]


@dataclass(eq=False)
class Row:
    run: Run
    settings: Settings
    kind: str  # FILE, UNTRAINED, TRAINED for a model without files, or the run's status
    scores: QuantResult
    examples: dict[str, ExampleResult] = field(default_factory=dict)  # by id
    test_examples: dict[str, ExampleResult] = field(default_factory=dict)
    start: "Row | None" = None  # its run's untrained model
    teacher: "Row | None" = None  # of a task model
    # What the ranking finds:
    data: str | None = None  # a letter, where the runs were scored on different data
    verdict: str = ""
    gap: float | None = None  # behind the best file, in accuracy or in loss
    gap_interval: list[float] | None = None

    @property
    def is_reference(self) -> bool:
        result = self.run.result
        is_first = bool(result.quants) and self.scores.shape == result.quants[0].shape
        return self.kind == FILE and self.scores.level == result.reference and is_first

    @property
    def is_trouble(self) -> bool:
        return self.kind not in (FILE, UNTRAINED, TRAINED)

    @property
    def level(self) -> str:
        return level_name(self.scores)

    @property
    def name(self) -> str:
        settings = label(self.settings)
        return f"{self.level} ({settings})" if settings and self.level else self.level or settings

    @property
    def path(self) -> Path | None:
        return self.run.folder / self.scores.path if self.scores.path else None


def level_name(scores: QuantResult) -> str:
    """With a shrunk model's shape, and the method unless that is the usual one."""
    method = None if scores.method == "plain" else scores.method
    return " ".join(filter(None, [scores.shape, scores.level, method]))


def untrained_scores(result: RunResult) -> QuantResult | None:
    if result.untrained.eval_loss is None and not result.untrained.scores:
        return None
    return QuantResult(**vars(result.untrained), level=UNTRAINED)


def build_rows(runs: Sequence[Run]) -> list[Row]:
    """Jobs that share a training repeat its reference and untrained scores. One copy is kept."""
    rows: dict[Any, Row] = {}
    runs = _on_shared_rows(runs)
    for run, settings in zip(runs, varying_settings(runs), strict=True):
        for identity, row in _rows_of(run, settings):
            if identity not in rows or _wholeness(row) > _wholeness(rows[identity]):
                rows[identity] = row
    exported = {row.run.model for row in rows.values() if row.kind == FILE}
    kept = [row for row in rows.values() if row.kind != TRAINED or row.run.model not in exported]
    return sorted(kept, key=_place)


def _on_shared_rows(runs: Sequence[Run]) -> Sequence[Run]:
    """Runs that held out different rows, but share a test file, meet on that file."""
    results = [run.result for run in runs if run.result.quants]
    if len({result.eval_data for result in results}) < 2:
        return runs
    keys = set.intersection(*({x.eval_data or "", x.test_data or ""} for x in results))
    shared = max(keys, default="")
    return [_on_test_rows(x) if shared and x.result.test_data == shared else x for x in runs]


def _on_test_rows(run: Run) -> Run:
    """Without the files that were never asked them, and the figures of the held-out rows."""
    quants = [quant.on_test_rows() for quant in run.result.quants if quant.test]
    result = replace(
        run.result,
        quants=quants,
        eval_data=run.result.test_data,
        untrained=Quality(),
        task=replace(run.result.task, baseline=run.result.task.test_baseline),
        teacher=None,
        rivals=[],
        full=None,
    )
    lines = [replace(line, split="eval") for line in run.examples if line.split == "test"]
    return replace(run, result=result, examples=lines)


def _rows_of(run: Run, settings: Settings) -> Iterator[tuple[Any, Row]]:
    result = run.result
    examples: dict[Any, dict[str, ExampleResult]] = defaultdict(dict)
    for example in run.examples:
        examples[example.level, example.method, example.shape, example.split][example.id] = example

    def row(kind: str, scores: QuantResult, values: Settings) -> Row:
        held_out, test = (
            examples[scores.level, scores.method, scores.shape, part] for part in ("eval", "test")
        )
        return Row(run, values, kind, scores, held_out, test)

    teacher = next((row(TEACHER, x, {}) for x in result.rivals if x.level == TEACHER), None)
    start = None
    if scores := untrained_scores(result):
        base = {key: value if _names_base(key) else None for key, value in settings.items()}
        loss = scores.eval_loss and round(scores.eval_loss, 4)
        start = row(UNTRAINED, scores, base)
        yield (result.eval_data, repr(base), loss), start
    trained = {key: None if key.startswith(FILE_KEYS) else value for key, value in settings.items()}
    for quant in result.quants:
        values = trained if quant.level == result.reference else settings
        made_by = [repr(value) for key, value in values.items() if key.startswith(FILE_KEYS)]
        identity = (run.model, result.eval_data, quant.level, quant.method, quant.shape, *made_by)
        yield identity, replace(row(FILE, quant, values), start=start, teacher=teacher)
    if result.status != "ok":
        yield run.folder, row(result.status, _not_made(run), settings)
    elif not result.quants:
        scores = QuantResult(eval_loss=result.train.eval_loss if result.train else None)
        yield run.model, row(TRAINED, scores, trained)


def _names_base(key: str) -> bool:
    return key in ("model", "model.name", "model.revision", "model._target_")


def _not_made(run: Run) -> QuantResult:
    asked = run.config.get("gguf_eval.quant") or []
    made = {quant.level for quant in run.result.quants}
    levels = [str(level).upper() for level in (asked if isinstance(asked, list) else [asked])]
    missing = ",".join(level for level in levels if level not in made)
    return QuantResult(
        level=missing, method=run.config.get("gguf_eval.method") if missing else None
    )


def _wholeness(row: Row) -> tuple[int, ...]:
    has_file = row.path is not None and row.path.exists()
    scored = len(row.scores.scores)
    return (
        bool(row.run.result.quants),
        bool(row.examples),
        has_file,
        scored,
        row.run.result.status == "ok",
    )


def _place(row: Row) -> tuple[Any, ...]:
    size = -row.scores.bytes if row.kind == FILE else math.inf
    return (
        row.kind != UNTRAINED,
        order(of_training(row.settings)),
        size,
        row.level,
        order(row.settings),
    )


@dataclass(frozen=True)
class Spread:
    mean: float
    stdev: float | None  # None for a single value


@dataclass
class SeedGroup:
    settings: Settings  # without the seed
    level: str
    rows: list[Row]

    def spread(self, key: str) -> Spread | None:
        values = [describe(key).of(row.scores) for row in self.rows]
        values = [value for value in values if value is not None]
        if not values:
            return None
        return Spread(statistics.fmean(values), statistics.stdev(values) if values[1:] else None)


def over_seeds(rows: Sequence[Row]) -> list[SeedGroup]:
    groups: dict[str, SeedGroup] = {}
    for row in rows:
        if row.kind in (FILE, TRAINED):
            settings = {key: value for key, value in row.settings.items() if key != SEED}
            identity = repr((settings, row.level, row.data, row.run.result.eval_data))
            groups.setdefault(identity, SeedGroup(settings, row.level, [])).rows.append(row)
    return list(groups.values())
