"""The real wandb client, with its offline runs read back."""

import glob
import json
import os
import shlex
import subprocess
import sys
import threading
from itertools import count

import pytest

from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.config.shipping import PickConfig
from cogexp.core.loggers import open_logger
from cogexp.core.loggers.to_wandb import sync_hint
from cogexp.core.results import read_metrics
from cogexp.report.dashboard import log_run
from tests.core.loggers.offline import read_runs
from tests.report.made_up import (
    calls,
    summarize,
    usual_scores,
    write_failed,
    write_run,
    write_sweep,
)

JOBS = """
import sys, psutil
from pathlib import Path
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.loggers import open_logger, to_wandb

if "impatient" in sys.argv:
    to_wandb._START_SECONDS = 2
for job in "01":
    with open_logger(LoggerConfig(offline="offline" in sys.argv), Path(job), {}) as logger:
        if job == "0" and "crash" in sys.argv:
            for child in psutil.Process().children():
                child.kill()
        logger.metrics({"train/loss": 0.5}, 1)
"""


@pytest.fixture(autouse=True)
def staging(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "staging"))


def test_all_that_is_logged_is_read_back(tmp_path, capsys):
    folder = tmp_path / "my run"
    cfg = LoggerConfig(project="p", tags={"team": "nlp"}, upload_examples=True)
    with open_logger(cfg, folder, {"optimizer": {"lr": 1e-4}}, "name", "group") as logger:
        logger.metrics({"train/loss": 2.5, "eval/loss": None}, 2)
        logger.html("samples", "<b>hi</b>", 2)
        logger.table("levels", ["level", "loss"], [["F16", 0.5], ["Q2_K", float("nan")]])
        logger.metrics({"train/loss": 3.5}, 1)  # wandb's own step would drop this one
        logger.summary({"parameters": 7, "unknown": None})
    [run] = read_runs(folder)
    assert (run.name, run.group, run.project, run.tags) == ("name", "group", "p", ["team:nlp"])
    assert (run.config, run.exit_code) == ({"optimizer": {"lr": 1e-4}}, 0)
    assert run.curve("train/loss") == [(2, 2.5), (1, 3.5)]
    assert run.media("samples").read_text() == "<b>hi</b>"
    assert run.table("levels") == [{"level": "F16", "loss": 0.5}, {"level": "Q2_K", "loss": None}]
    assert run.summary["parameters"] == 7
    assert not {"unknown", "eval/loss"} & set(run.summary)
    line, last = capsys.readouterr().err.splitlines()
    assert synced_by(line) == [str(run.folder)]
    assert shlex.split(last)[-2:] == ["dashboard", str(folder)]


def synced_by(line):
    patterns = shlex.split(line.partition(" sync ")[2])
    return sorted(path for pattern in patterns for path in glob.glob(pattern))  # noqa: PTH207


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_run_is_finished_as_failed_when_its_block_raises(tmp_path, error):
    with pytest.raises(error), open_logger(LoggerConfig(), tmp_path, {}):
        raise error
    assert [run.exit_code for run in read_runs(tmp_path)] == [1]


@pytest.mark.parametrize("asked", [False, True])
def test_files_are_uploaded_only_on_request(tmp_path, asked):
    folder = write_run(tmp_path / "run", {"F16": calls(0), "Q4_0": calls(1)})
    (tmp_path / "step 5").mkdir()
    (tmp_path / "step 5" / "weights").write_text("w")
    cfg = LoggerConfig(upload_checkpoints=asked, upload_gguf=asked)
    with open_logger(cfg, folder, {}) as logger:
        logger.upload("checkpoint", "step 5", tmp_path / "step 5")
        log_run(logger, folder)
    [run] = read_runs(folder)
    uploaded = sorted(item for item in run.artifacts.values() if item[0] != "run_table")
    expected = [("checkpoint", ["weights"]), ("gguf", ["F16.gguf"]), ("gguf", ["Q4_0.gguf"])]
    assert uploaded == (expected if asked else [])


def test_a_failed_run_says_where_the_cause_is(tmp_path):
    with open_logger(LoggerConfig(), tmp_path, {}) as logger:
        log_run(logger, write_failed(tmp_path, {}, "No such model."))
    [run] = read_runs(tmp_path)
    assert (run.exit_code, run.summary["error"]) == (1, "The cause is in the run's result.json.")


