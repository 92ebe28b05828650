"""Writing the report of a run or a sweep. Each function returns the text to print."""

import math
from collections.abc import Sequence
from pathlib import Path

from cogexp.core import console
from cogexp.core.config.shipping import PickConfig
from cogexp.core.errors import ConfigError
from cogexp.core.files import write_json
from cogexp.core.loggers import Logger
from cogexp.core.metrics import LOSS, describe
from cogexp.core.results import Pick, Quality, TrainResult, read_result, write_result
from cogexp.core.runs import Run, load_run, load_runs
from cogexp.report.advice import near
from cogexp.report.comparison import (
    EXAMPLES_FILE,
    RESULTS_FILE,
    Comparison,
    as_json,
    compare,
    write_spreadsheets,
)
from cogexp.report.dashboard import log_comparison
from cogexp.report.model_card import write_card
from cogexp.report.page import REPORT_FILE, write_page
from cogexp.report.terminal import comparison_text, pick_text

COMPARISON_FILE = "comparison.json"


def write_run_report(folder: Path, cfg: PickConfig, hint: str | None = None) -> str:
    """Write a run's report, pick and card, whether it succeeded or not. A pick gets the `hint`."""
    comparison = compare([load_run(folder.absolute())], cfg)
    write_page(comparison, folder)
    (run,) = comparison.runs
    for ranking, _ in comparison.picks:
        if file := ranking.pick:
            run.result.pick = Pick(file.scores.path, file.scores.bytes, ranking.metric.key)
            write_result(folder, run.result)
    if (folder / "model").is_dir():
        write_card(run)
    picks = [pick_text(ranking, advice) for ranking, advice in comparison.picks]
    hints = [hint] if hint and any(ranking.pick for ranking, _ in comparison.picks) else []
    return "\n".join([*picks, _report_line(folder), *hints])


def objective(folder: Path, cfg: PickConfig) -> float:
    """What Optuna minimises: the last file's value of the pick's metric, or one minus it."""
    result = read_result(folder)
    scored = (
        result.quants[-1] if result.quants else Quality((result.train or TrainResult()).eval_loss)
    )
    name = next(iter(scored.scores), LOSS.key) if cfg.metric == "auto" else cfg.metric
    metric = describe(name if result.quants else LOSS.key, [scored], result.task.lower_is_better)
    if (value := metric.of(scored)) is None:
        return math.inf
    return 1 - value if metric.higher_is_better else value


def summarize(
    folders: Sequence[Path], out: Path, cfg: PickConfig, logger: Logger | None = None
) -> str:
    """Compare the runs in or under `folders`, and write the report and its tables into `out`."""
    return write_comparison(compare(runs_in(folders), cfg), out, logger)


def runs_in(folders: Sequence[Path]) -> list[Run]:
    if runs := load_runs(folders):
        return runs
    raise ConfigError(
        f"There is no run in {', '.join(map(str, folders))}: no folder there has a result.json "
        "or a .hydra/config.yaml."
    )


def write_comparison(comparison: Comparison, out: Path, logger: Logger | None = None) -> str:
    write_spreadsheets(comparison, out)
    write_json(out / COMPARISON_FILE, as_json(comparison))
    page = write_page(comparison, out, downloads=[RESULTS_FILE, EXAMPLES_FILE, COMPARISON_FILE])
    if logger is not None:
        log_comparison(logger, comparison, page)
    return f"{comparison_text(comparison)}\n{_report_line(out)}"


def _report_line(folder: Path) -> str:
    return console.printable(f"Report: {near(folder / REPORT_FILE)}")
