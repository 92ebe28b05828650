"""The tools as functions. Each keyword is the tool's option of that name, with _ for -.

What a tool needs is imported when it is called, so that each command starts quickly.
"""

import os
import re
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

from cogexp.api.options import CompareOptions, DoctorOptions, PredictOptions, ScoreOptions
from cogexp.api.rows import as_path
from cogexp.core import console
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.config.shipping import PickConfig, ScoringConfig
from cogexp.core.errors import ConfigError
from cogexp.core.files import replacing, write_text
from cogexp.core.libraries import quieten
from cogexp.core.results import QuantResult, json_line
from cogexp.core.store import Store
from cogexp.launch.data_options import data_config

if TYPE_CHECKING:
    from cogexp.api.model import Shipped
    from cogexp.api.predictions import Reply
    from cogexp.doctor.findings import Diagnosis
    from cogexp.evaluate.rows import Row
    from cogexp.evaluate.side_by_side import Settings

T = TypeVar("T")


def predict(model: Any, data: Any, *overrides: str, **options: Any) -> "list[Reply | None]":
    """A reply for each row, or None where there is none. With `out`, they go to that file."""
    from cogexp.api.predictions import predict_rows

    chosen = PredictOptions.of(options)
    replies: list[Reply | None] = []
    if isinstance(data, Sized) and not (isinstance(data, str) or len(data) or chosen.out):
        return replies
    with _on_disk(data) as path:
        failure = predict_rows(model, path, overrides, chosen, lambda _, x: replies.append(x))
    if failure:
        console.warn(failure)
    return replies


def preview(data: Any, *overrides: str) -> list[dict[str, Any]]:
    """Every record, as training reads it."""
    from cogexp.api.previews import Preview

    with _on_disk(data) as path:
        return Preview(path, overrides).read(lambda items: [item.record for item in items])


def score(*files: Any, data: Any = None, **options: Any) -> list[QuantResult]:
    """`cogexp evaluate`. A file that could not be scored has an `error`."""
    from cogexp.api.model import find_model, run_of
    from cogexp.evaluate.side_by_side import score_files

    words = [os.fspath(file) for file in files]
    overrides = [word for word in words if re.match(r"\+*data\.[\w.]+=", word)]
    paths = [Path(word) for word in words if word not in overrides]
    if not paths:
        raise ConfigError("Name a GGUF file to score.")
    with _on_disk(data) as path:
        chosen = ScoreOptions.of({**options, "data": path or None})
        runs = {path: find_model(path) for path in paths if path.is_dir() or run_of(path)}
        paths = [runs[path].path if path in runs else path for path in paths]
        if _is_among(
            chosen.replies, chosen.data, chosen.off_topic, chosen.tools, chosen.text, *paths
        ):
            raise ConfigError(f"--replies {chosen.replies} is also read. Write to another file.")
        settings = _scoring(chosen, overrides, list(runs.values()))
        outcomes = score_files(paths, chosen.reference, settings)
    if chosen.replies:
        lines = ({"path": item.result.path, **asdict(x)} for item in outcomes for x in item.lines)
        with replacing(chosen.replies) as temporary, temporary.open("w", encoding="utf-8") as file:
            file.writelines(map(json_line, lines))
    return [outcome.result for outcome in outcomes]


def _scoring(
    options: ScoreOptions, overrides: Sequence[str], runs: Sequence["Shipped"]
) -> "Settings":
    from cogexp.evaluate.measure import check_text
    from cogexp.evaluate.side_by_side import Settings, read_cases
    from cogexp.evaluate.tool_calls.suites import load_suite
    from cogexp.runtime.llama.jobs import Sampling

    if overrides and not options.data:
        raise ConfigError("data.KEY=VALUE needs --data.")
    if options.text:
        check_text(options.text)
    values = vars(options)
    scoring = _built(ScoringConfig, values | dict.fromkeys(("text", "tools", "mcp")))  # read here
    settings = Settings(
        options.text,
        options.chunks,
        scoring=scoring,
        sampling=_built(Sampling, values),
        context=options.context,
        off_topic=_off_topic(options, runs),
    )
    if options.data:
        cfg = data_config(options.data, overrides)
        trained, *others = [run.as_trained(cfg, with_answers=True) for run in runs] or [cfg]
        if any(other != trained for other in others):
            raise ConfigError(
                "These runs were trained on other columns or tools than each other. Score them "
                "one at a time, or name +data.columns.instruction=COLUMN and data.tools=FILE."
            )
        own_split = any(word.lstrip("+").startswith("data.split=") for word in overrides)
        task, cases = read_cases(trained, options.cases, bool(cfg.columns), own_split)
        console.say(task.announcement(scoring).replace("gguf_eval.scorers", "--scorers"))
        return replace(settings, task=task, cases=cases)
    if not options.tools:
        return settings
    suite = load_suite(options.tools, options.mcp, options.cases)
    suite.warn_of_unlisted_tools("--mcp")
    if len(suite.cases) < suite.total:
        console.say(f"Scoring {len(suite.cases)} of the {suite.total} cases.")
    return replace(settings, cases=suite.cases)


