import json

import pytest
import yaml

from cogexp.core.results import read_metrics, read_result
from tests.core.loggers.offline import read_runs


def jobs(sweep):
    folders = sorted(sweep.folder.glob("[0-9]*"), key=lambda folder: int(folder.name))
    return {folder: read_result(folder) for folder in folders}


def trainings(sweep):
    return sum(not result.train.reused for result in jobs(sweep).values())


def test_the_ready_made_sweep_trains_three_times_and_logs_twelve_runs_and_a_summary(launch):
    sweep = launch("+experiment=sweep", "logger=wandb", "fresh=true")
    assert (len(jobs(sweep)), trainings(sweep)) == (12, 3)
    assert (launch.made("export"), launch.made("quantize")) == (3 + 1, 12)  # and the untrained
    assert sweep.output.count("wandb sync") == 1
    assert (sweep.output.count("rows read"), sweep.output.count("training reused")) == (1, 9)
    assert (sweep.folder / "report.html").is_file()

    logged = read_runs(sweep.folder)
    assert sorted(run.job_type for run in logged) == ["summary"] + ["train"] * 12
    assert len({run.group for run in logged}) == 1
    for folder, result in jobs(sweep).items():
        (run,) = read_runs(folder)
        rate, level = run.config["optimizer"]["lr"], result.quants[1].level
        assert run.name == f"lr={rate},quant={level}"
        losses = [line["train/loss"] for line in read_metrics(folder)[1:]]
        assert [row["train/loss"] for row in run.history if "train/loss" in row] == losses

    wider = launch("-m", "+experiment=instruct", "optimizer.lr=1e-4", "gguf_eval.quant=Q4_0,Q5_0")
    assert (trainings(wider), launch.made("quantize")) == (0, 13)


def test_a_failed_job_is_a_marked_row_and_the_others_finish(launch):
    sweep = launch("-m", "optimizer.lr=1e30,-1,1e-3", "gguf_eval=none", code=1)
    assert [result.status for result in jobs(sweep).values()] == ["failed", "failed", "ok"]
    report = (sweep.folder / "report.html").read_text()
    assert "diverged" in report
    assert "must be above 0" in report
    assert "2 of 3 jobs failed" in sweep.output


@pytest.mark.parametrize(
    "launcher", ["joblib", *(pytest.param(x, marks=pytest.mark.slow) for x in ("ray", "local"))]
)
def test_jobs_side_by_side_share_one_training(launch, launcher):
    # Keep Ray on this machine. Without this file it asks cloud metadata servers where it runs.
    (launch.root / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    local = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    job = f"+launcher={launcher}", "gguf_eval.quant=Q8_0,Q4_0", "fresh=true"
    sweep = launch.command([], *job, HOME=str(launch.root), **local)
    assert [result.quants[1].level for result in jobs(sweep).values()] == ["Q8_0", "Q4_0"]
    assert (trainings(sweep), launch.made("export")) == (1, 2)
    assert (sweep.folder / "report.html").is_file()


def test_optuna_follows_the_picks_metric_on_the_shipped_file(launch):
    job = "hydra.sweeper.n_trials=2", "gguf_eval.quant=Q4_0", "pick.metric=eval_loss"
    sweep = launch("+sweeper=optuna", *job)
    found = yaml.safe_load((sweep.folder / "optimization_results.yaml").read_text())
    assert trainings(sweep) == 2
    assert found["best_value"] == min(job.quants[1].eval_loss for job in jobs(sweep).values())
    assert json.loads((sweep.folder / "comparison.json").read_text())
