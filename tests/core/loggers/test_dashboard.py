"""The saved view against a stand-in for wandb's server, and wandb's own viewer on run folders."""

import json
import os
import pty
import re
import select
import subprocess
import sys
import termios

import pytest

from cogexp.cli import main
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.config.shipping import PickConfig
from cogexp.core.loggers import current_logger, open_logger
from cogexp.core.results import Pick, Score, read_result, write_result
from cogexp.report.dashboard import log_run
from tests.core.loggers.offline import read_runs
from tests.core.loggers.test_wandb import accept_runs, python, staging  # noqa: F401 (a fixture)
from tests.report.made_up import calls, summarize, write_run

ONLINE = """
from pathlib import Path
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.config.shipping import PickConfig
from cogexp.core.loggers import open_logger
from cogexp.report.dashboard import log_run
from tests.report.made_up import summarize

for job in map(Path, ("sweep/0", "sweep/1")):
    with open_logger(LoggerConfig(), job, {}) as logger:
        log_run(logger, job)
with open_logger(LoggerConfig(), Path("sweep"), {}) as logger:
    summarize([Path("sweep")], Path("sweep"), PickConfig(), logger)
"""


@pytest.fixture
def sweep(tmp_path):
    """The second job is the better one, and its Q8_0 is as good as its F16."""
    for job, wrong in enumerate((40, 0)):
        settings = {"trainer.epochs": job + 1, "data.system": f"zqrow {job}"}
        levels = {"F16": calls(wrong), "Q8_0": calls(wrong), "Q4_0": calls(64)}
        write_run(tmp_path / "sweep" / str(job), levels, settings)
    return tmp_path / "sweep"


def test_a_view_is_saved_once_and_fits_the_librarys_schema(tmp_path, server, sweep):
    from wandb_workspaces.workspaces.internal import WorkspaceViewspec

    history, accept, saved, bodies = accept_runs(server), server.answer, [], []

    def answer(path, body):
        bodies.append(body)
        asked = json.loads(body or "{}")
        query, given = asked.get("query", ""), asked.get("variables")
        if "upsertView" in query:
            saved.append(given)
            data = {"upsertView": {"view": {"id": "1", "name": given["name"]}, "inserted": True}}
        elif "allViews" in query:
            edges = [{"node": {"id": "1"}} for x in saved if x["name"] == given["name"]]
            data = {"project": {"allViews": {"edges": edges}}}
        else:
            return accept(path, body)
        return 200, json.dumps({"data": data})

    server.answer = answer
    root = os.pathsep.join(sys.path)
    said = python(
        tmp_path,
        server,
        "-c",
        ONLINE,
        WANDB_API_KEY="a" * 40,
        PYTHONPATH=root,
        WANDB_SILENT="false",
    )
    assert not any(b"zqrow" in body for body in bodies)
    of_runs, of_sweep = saved  # the second run found the first one's, and wrote nothing
    assert [line for line in said if "Warning" in line or "View saved" in line] == []
    assert [line for line in said if line.startswith("Dashboard")] == [
        f"Dashboard: {server.url}/me/cogexp?nw={view['name'][3:-2]}"
        for view in (of_runs, of_runs, of_sweep)
    ]
    assert of_sweep["displayName"] == "cogexp: tool accuracy by lr, quant, epochs"

    sections = WorkspaceViewspec.model_validate_json(of_sweep["spec"]).section.panel_bank_config
    (quality, _), (parallel, _), (loss, *_) = (section.panels for section in sections.sections)
    assert [column.accessor for column in parallel.config.columns] == [
        *("config:optimizer.value.lr", "config:gguf_eval.value.quant"),
        *("config:trainer.value.epochs", "summary:gguf/size_mb", "summary:gguf/tool_accuracy"),
    ]
    assert (loss.config.metrics, loss.config.group_by) == (["train/loss"], "optimizer.value.lr")
    # The panel asks for a table that the runs logged, by columns that the table has.
    [key] = re.findall(r'"tableKey","value":"([^"]+)"', quality.model_dump_json(exclude_none=True))
    logged = [row[key]["path"] for row in history if key in row]
    [table] = sweep.glob(f"wandb/run-*/files/{logged[-1]}")
    assert list(quality.config.field_settings.values()) == json.loads(table.read_text())["columns"]


def test_a_runs_headline_and_chart_are_of_the_stored_pick(sweep):
    folder, scores = sweep / "1", {"tool_accuracy": Score(0.7, 0.6, 0.8, 100)}
    result = read_result(folder)
    result.pick = Pick("gguf/Q8_0.gguf", 145, "tool_accuracy", "Q8_0", scores, "test")
    write_result(folder, result)
    with open_logger(LoggerConfig(), folder, {}) as logger:
        assert current_logger() is logger
        log_run(logger, folder)
    assert not current_logger().active
    [run] = read_runs(folder)
    assert run.notes == "Pick: Q8_0, 145.0 MB, tool accuracy 70.0% on the test rows"
    assert [tuple(row.values()) for row in run.table("plots/every_file_table")] == [
        (92, 0.5, "Q4_0"),
        (145, 1, "pick: Q8_0"),
        (271, 1, "F16"),
    ]


def test_the_viewer_opens_on_the_pick_and_adds_jobs_that_start_later(tmp_path, sweep):
    def log_job(job):
        with open_logger(LoggerConfig(), sweep / job, {}, announce=False) as logger:
            logger.metrics({"train/loss": 1.0}, 1)

    def wait_for(*words):
        screen = b""
        while not all(word.encode() in screen for word in words):
            assert select.select([terminal], [], [], 30)[0], screen.decode(errors="replace")
            screen += os.read(terminal, 65536)

    log_job("0")
    (sweep / "multirun.yaml").touch()
    with open_logger(LoggerConfig(), sweep, {}, "summary", job_type="summary") as logger:
        summarize([sweep], sweep, PickConfig(), logger)
    terminal, inside = pty.openpty()
    termios.tcsetwinsize(inside, (50, 240))
    command = [
        sys.executable,
        "-c",
        "from cogexp.cli import main; exit(main())",
        "dashboard",
        sweep,
    ]
    own = {"TERM": "xterm", "WANDB_CONFIG_DIR": str(tmp_path / "config")}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inside)
    with subprocess.Popen(command, env=os.environ | own, **streams) as viewer:
        try:
            wait_for("Pick: Q8_0 (epochs=2", "train/loss", "job 0")
            log_job("1")
            wait_for("job 1")
        finally:
            os.write(terminal, b"q")
    os.close(terminal), os.close(inside)
    assert viewer.returncode == 0


@pytest.mark.parametrize(("name", "cause"), [("none", "is not a folder"), ("0", "logger=wandb")])
def test_a_folder_without_wandb_runs_is_refused(sweep, capsys, name, cause):
    assert main(["dashboard", str(sweep / name)]) == 2
    assert cause in capsys.readouterr().err