def _off_topic(options: ScoreOptions, runs: Sequence["Shipped"]) -> list["Row"]:
    from cogexp.api.predictions import Rows
    from cogexp.data.records.reading import ReadCounts
    from cogexp.evaluate.questions import off_topic_rows

    if not options.off_topic:
        return []
    cfg = data_config(options.off_topic, ())
    rows = Rows(runs[0].as_trained(cfg) if runs else cfg, own_columns=False)
    chats = [chat for _, chat, _ in rows.questions(ReadCounts()) if chat]
    return off_topic_rows(chats, options.cases or len(chats))


def diagnose(file: Any, reference: Any = None, **options: Any) -> dict[str, Any]:
    """`cogexp doctor`, as its `--json` gives one file."""
    chosen = DoctorOptions.of({**options, "reference": reference})
    diagnoses, _ = diagnose_files([os.fspath(file)], chosen)
    return diagnoses[0].to_json()


def diagnose_files(files: Sequence[str], options: DoctorOptions) -> tuple[list["Diagnosis"], str]:
    """Each file's diagnosis, and with `fix` the copy's, and a word on what became of that."""
    from cogexp.doctor.examine import Settings, examine, fix, opened

    quieten()
    files = list(map(_file_to_examine, files))
    if options.fix and len(files) > 1:
        raise ConfigError("--fix repairs one file at a time.")
    log, named = options.log, (*files, options.reference, options.fix)
    if log and (log.is_dir() or log.suffix == ".gguf" or _is_among(log, *named)):
        raise ConfigError(f"--log {log}: name a text file, not a folder or a model.")
    settings, outcome = _built(Settings, vars(options)), ""
    if options.fix:
        target = options.fix.expanduser()
        repair = fix(files[0], target, options.reference, settings)
        diagnoses = [repair.original, *filter(None, [repair.copy])]
        outcome = f"{target} was not written: other metadata would repair nothing."
        if repair.copy:
            state = "is healthy" if repair.copy.healthy else "still has a fault"
            outcome = f"Wrote {target}, changing {', '.join(repair.keys)}. It {state}."
    else:
        with opened(options.reference) as reference:
            diagnoses = [examine(file, reference, settings) for file in files]
    if log:
        lines = [line for each in diagnoses for line in (f"=== {each.file}", *each.log)]
        write_text(log, console.printable("\n".join(lines)) + "\n")
    return diagnoses, outcome


def _file_to_examine(name: str) -> str:
    """A run or a sweep stands for its pick. What is wrong with any other name is a finding."""
    from cogexp.api.model import is_a_run, pick_in

    return str(pick_in(folder)) if is_a_run(folder := Path(name).expanduser()) else name


def compare(*folders: Any, **options: Any) -> dict[str, Any]:
    """`cogexp compare`, as comparison.json."""
    return compare_runs(list(map(Path, folders)), CompareOptions.of(options))[0]


def compare_runs(folders: Sequence[Path], options: CompareOptions) -> tuple[dict[str, Any], str]:
    """Write the report and its tables. Gives comparison.json, and the text to print."""
    from cogexp.core.loggers import open_logger
    from cogexp.core.runs import agreed, load_runs
    from cogexp.flows.comparing import compare
    from cogexp.report.comparison import as_json
    from cogexp.report.summary import write_comparison

    quieten()
    if not folders:
        raise ConfigError("Name the folder of a run or of a sweep.")
    runs = load_runs(folders)
    pick = _built(PickConfig, vars(options), agreed(runs, PickConfig))
    # The report has rows of every run, so each must allow it.
    allowed = all(run.config.get("logger.upload_examples") is True for run in runs)
    logging = agreed(runs, LoggerConfig)
    logging.update(name=options.logger, upload_examples=allowed)
    dated = Path("outputs", "compare", datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
    out = options.out or (folders[0] if len(folders) == 1 else dated)
    comparison, values = compare(runs, pick), {"pick": asdict(pick)}
    with open_logger(LoggerConfig(**logging), out, values, "compare", job_type="summary") as logger:
        return as_json(comparison), write_comparison(comparison, out, logger)


def dashboard(folder: Path) -> None:
    from cogexp.core.loggers.leet import open_viewer

    open_viewer(folder)


def _built(kind: type[T], options: dict[str, Any], usual: dict[str, Any] | None = None) -> T:
    """A dataclass, from the options that are set and have the names of its fields."""
    names = [item.name for item in fields(kind)]  # type: ignore[arg-type]
    given = {name: x for name, x in options.items() if name in names and x is not None}
    return kind(**(usual or {}) | given)


def _is_among(path: Path | None, *others: str | Path | None) -> bool:
    return path is not None and path.resolve() in [Path(x).resolve() for x in others if x]


@contextmanager
def _on_disk(data: Any) -> Iterator[str]:
    """Empty for no data."""
    quieten()
    with TemporaryDirectory(prefix="cogexp-") as folder:
        yield "" if data is None else as_path(data, Store(Path(folder)), "data")
