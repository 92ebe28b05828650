"""GRPO, from a file of prompts and a scorer to the replies of the picked file."""

import json
import signal

import pytest

import cogexp
from cogexp.core.errors import ConfigError
from cogexp.core.results import read_metrics
from tests.core.config.test_experiment import load

SCORERS = """
def digits(reply, expected, record):
    assert expected == "" and record["messages"][-2]["role"] == "user"
    return {"digits": sum(map(str.isdigit, reply[:4])) / 4, "long": len(reply) > 4}

def endless(reply, expected, record):
    return float("inf")

def silent(reply, expected, record):
    return None
"""
JOB = "+experiment=grpo", "data.path=prompts.txt", "objective.reward=task.digits"


@pytest.fixture(autouse=True)
def _task(tmp_path):
    (tmp_path / "task.py").write_text(SCORERS)
    (tmp_path / "prompts.txt").write_text("".join(f"Name thing {n}.\n" for n in range(40)))


def test_prompts_alone_are_learnt_from_and_the_files_are_scored_by_the_reward(launch):
    job = *JOB, "trainer.max_steps=20", "optimizer.lr=3e-3", "gguf_eval.quant=Q8_0"
    run = launch(*job, "gguf_eval.method=imatrix")
    result = run.result
    before, after = (x["scores"]["digits"] for x in (result["untrained"], result["quants"][1]))
    assert before["value"] < 0.3 and after["value"] == 1 and before["n"] == after["n"] > 0
    assert result["pick"]["metric"] == "digits"
    assert result["quants"][0]["eval_loss"] is None
    assert cogexp.predict(run.folder, ["Name another."], max_reply_tokens=4)[0][:4].isdigit()

    launch(*job, "gguf_eval=none")
    assert launch.made("train") == 1
    (launch.root / "task.py").write_text(SCORERS.replace("isdigit", "isalpha"))
    launch(*job, "gguf_eval=none")
    assert launch.made("train") == 2


def test_a_built_in_metric_leads_the_scores_and_needs_answers(launch):
    job = "+experiment=grpo", "objective.reward=chrf", "gguf_eval.quant=[]"
    run = launch(*job, "model.lora_rank=4")
    assert list(run.result["quants"][0]["scores"])[:2] == ["chrf", "number_accuracy"]
    assert run.result["task"]["metric"] == "chrf"
    assert "prompts.txt has no answers" in launch(*job, "data.path=prompts.txt", code=1).output


def test_each_row_is_scored_by_the_scorers_that_can(launch):
    asked = [{"role": x, "content": "Hello."} for x in ("user", "assistant")]
    rows = [[*asked, {"role": "user", "content": f"Name thing {n}."}] for n in range(16)]
    rows[::4] = [[*x, {"role": "assistant", "content": f"A {len(x)}"}] for x in rows[::4]]
    for name, part in {"chats.jsonl": rows[:8], "held.jsonl": rows[8:]}.items():
        (launch.root / name).write_text("\n".join(json.dumps({"messages": x}) for x in part))
    (launch.root / "own.py").write_text("def size(reply, expected, record): return len(reply)")
    data = "data.path=chats.jsonl", "data.eval_path=held.jsonl", "gguf_eval.max_examples=8"
    job = "+experiment=grpo", "objective.reward=own.size", "gguf_eval.scorers=[exact]"
    run = launch(*job, *data, "gguf_eval.quant=[]")
    scores = run.result["quants"][0]["scores"]
    assert [scores[name]["n"] for name in ("size", "exact_match")] == [8, 2]
    lines = map(json.loads, (run.folder / "examples.jsonl").read_text().splitlines())
    assert {x["prompt"] for x in lines} == {f"Name thing {n}." for n in range(8, 16)}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("task.endless", "the scorer task.endless gave endless=inf"),
        ("task.silent", "the scorer task.silent gave no reward for"),
    ],
)
def test_a_reward_that_is_no_number_stops_the_run(launch, reward, message):
    run = launch(*JOB, f"objective.reward={reward}", "gguf_eval=none", code=1)
    assert message in " ".join(run.output.split())


def test_a_misspelt_metric_is_refused(launch):
    assert "Did you mean exact_match?" in launch(*JOB, "objective.reward=exact_mach", code=2).output


def test_a_killed_run_ends_with_the_same_weights(launch):
    job = *JOB, "trainer.max_steps=12", "trainer.save_steps=1", "gguf_eval=none"
    unbroken, killed = launch(*job, "store=other"), launch.start(*job)
    killed.wait_for(lambda: len(read_metrics(killed.folder)) > 3)
    killed.process.kill()
    killed.wait(-signal.SIGKILL)
    resumed = launch(*job)
    assert 3 <= resumed.result["train"]["resumed_from_step"] < 12
    first, second, start = (
        (x / "model.safetensors").read_bytes()
        for x in (unbroken.folder / "model", resumed.folder / "model", launch.model)
    )
    assert first == second != start


@pytest.mark.slow
def test_two_processes_sample_the_replies_of_one(launch):
    job = *JOB, "gguf_eval=none", "trainer.global_batch_size=3"
    one = launch(*job, "store=other")
    two = launch.command(
        ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"], *job
    )
    for ours, theirs in zip(read_metrics(one.folder), read_metrics(two.folder), strict=True):
        for name in ("train/reward", "train/entropy", "train/grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["+experiment=grpo"], "needs objective.reward"),
        (["+experiment=smallest", "objective=grpo", JOB[2]], "cannot be shrunk"),
        ([*JOB, "callbacks=early_stopping"], "Early stopping"),
        ([*JOB, "objective.group_size=1"], "at least 2"),
    ],
)
def test_what_cannot_work_is_refused_at_once(arguments, message):
    with pytest.raises(ConfigError, match=message):
        load(*arguments)
