"""The real MLflow client, on its local store and against a server that fails."""

import json
import threading
from pathlib import Path

import pytest

from cogexp.core.config.publishing import LoggerConfig
from cogexp.core.loggers import open_logger, to_mlflow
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


ANSWERS = {
    "get-by-name": {"experiment": {"experiment_id": "1", "name": "cogexp"}},
    "create": {"run": {"info": {"run_id": "a" * 32, "experiment_id": "1"}}},
}


def request_of(path):
    return path.partition("?")[0].rpartition("/")[2]


@pytest.mark.parametrize("broken", ["get-by-name", "log-batch"])
def test_an_outage_holds_up_no_step_and_loses_no_point(tmp_path, server, monkeypatch, broken):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(to_mlflow, "_SECONDS_BETWEEN_BATCHES", 0.01)
    hangs, trained, steps = threading.Event(), threading.Event(), []

    def answer(path, body):
        if request_of(path) == broken and not hangs.is_set():
            hangs.set()
            steps.append(trained.wait(20))  # it answers only once training has gone on without it
            return 503, "{}"
        steps.extend(int(x["step"]) for x in json.loads(body or "{}").get("metrics", []))
        return 200, json.dumps(ANSWERS.get(request_of(path), {}))

    server.answer = answer
    with open_logger(LoggerConfig("mlflow", tracking_uri=server.url), tmp_path, {}) as logger:
        logger.metrics({"train/loss": 1.0}, 0)
        assert hangs.wait(20)
        for step in range(1, 49):
            logger.metrics({"train/loss": 1.0}, step)
        trained.set()
    assert steps == [True, *range(49)]
    assert not (tmp_path / "outputs").exists()


def test_what_the_server_never_takes_is_kept_in_the_local_store(
    tmp_path, server, monkeypatch, capfd
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    asked = []

    def answer(path, body):
        asked.append(request_of(path))
        return (200, json.dumps(ANSWERS[asked[-1]])) if asked[-1] in ANSWERS else (503, "{}")

    server.answer = answer
    uri = server.url.replace("://", "://me:secret@")
    with open_logger(LoggerConfig("mlflow", tracking_uri=uri), tmp_path, {}) as logger:
        logger.metrics({"train/loss": 1.5}, 1)
        logger.summary({"status": "ok"})
        logger.table("levels", ["a"], [[1]])
    said = capfd.readouterr().err
    assert said.count("Warning") == 1 and "secret" not in said
    assert "update" in asked  # it still tried to finish the run
    client = import_mlflow().MlflowClient(said.split()[-1])
    (run,) = client.search_runs([client.get_experiment_by_name("cogexp").experiment_id])
    assert (run.data.metrics, run.data.tags["status"]) == ({"train/loss": 1.5}, "ok")
    assert [x.path for x in client.list_artifacts(run.info.run_id)] == ["levels.json"]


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