def test_a_sweep_is_twelve_runs_and_a_summary_with_one_sync_line(tmp_path, capsys):
    sweep = write_sweep(tmp_path / "sweep", usual_scores(), untrained=calls(120))
    cfg = LoggerConfig(upload_examples=True)
    for job in range(12):
        folder = sweep / str(job)
        with open_logger(cfg, folder, {}, str(job), "g", announce=False) as logger:
            logger.metrics({"train/loss": job}, 1)
            log_run(logger, folder)
    with open_logger(cfg, sweep, {}, "summary", "g", "summary") as logger:
        summarize([sweep], sweep, PickConfig(), logger)

    runs = {run.name: run for run in read_runs(sweep)}
    line, _ = capsys.readouterr().err.splitlines()
    assert synced_by(line) == sorted(str(run.folder) for run in runs.values())
    summary = runs.pop("summary")
    assert [runs[str(job)].curve("train/loss") for job in range(12)] == [
        [(1, n)] for n in range(12)
    ]
    job = runs["5"]
    assert (job.summary["gguf/level"], job.summary["gguf/size_mb"]) == ("Q4_K_M", 105)
    assert job.summary["gguf/tool_accuracy"] == job.summary["Q4_K_M/tool_accuracy"] == 124 / 128
    assert (job.summary["untrained/tool_accuracy"], job.summary["parameters"]) == (
        8 / 128,
        134515008,
    )
    assert [row["level"] for row in job.table("levels")] == ["untrained", "F16", "Q4_K_M"]
    assert [row["correct"] for row in job.table("replies")[:3]] == [False, True, False]

    assert (summary.job_type, summary.curve("train/loss")) == ("summary", [])
    assert summary.summary["pick/name"] == "Q4_K_M (lr=1e-4)"
    assert summary.notes.startswith("Pick: Q4_K_M (lr=1e-4), 105.0 MB, tool accuracy 96.9%")
    assert len(summary.table("comparison")) == 16
    points = [tuple(row.values()) for row in summary.table("plots/quality_and_size_table")]
    best = {size: value * 128 for size, value, name in points if not name.startswith("pick")}
    assert best == {88: 78, 92: 98, 105: 124, 145: 125, 271: 125}
    assert {(x[0], x[2]) for x in points[-2:]} == {(105, "pick: Q4_K_M (lr=1e-4)")}
    assert len(summary.table("plots/every_file_table")) == 15
    curves = summary.table("plots/loss_curves_table")
    assert {row["settings"] for row in curves} == {"lr=3e-5", "lr=1e-4", "lr=3e-4"}
    assert not any(key.startswith("plots/") for key in job.summary)  # one pick for each sweep
    for chart in ("heat_map", "quality_and_size", "loss_curves"):
        assert summary.media(f"charts/{chart}").read_bytes().startswith(b"\x89PNG")
    assert "Q4_K_M (lr=1e-4)" in summary.media("report").read_text()


def python(folder, server, *arguments, **variables):
    """In a new process, since wandb reads its environment once, with a home that has no login."""
    theirs = ("WANDB", "NETRC", "XDG")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(theirs)}
    own = {"HOME": str(folder), "WANDB_BASE_URL": server.url, "WANDB_ERROR_REPORTING": "false"}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env={**kept, **own, "WANDB_SILENT": "true", **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr.splitlines()


def two_jobs(folder, server, *arguments, **variables):
    return python(folder, server, "-c", JOBS, *arguments, **variables)


def accept_runs(server):
    """Makes the server a stand-in for wandb's. Returns the list that its metrics go into."""
    history = []

    def answer(path, body):
        asked = json.loads(body or "{}")
        query, data = asked.get("query", ""), {}
        if "upsertBucket" in query:
            project = {"name": "cogexp", "entity": {"name": "me"}}
            run = {"id": "1", "name": asked["variables"].get("name") or "", "project": project}
            data = {"upsertBucket": {"inserted": True, "bucket": run}}
        elif "createRunFiles" in query:
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        elif "query ArtifactType" in query:
            data = {"project": None}
        elif "createArtifact(" in query:
            artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {}}
            data = {"createArtifact": {"artifact": artifact}}
        elif "viewer" in query:
            data = {"viewer": {"id": "1", "entity": "me", "username": "me"}}
        lines = asked.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        history.extend(map(json.loads, lines))
        return 200, json.dumps({"data": data})

    server.answer = answer
    return history


def test_a_logged_in_user_goes_online_without_the_command_line(tmp_path, server):
    history, accept, bodies = accept_runs(server), server.answer, []
    server.answer = lambda path, body: bodies.append(body) or accept(path, body)
    lines = two_jobs(tmp_path, server, "zqsecret", WANDB_API_KEY="a" * 40)
    bodies += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"zqsecret" in body for body in bodies)
    assert [line.rpartition("/")[0] for line in lines] == [
        f"wandb: {server.url}/me/cogexp/runs"
    ] * 2
    assert [(row["step"], row["train/loss"]) for row in history] == [(1, 0.5)] * 2


