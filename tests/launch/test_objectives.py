"""Distillation and DPO, from a data file to the replies of the picked file."""

import json

import pandas as pd
import pytest

import cogexp
from tests.launch.conftest import Launcher
from tests.launch.test_tasks import LABELS, ROWS

JOB = (
    *("trainer.max_steps=40", "trainer.global_batch_size=8", "optimizer.lr=1e-3"),
    *("gguf_eval.quant=[]", "gguf_eval.max_examples=null", "gguf_eval.max_reply_tokens=8"),
)
PROMPTS = [{"note": row["note"]} for row in ROWS[::40]]


@pytest.fixture(scope="module")
def launcher(tmp_path_factory, tiny_llama):
    root = tmp_path_factory.mktemp("objectives")
    pd.DataFrame(ROWS).to_csv(root / "notes.csv", index=False)
    # No row that is labelled has the first label: only the teacher gives it.
    few = [row | {"y": row["y"] if at >= 40 and at % 4 == 0 else ""} for at, row in enumerate(ROWS)]
    pd.DataFrame(few).to_csv(root / "few.csv", index=False)
    return Launcher(root, tiny_llama)


@pytest.fixture(scope="module")
def teacher(launcher):
    return launcher(*JOB, "data.path=notes.csv").folder


def test_a_student_learns_from_unlabelled_rows_and_a_sweep_asks_the_teacher_once(launcher, teacher):
    job = *JOB, "data.path=few.csv", "objective=distill", f"objective.teacher={teacher}"
    run = launcher(*job)
    said = " ".join(run.output.split())
    assert "The teacher answers 100 rows of few.csv" in said
    assert "that none of your rows has, most often 'farm' (" in said
    assert "the first is few.csv, row 2." in said
    assert run.result["quants"][0]["scores"]["label_accuracy"]["n"] == 2
    taught = run.result["teacher"]["scores"]["label_accuracy"]
    assert (taught["value"], taught["n"]) == (1, 2) and "The teacher has 100.0%" in said
    first, *others = cogexp.predict(run.folder, PROMPTS)
    assert first != LABELS[0] and others == list(LABELS[1:])
    launcher(*job, "trainer.max_steps=1", "gguf_eval=none")
    assert (launcher.made("answers"), launcher.made("teacher")) == (1, 1)


def test_of_a_gguf_teacher_the_replies_alone_are_learnt(launcher, teacher):
    (launcher.root / "prompts.txt").write_text("".join(row["note"] + "\n" for row in ROWS))
    before = launcher.made("teacher")
    job = "data.path=prompts.txt", "objective=distill", f"objective.teacher={teacher}/gguf/F16.gguf"
    run = launcher(*JOB, *job)
    assert "scores are against the teacher's" in run.output and launcher.made("teacher") == before
    assert "none of your rows" not in run.output
    assert cogexp.predict(run.folder, PROMPTS) == list(LABELS)


def test_dpo_turns_the_preference_and_is_picked_by_it(launcher, teacher):
    rows = [{"prompt": x["note"], "chosen": "attack", "rejected": x["y"]} for x in ROWS]
    (launcher.root / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = "+experiment=dpo", "data.path=pairs.jsonl", f"model.name={teacher}"
    run = launcher(*JOB, *job, "trainer.max_steps=15")
    before, after = (x["scores"] for x in (run.result["untrained"], run.result["quants"][0]))
    assert [x["preference_accuracy"]["value"] for x in (before, after)] == [0, 1]
    assert run.result["pick"]["metric"] == "preference_accuracy"
    assert run.result["train"]["eval_loss_before"] == pytest.approx(0.6931, abs=1e-3)  # ln 2
    assert "the chosen and the rejected answer are the same" in run.output
    refused = launcher(*JOB, "data.path=notes.csv", "objective=dpo", code=1)
    assert "notes.csv, row " in refused.output and "needs a rejected answer" in refused.output
