"""Writing the report of a run or a sweep. Each function returns the text to print."""

from pathlib import Path

from cogexp.core import console
from cogexp.core.files import write_json
from cogexp.core.loggers import Logger
from cogexp.core.results import COMPARISON_FILE
from cogexp.report.advice import near
from cogexp.report.comparison import (
    EXAMPLES_FILE,
    RESULTS_FILE,
    Comparison,
    as_json,
    write_spreadsheets,
)
from cogexp.report.dashboard import log_comparison
from cogexp.report.model_card import write_card
from cogexp.report.page import REPORT_FILE, write_page
from cogexp.report.terminal import comparison_text, pick_text


def write_run_report(comparison: Comparison) -> str:
    """Write one run's report and card, whether it succeeded or not."""
    (run,) = comparison.runs
    write_page(comparison, run.folder)
    if (run.folder / "model").is_dir():
        write_card(run)
    picks = [pick_text(ranking, advice) for ranking, advice in comparison.picks]
    return "\n".join([*picks, _report_line(run.folder)])


def write_comparison(comparison: Comparison, out: Path, logger: Logger | None = None) -> str:
    write_spreadsheets(comparison, out)
    write_json(out / COMPARISON_FILE, as_json(comparison))
    write_page(comparison, out, downloads=[RESULTS_FILE, EXAMPLES_FILE, COMPARISON_FILE])
    if logger is not None:
        log_comparison(logger, comparison)
    return f"{comparison_text(comparison)}\n{_report_line(out)}"


def _report_line(folder: Path) -> str:
    return console.printable(f"Report: {near(folder / REPORT_FILE)}")
