"""Markers in rows and in secrets, looked for in all that a logger wrote or a Hub received."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import cogexp
from cogexp.core.config.experiment import defaults
from cogexp.core.config.shipping import PickConfig
from cogexp.core.loggers import Logger
from cogexp.core.loggers.logger import flatten
from cogexp.core.loggers.privacy import HIDDEN, shareable
from cogexp.core.results import FieldScore, Pick, Score, read_result, write_result
from cogexp.core.runs import load_run
from cogexp.report.charts.figure import Chart
from cogexp.report.dashboard import log_run
from cogexp.report.model_card import model_card
from tests.core.loggers.offline import read_runs
from tests.launch.conftest import launch  # noqa: F401 (a fixture)
from tests.report.hub_server import running_hub
from tests.report.made_up import calls, summarize, write_failed, write_run
from tests.report.test_page import with_confidence

ROW, SECRET, PIN = "zqrow", "zqsecret", "73519842"
HOOK = """
class Notify:
    def __init__(self, **arguments):
        if "bad" in arguments["mode"]:
            raise ValueError(f"no login with {arguments}")
"""
MARKED = (
    f"+data.template_kwargs.company={ROW}-company",
    f"callbacks.samples.prompts=[{ROW}-sample]",
    "callbacks.samples.max_new_tokens=2",
    "+callbacks.notify._target_=hook.Notify",
    f"+callbacks.notify.pin={PIN}",
    f"+callbacks.notify.headers.{SECRET}=1",
    f"+callbacks.notify.url='https://example.invalid/{SECRET}'",
    "data.path='${oc.env:ROWS}'",
    "trainer.max_steps=1",
    "gguf_eval.quant=Q8_0",
)


@pytest.fixture
def marked(launch):  # noqa: F811
    (launch.root / "hook.py").write_text(HOOK)
    rows = [
        {"prompt": f"{ROW} {n}", "answer": json.dumps({f"{ROW}_key": f"{ROW}_{n % 2}"})}
        for n in range(30)
    ]
    data = launch.root / f"{SECRET}.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def start(*overrides, **environment):
        places = {f"WANDB_{x}_DIR": str(launch.root / "staged" / x) for x in ("DATA", "CACHE")}
        return launch(*MARKED, *overrides, ROWS=str(data), **places, **environment)

    return start


def written(*folders):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path): path.read_bytes() for path in files}


def holding(marker, files):
    return [name for name, content in files.items() if marker.encode() in name.encode() + content]


def test_a_run_gives_wandb_and_the_hub_no_row_and_no_secret(marked, tmp_path):
    job = f"data.system={ROW}-system", f"+callbacks.notify.mode={SECRET}", "logger=wandb"
    with running_hub() as hub:
        login = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "hf_writer", "HF_HUB_DISABLE_XET": "1"}
        run = marked(*job)
        command = "from cogexp.report.hub import *; push_run(Path('run1'), HubConfig(True, 'm'))"
        push(command, tmp_path, login)
    assert holding(ROW, written(run.folder / "samples"))
    assert f"{ROW}-system" in (run.folder / "README.md").read_text()

    sent = written(run.folder / "wandb", tmp_path / "staged")
    assert [holding(marker, sent) for marker in (ROW, SECRET, PIN)] == [[], [], []]
    [logged] = read_runs(run.folder)
    assert (logged.config["trainer"]["max_steps"], logged.config["data"]["system"]) == (1, HIDDEN)
    assert logged.summary["gguf/eval_loss"] == run.result["quants"][1]["eval_loss"]

    pushed = hub.repos["me/m"]["files"]
    assert [holding(marker, pushed) for marker in (f"{ROW} ", f"{ROW}_", SECRET, PIN)] == [[]] * 4
    # The template is part of the model.
    assert sorted(holding(ROW, pushed)) == ["F16.gguf", "Q8_0.gguf", "chat_template.jinja"]


def push(command, folder, login):
    environment = os.environ | login | {"HF_HUB_OFFLINE": "0"}
    subprocess.run([sys.executable, "-c", command], cwd=folder, env=environment, check=True)


@pytest.mark.parametrize(("logger", "with_examples"), [("mlflow", False), ("wandb", True)])
def test_a_sweep_sends_rows_only_on_request_and_secrets_never(
    marked, tmp_path, logger, with_examples
):
    swept = f"data.system={ROW}-system", f"+callbacks.notify.mode={SECRET}-good,{SECRET}-bad"
    asked = f"logger={logger}", f"logger.upload_examples={with_examples}"
    sweep = marked("-m", *swept, *asked, code=1)
    assert SECRET in read_result(sweep.folder / "1").error

    sent = written(*sweep.folder.rglob("wandb"), tmp_path / "staged", tmp_path / "outputs/mlflow")
    assert holding("comparison", sent) and holding("job 0", sent)
    assert holding(SECRET, sent) == holding(PIN, sent) == []
    for marker in (f"{ROW} ", f"{ROW}_key", f"{ROW}-system", f"{ROW}-sample", f"{ROW}-company"):
        assert bool(holding(marker, sent)) == with_examples, marker


class Listener:
    """A backend that keeps what it is given."""

    def __init__(self):
        self.given, self.values = [], {}

    def summary(self, values):
        self.values |= values

    def __getattr__(self, name):
        return lambda *arguments: self.given.append(arguments)


@pytest.mark.parametrize("with_examples", [False, True])
def test_charts_and_tables_number_the_values_that_they_may_not_show(
    tmp_path, monkeypatch, with_examples
):
    monkeypatch.setattr(Chart, "png", lambda chart: chart.svg().encode())  # so its text is seen
    for job, wrong in enumerate((0, 40)):
        settings = {
            "data.system": f"{ROW} {job}",
            "gguf_eval.judge": f"https://me:{SECRET}@example.invalid/v1?key={SECRET}{job}",
        }
        folder = tmp_path / f"gguf_eval.judge={SECRET}{job}"
        write_run(folder, {"F16": calls(wrong), "Q4_0": calls(wrong + 30)}, settings)
        result = read_result(folder)
        result.task.commonest, result.warnings = ROW, [f"{ROW} {SECRET}"]
        result.quants[0].fields = {ROW: FieldScore(Score(1, 1, 1, 1))}
        write_result(folder, result)
    write_failed(tmp_path / "2", {"data.system": f"{ROW} 2"}, f"{ROW} {SECRET}")
    heard = Listener()
    summarize([tmp_path], tmp_path, PickConfig(), Logger(heard, "", ["examples"] * with_examples))

    sent = repr([heard.given, heard.values])
    assert SECRET not in sent and "judge=hidden 2" in sent
    assert (ROW in sent) == with_examples
    assert (
        heard.values["pick/name"] == f"F16 (system={f'{ROW} 0' if with_examples else 'hidden 1'})"
    )


def test_a_logger_gets_the_curve_of_confidence_and_none_of_the_teachers_doubts(tmp_path):
    heard, folder = Listener(), with_confidence(tmp_path)
    log_run(Logger(heard), folder)
    *_, (curve,), (view,) = heard.given
    assert (curve.points[59][:2], curve.points[-1][:2]) == ((0.6, 59 / 60), (0.96, 75 / 96))
    assert curve.name in view.plots and heard.values["pick/off_topic_caught"] == 0.9
    summarize([folder], folder, PickConfig(), Logger(heard))
    card = model_card("me/m", ["F16.gguf"], load_run(folder))
    assert ROW not in repr([heard.given, heard.values, card]) and "It answers 96.0%" in card


def test_runs_that_only_their_folders_tell_apart_are_logged(tmp_path):
    for name in ("a", f"data.system={ROW}"):
        write_run(tmp_path / name, {"F16": calls(0)}, key=name, untrained=calls(100))
    summarize([tmp_path], tmp_path, PickConfig(), Logger(heard := Listener()))
    name, columns, rows = heard.given[0]
    assert {row[columns.index("run")] for row in rows} == {None, "a", "hidden 1"}


def test_compare_sends_rows_only_if_every_run_allows_it(tmp_path):
    write_run(tmp_path / "new", {"F16": calls(0)}, {"logger.upload_examples": True})
    write_run(tmp_path / "old", {"F16": calls(0)})
    cogexp.compare(tmp_path, logger="wandb")
    [logged] = read_runs(tmp_path)
    assert "comparison" in logged.summary and "report" not in logged.summary


def test_every_default_is_shown():
    assert shareable(defaults()) == flatten(defaults())


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("gguf_eval.judge", "https://me:pw@a.invalid:81/v1?key=k", "https://a.invalid:81/…"),
        ("gguf_eval.judge", "https://me:p/w@a.invalid", HIDDEN),
        ("logger.tracking_uri", "postgresql+psycopg://me:p@w@a.invalid", "postgresql+psycopg://a.invalid"),
        ("gguf_eval.mcp", "server --token t", HIDDEN),
        ("model.name", "${oc.env:MODEL,default}", HIDDEN),
        ("model.anything", ["a", 1], HIDDEN),
        ("data.template_kwargs.api_key", "k", HIDDEN),
        ("optimizer.betas", [0.9, 0.95], [0.9, 0.95]),
        ("trainer.micro_tokens", 512, 512),
    ],
)  # fmt: skip
def test_secrets_stay_even_where_examples_go(key, value, shown):
    assert shareable({key: value}, with_examples=True) == {key: shown}


def with_pick(folder, overrides, pick=True):
    """Validation gives F16 100%, Q8_0 75% and Q4_0 50%. The pick, Q8_0, has 70% on test rows."""
    write_run(folder, {"F16": calls(0), "Q8_0": calls(32), "Q4_0": calls(64)}, overrides)
    result, scores = read_result(folder), {"tool_accuracy": Score(0.7, 0.6, 0.8, 100)}
    if pick:
        result.pick = Pick("gguf/Q8_0.gguf", 145, "tool_accuracy", "Q8_0", scores, "test")
    if overrides.get("shrink.search"):
        for quant, shape in zip(result.quants[1:], ("4x256x512", "2x256x256"), strict=True):
            quant.level, quant.shape = "Q4_0", shape
        result.quants[2].path = ""
    write_result(folder, result)
    log_run(Logger(heard := Listener()), folder)
    return heard.values


@pytest.mark.parametrize(
    ("overrides", "pick", "gguf"),
    [
        ({"gguf_eval.quant": ["Q8_0", "Q4_0"]}, True, (0.7, "test")),
        ({"gguf_eval.quant": ["Q8_0", "Q4_0"]}, False, (0.5, "eval")),
        ({"gguf_eval.quant": "Q4_0"}, True, (0.5, "eval")),
        ({"gguf_eval.quant": "Q4_0", "shrink.search": True}, True, (0.7, "test")),
        ({"shrink.search": True}, False, (None, None)),
    ],
)
def test_the_dashboard_quotes_the_pick(tmp_path, overrides, pick, gguf):
    summary = with_pick(tmp_path, overrides, pick)
    assert (summary.get("gguf/tool_accuracy"), summary.get("gguf/split")) == gguf
    assert summary.get("pick/tool_accuracy") == (0.7 if pick else None)


def test_after_a_search_each_shape_has_its_figures_and_the_card_has_the_picks(tmp_path):
    summary = with_pick(tmp_path, {"shrink.search": True})
    assert [summary[f"{x}_Q4_0/tool_accuracy"] for x in ("4x256x512", "2x256x256")] == [0.75, 0.5]
    card = model_card("me/m", ["Q8_0.gguf"], load_run(tmp_path))
    assert "tool accuracy of 70.0% (60-80) on the test rows." in card
    assert "4x256x512" in card and "2x256x256" not in card


def test_a_sweeps_summary_quotes_the_picks_test_figure(tmp_path):
    levels = {"F16": calls(0), "Q8_0": calls(32), "Q4_0": calls(64)}
    write_run(tmp_path, levels, test=dict.fromkeys(levels, calls(30, 100)))
    summarize([tmp_path], tmp_path, PickConfig(max_mb=150), Logger(heard := Listener()))
    assert (heard.values["pick/tool_accuracy"], heard.values["pick/split"]) == (0.7, "test")
