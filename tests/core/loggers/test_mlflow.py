"""The real MLflow client, on its local store and against a server that fails."""

import json
from pathlib import Path

import pytest

from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.loggers import open_logger
from cogexp.core.loggers.to_mlflow import import_mlflow
from cogexp.report.dashboard import log_run
from tests.report.made_up import calls, write_run


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def test_the_local_store_holds_all_that_is_logged(tmp_path, capfd):
    folder = write_run(tmp_path / "run", {"F16": calls(0), "Q4_0": calls(32)})
    uploads = {"upload_gguf": True, "upload_examples": True}
    cfg = LoggerConfig("mlflow", experiment="orders", tags={"team": "nlp"}, **uploads)
    config = {"optimizer": {"lr": 1e-4}, "gguf_eval": {"judge": "http://me:secret@localhost"}}
    with open_logger(cfg, folder, config, "first", "group") as logger:
        for step in range(1200):  # more than one request may hold
            logger.metrics({"train/loss": step / 2}, step)
        logger.metrics({"cognitive/memory[0]/norm": 3.0, "cognitive/nan": float("nan")}, 5)
        logger.html("samples", "<b>hi</b>", 5)
        logger.image("charts/heat_map", b"picture")
        log_run(logger, folder)
    with pytest.raises(ValueError, match="ours"), open_logger(cfg, folder, {}, "second"):
        raise ValueError("ours")

    uri = f"sqlite:///{tmp_path}/outputs/mlflow/mlflow.db"
    out, err = capfd.readouterr()
    assert (out, [line.split()[-1] for line in err.splitlines()]) == ("", [uri] * 2)
    client = import_mlflow().MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("orders").experiment_id])
    second, run = runs
    assert (run.info.run_name, run.info.status, second.info.status) == (
        "first",
        "FINISHED",
        "FAILED",
    )
    assert run.data.params == {"optimizer.lr": "0.0001", "gguf_eval.judge": "http://localhost"}
    assert {"team": "nlp", "group": "group", "gguf/level": "Q4_0"}.items() <= run.data.tags.items()
    assert run.data.metrics["gguf/tool_accuracy"] == 0.75
    assert run.data.metrics["cognitive/memory_0_/norm"] == 3
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert sorted((point.step, point.value) for point in history) == [
        (n, n / 2) for n in range(1200)
    ]
    files = Path(run.info.artifact_uri.removeprefix("file://"))
    assert (files / "gguf" / "Q4_0.gguf").read_bytes() == b"GGUF"
    assert (files / "samples" / "step-000005.html").read_text() == "<b>hi</b>"
    assert (files / "charts" / "heat_map.png").read_bytes() == b"picture"
    assert len(json.loads((files / "levels.json").read_text())["data"]) == 2


@pytest.mark.parametrize("answers_at_first", [False, True])
def test_an_outage_is_one_warning(tmp_path, server, monkeypatch, capfd, answers_at_first):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    answers = {
        "get-by-name": {"experiment": {"experiment_id": "1", "name": "cogexp"}},
        "create": {"run": {"info": {"run_id": "a" * 32, "experiment_id": "1"}}},
    }
    asked = []

    def answer(path, body):
        asked.append(path.partition("?")[0].rpartition("/")[2])
        known = answers_at_first and asked[-1] in answers
        return (200, json.dumps(answers[asked[-1]])) if known else (503, "{}")

    server.answer = answer
    uri = server.url.replace("://", "://me:secret@")
    with open_logger(LoggerConfig("mlflow", tracking_uri=uri), tmp_path, {}) as logger:
        logger.metrics({"train/loss": 1.0}, 1)
        logger.summary({"status": "ok"})
        logger.table("levels", ["a"], [[1]])
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith("Warning: mlflow failed") and "secret" not in line
    assert ("update" in asked) == answers_at_first  # it still tried to finish the run


def test_a_deleted_experiment_stops_no_logging_and_tables_carry_their_tag(tmp_path):
    def log():
        with open_logger(LoggerConfig("mlflow"), tmp_path, {}) as logger:
            logger.table("levels", ["a"], [[1]])

    log()
    client = import_mlflow().MlflowClient(f"sqlite:///{tmp_path}/outputs/mlflow/mlflow.db")
    client.delete_experiment(client.get_experiment_by_name("cogexp").experiment_id)
    log()
    (run,) = client.search_runs([client.get_experiment_by_name("cogexp-new").experiment_id])
    tag = json.loads(run.data.tags["mlflow.loggedArtifacts"])
    assert tag == [{"path": "levels.json", "type": "table"}]
