"""Writing the report of a run or a sweep. Each function returns the text to print."""

from collections.abc import Sequence
from pathlib import Path

from cogexp.core import console
from cogexp.core.config.shipping import PickConfig
from cogexp.core.errors import ConfigError
from cogexp.core.files import write_json
from cogexp.core.loggers import Logger
from cogexp.core.runs import Run, load_runs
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


def write_run_report(comparison: Comparison) -> str:
    """Write one run's report and card, whether it succeeded or not."""
    (run,) = comparison.runs
    write_page(comparison, run.folder)
    if (run.folder / "model").is_dir():
        write_card(run)
    picks = [pick_text(ranking, advice) for ranking, advice in comparison.picks]
    return "\n".join([*picks, _report_line(run.folder)])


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
