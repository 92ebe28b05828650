"""Distillation and DPO, from a data file to the replies of the picked file."""

import json
import re
from dataclasses import replace

import pandas as pd
import pytest

import cogexp
from cogexp.core.config.data import DataConfig
from cogexp.core.config.experiment import Config
from cogexp.core.config.shipping import ShrinkConfig
from cogexp.core.config.training import ModelConfig, ObjectiveConfig
from cogexp.core.results import read_examples
from cogexp.core.store import Store
from cogexp.data.examples import TRAINING
from cogexp.data.framing import request_of
from cogexp.data.prepare import divide
from cogexp.flows.bench import read_inputs
from cogexp.making.teacher import Teacher, teacher_of
from cogexp.runtime.asking import Replying
from tests.launch.conftest import Launcher
from tests.launch.test_tasks import LABELS, ROWS
from tests.making.export.servers import free_port, serving
from tests.making.stand_in import standing_in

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


def write_apart(root):
    """Gives the keys for a tenth of the rows with answers, and the others without."""
    pd.DataFrame(ROWS[::10]).to_csv(root / "tenth.csv", index=False)
    rest = [row["note"] for at, row in enumerate(ROWS) if at % 10]
    pd.DataFrame({"ticket": rest, "Remarks": "checked"}).to_csv(root / "rest.csv", index=False)
    return "data.path=tenth.csv", "data.unlabelled=rest.csv", "objective=distill"


def test_the_rows_of_data_unlabelled_are_answered_and_none_is_held_out(launcher, teacher):
    job = *write_apart(launcher.root), f"objective.teacher={teacher}"
    run = launcher(*JOB, *job, "trainer.max_steps=1", "data.eval_fraction=0.25")
    said = " ".join(run.output.split())
    assert "The teacher answers 108 rows" in said and "training 117 117" in said
    assert {x.prompt for x in read_examples(run.folder)} < {row["note"] for row in ROWS[::10]}


def test_llama_server_teaches(launcher, teacher, llama_tool):
    port, file = free_port(), teacher / "gguf/F16.gguf"
    command = [llama_tool("llama-server"), "-m", file, "--port", str(port), "--jinja", "-t", "1"]
    job = "data.path=prompts.txt", "objective=distill", f"objective.teacher=http://127.0.0.1:{port}"
    (launcher.root / "prompts.txt").write_text("".join(row["note"] + "\n" for row in ROWS))
    with serving([*command, "-n", "8", "-a", "tiny"], port, "/health", launcher.root / "log"):
        run = launcher(*JOB, *job)
    assert "scores are against the teacher's" in run.output
    assert cogexp.predict(run.folder, PROMPTS) == list(LABELS)


def test_a_sweep_asks_a_server_once_and_shows_no_secret_of_its_url(launcher):
    with standing_in(lambda request: request.split()[1].upper()) as server:
        urls = [server.url.replace("//", "//me:hunter2@") + f"?key=sesame{n}" for n in (1, 2)]
        job = *write_apart(launcher.root), "trainer.max_steps=1", "gguf_eval.quant=Q8_0"
        sweep = launcher("-m", *job, f"objective.teacher={','.join(urls)}")
    assert len(server.asked) == len(set(server.asked)) == 108 + 3
    assert "is sent 0 requests to answer 108 rows" in sweep.output
    assert len(list(sweep.folder.glob("*/teacher_rows.jsonl"))) == 2
    files = [x for y in (sweep.folder, launcher.store) for x in y.rglob("*")]
    files = [x for x in files if x.is_file() and ".hydra" not in x.parts]
    leaks = [x for x in (*files, sweep.log) if re.search(b"hunter2|sesame", x.read_bytes())]
    assert leaks == [sweep.folder / "multirun.yaml"]  # Hydra's, as .hydra/ is


def test_a_search_that_prunes_learns_written_rows_and_sends_no_scored_row(tiny_llama, tmp_path):
    def reply(request):
        if "JSON list" not in request:
            return request.split()[1]
        return json.dumps([*(row["note"] for row in ROWS), "the move is new", "the farm is new"])

    rows = [row | {"y": row["y"] if at % 2 else ""} for at, row in enumerate(ROWS)]
    pd.DataFrame(rows).to_csv(path := tmp_path / "half.csv", index=False)
    with standing_in(reply) as server:
        cfg = Config(
            model=ModelConfig(name=str(tiny_llama)),
            data=DataConfig(path=str(path)),
            objective=ObjectiveConfig(teacher=server.url, write_rows=2),
            shrink=ShrinkConfig(search=True),
        )
        teacher = teacher_of(cfg, store := Store(tmp_path / "store"), tmp_path)
        data, sent = read_inputs(cfg, store, teacher=teacher).data, json.dumps(server.bodies)
        # As the search does for its pick, once the held-back rows have done their job.
        whole = replace(cfg, data=replace(cfg.data, eval_fraction=0))
        again = read_inputs(whole, store, False, teacher).data
    scored = list(map(request_of, [*data.eval.records, *data.test.records]))
    assert set(scored) < {row["note"] for row in rows if row["y"]}
    assert not any(re.search(rf"{text}\b", sent) for text in scored)
    assert json.dumps(server.bodies) == sent
    assert len(data.train.records) + len(scored) == len(again.train.records) == 120 + 2
    saved = pd.read_json(tmp_path / "teacher_rows.jsonl", lines=True)
    assert (len(saved), saved.written.sum()) == (60 + 2, 2)


def test_a_reply_past_the_first_limit_is_kept(launcher, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(Replying, "max_tokens", 1)
    store, path = Store(tmp_path), tmp_path / "asked.txt"
    path.write_text("".join(row["note"] + "\n" for row in PROMPTS))
    cfg = Config(
        model=ModelConfig(name="unused"),
        data=DataConfig(path=str(path), eval_fraction=0),
        objective=ObjectiveConfig("distill", str(teacher / "gguf/F16.gguf")),
    )
    rows = divide(cfg.data, store, Teacher(cfg, store).needs(None)).rows[TRAINING].mapped()
    assert [row["messages"][-1]["content"] for row in rows] == list(LABELS)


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