def test_the_printed_command_uploads_the_offline_runs(tmp_path, server):
    for job in (0, 1):
        with open_logger(LoggerConfig(), tmp_path / str(job), {}) as logger:
            logger.metrics({"train/loss": job}, 1)
    history = accept_runs(server)
    runs = synced_by(sync_hint(tmp_path))
    python(tmp_path, server, "-m", "wandb", "sync", *runs, WANDB_API_KEY="a" * 40)
    assert sorted(row["train/loss"] for row in history) == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "variables"), [([], {}), (["offline"], {"WANDB_API_KEY": "a" * 40})]
)
def test_without_a_login_or_on_request_it_stays_offline(tmp_path, server, arguments, variables):
    asked = []
    server.answer = lambda path, body: asked.append(path) or (503, "{}")
    lines = two_jobs(tmp_path, server, *arguments, **variables)
    assert [line.partition(" sync ")[2] for line in lines[::2]] == [
        f"{job}/wandb/offline-run-*" for job in "01"
    ]
    assert asked == []


@pytest.mark.parametrize("status", [401, 503])
def test_a_server_that_fails_gives_one_warning_and_offline_runs(tmp_path, server, status):
    server.answer = lambda path, body: (status, "{}")
    lines = two_jobs(tmp_path, server, "impatient", WANDB_API_KEY="a" * 40)
    assert [line.split()[0] for line in lines] == ["Warning:", "wandb", "To", "wandb", "To"]
    assert [run.curve("train/loss") for run in read_runs(tmp_path)] == [[(1, 0.5)]] * 2


OUTAGE = """
import json, sys
from pathlib import Path
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.loggers import open_logger, to_wandb

to_wandb._FINISH_SECONDS = int(sys.argv[1])
with open_logger(LoggerConfig(), Path("0"), {}, announce=False) as logger:
    for line in map(json.loads, Path("0/metrics.jsonl").read_text().splitlines()):
        logger.metrics(line, line["step"])
        if line["step"] == 5:
            logger.headline("a request that wandb retries before it goes on to later points")
with open_logger(LoggerConfig(), Path(), {}):
    pass
"""


@pytest.mark.parametrize(
    ("status", "failures", "broken"),
    [(503, 1, b"train/loss"), (503, 999, b"wandb retries"), (404, 999, b"train/loss")],
)
def test_after_an_outage_the_run_has_every_point(tmp_path, server, status, failures, broken):
    lines = read_metrics(write_run(tmp_path / "0", {"F16": calls(0)}))
    history, accept, asked = accept_runs(server), server.answer, count()

    def answer(path, body):
        is_down = broken in body and next(asked) < failures
        return (status, "{}") if is_down else accept(path, body)

    server.answer, passes = answer, failures == 1
    seconds = "2" if status == 503 and not passes else "120"
    said = python(tmp_path, server, "-c", OUTAGE, seconds, WANDB_API_KEY="a" * 40)
    commands = [line.partition(" sync ")[2] for line in said if " sync " in line]
    assert (len(commands), len(history) == len(lines)) == (not passes, passes), said
    server.answer = accept
    for words in map(shlex.split, commands):
        history.clear()  # a sync sends the whole run
        words = [str(x) for word in words for x in list(tmp_path.glob(word)) or [word]]
        python(tmp_path, server, "-m", "wandb", "sync", *words, WANDB_API_KEY="a" * 40)
    assert [{key: x for key, x in row.items() if key[0] != "_"} for row in history] == lines


TABLE = """
import os, urllib.request
from pathlib import Path
from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.loggers import open_logger

with open_logger(LoggerConfig(), Path(), {}) as logger:
    logger.table("checkpoints", ["step"], [[1]])
    urllib.request.urlopen(os.environ["WANDB_BASE_URL"] + "/next-step")
"""


def test_a_table_holds_up_no_step_while_the_server_hangs(tmp_path, server):
    history, accept, stepped, waits = accept_runs(server), server.answer, threading.Event(), []

    def answer(path, body):
        if path == "/next-step":
            stepped.set()
        elif b"query ArtifactType" in body:
            waits.append(stepped.wait(10))
            return 404, "{}"
        return accept(path, body)

    server.answer = answer
    python(tmp_path, server, "-c", TABLE, WANDB_API_KEY="a" * 40)
    assert waits == [True]
    assert [row["checkpoints"]["nrows"] for row in history] == [1]


def test_the_next_job_is_logged_after_wandbs_own_process_dies(tmp_path, server):
    lines = two_jobs(tmp_path, server, "crash")
    assert [line.split()[0] for line in lines] == ["Warning:", *["wandb", "To"] * 2], lines
    assert [run.curve("train/loss") for run in read_runs(tmp_path / "1")] == [[(1, 0.5)]]
