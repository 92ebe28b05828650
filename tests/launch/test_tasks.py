"""From a file of labels or of JSON to a pick, and on to the replies of the picked file."""

import csv
import json
import subprocess
import sys
import time

import pandas as pd
import pytest

import cogexp
from cogexp.cli import main
from cogexp.core.results import read_examples
from tests.launch.conftest import Launcher
from tests.making.export.servers import free_port, serving

LABELS = ("farm", "attack", "move")
ROWS = [{"note": f"the {label} is {n}", "y": label} for label in LABELS for n in range(40)]
JOB = (
    *("data.path=notes.csv", "trainer.max_steps=40", "trainer.global_batch_size=8"),
    *("optimizer.lr=1e-3", "gguf_eval.quant=Q8_0", "gguf_eval.max_examples=null"),
    *("data.eval_fraction=0.4", "gguf_eval.grammar=true", "data.system='Sort \"it\".'"),
)
OWN = """
def score(reply, expected, record):
    assert record["messages"][-1]["content"] == expected
    return {"same": reply == expected, "letters": len(reply) / (expected != "%s")}
"""


@pytest.fixture(scope="module")
def launcher(tmp_path_factory, tiny_llama):
    root = tmp_path_factory.mktemp("tasks")
    pd.DataFrame(ROWS).to_csv(root / "notes.csv", index=False)
    (root / "general.txt").write_text("what is the capital of the country? " * 30)
    return Launcher(root, tiny_llama)


@pytest.fixture(scope="module")
def run(launcher):
    return launcher(*JOB, "gguf_eval.general=general.txt")


def test_labels_end_in_a_pick_by_accuracy_with_its_baseline_and_card(run):
    result = run.result
    assert "Scorers: label, since the answers are 3 labels" in run.output
    size = (run.folder / "gguf/Q8_0.gguf").stat().st_size
    pick = [result["pick"][key] for key in ("path", "bytes", "metric")]
    assert pick == ["gguf/Q8_0.gguf", size, "label_accuracy"]
    scores, before = result["quants"][1]["scores"], result["untrained"]["scores"]
    assert (scores["label_accuracy"]["value"], scores["label_accuracy"]["n"]) == (1, 48)
    assert (before["label_valid"]["value"], before["label_valid_grammar"]["value"]) == (0, 1)
    lines = [x for x in read_examples(run.folder) if (x.level, x.split) == ("F16", "eval")]
    commonest = sum(line.expected == result["task"]["commonest"] for line in lines) / 48
    assert result["task"]["baseline"]["label_accuracy"]["value"] == pytest.approx(commonest)
    assert (
        result["quants"][0]["general"]["eval_loss"] != result["untrained"]["general"]["eval_loss"]
    )
    assert "What Q8_0 forgot" in (run.folder / "report.html").read_text()
    card = (run.folder / "README.md").read_text()
    assert "**Pick: `Q8_0.gguf`**" in card and 'Sort "it".<|im_end|>' in card
    assert str(run.folder.parent.parent) not in card


def test_a_file_is_picked_by_macro_f1(run, launcher):
    by_f1 = launcher(*JOB, "pick.metric=label_macro_f1")
    assert by_f1.result["pick"]["metric"] == "label_macro_f1"
    assert by_f1.result["pick"]["path"] == run.result["pick"]["path"]


def test_llama_server_gives_the_replies_that_were_scored(run, llama_tool, tmp_path):
    port, file = free_port(), run.folder / "gguf/Q8_0.gguf"
    command = [llama_tool("llama-server"), "-m", file, "--port", str(port), "--jinja", "-t", "1"]
    command += ["--grammar-file", file.with_suffix(".gbnf")]
    lines = [x for x in read_examples(run.folder) if (x.level, x.split) == ("Q8_0", "eval")]
    with serving(command, port, "/health", tmp_path / "log") as post:
        for line in lines[::8]:
            body = {"messages": [{"role": "user", "content": line.prompt}], "temperature": 0}
            assert post("/apply-template", body)["prompt"].startswith(
                '<|im_start|>system\nSort "it".'
            )
            assert (
                post("/v1/chat/completions", body)["choices"][0]["message"]["content"] == line.reply
            )


def test_a_scorer_that_raises_loses_no_reply_and_its_repair_generates_none(run, launcher):
    made, own = launcher.made("replies"), "gguf_eval.scorers=[my_task.score,exact]"
    (launcher.root / "my_task.py").write_text(OWN % "move")
    failed = launcher(*JOB, own, code=1)
    assert "notes.csv, row " in failed.result["error"] and "ZeroDivision" in failed.result["error"]
    assert sum(line.reply is not None for line in read_examples(failed.folder)) == 3 * 48
    (launcher.root / "my_task.py").write_text(OWN % "nothing")
    result = launcher(*JOB, own).result
    assert list(result["quants"][0]["scores"]) == [
        "same",
        "letters",
        "exact_match",
        "calibration_error",
    ]
    assert result["pick"]["metric"] == "same"
    assert launcher.made("replies") == made


def test_predict_keeps_the_columns_and_needs_no_answers(run, tmp_path, capsys):
    path, out = tmp_path / "new.csv", tmp_path / "out.csv"
    path.write_text("id;note\n007;the move is 3\n=1+1;the farm is 9\n")
    assert main(["predict", str(run.folder), str(path), "-o", str(out)]) == 0
    assert [row[:3] for row in csv.reader(out.read_text().splitlines())] == [
        ["id", "note", "reply"],
        ["007", "the move is 3", "move"],
        ["'=1+1", "the farm is 9", "farm"],
    ]
    assert main(["predict", str(run.folder), str(path), "--json"]) == 0
    sure = {"confidence": pytest.approx(0.75, abs=0.25)}
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"row": 1, "reply": "move"} | sure,
        {"row": 2, "reply": "farm"} | sure,
    ]
    assert main(["predict", str(run.folder), str(path), "-o", str(path)]) == 2


def test_predict_goes_on_after_a_kill(run, tmp_path):
    path, out, journal = (tmp_path / x for x in ("new.txt", "out.jsonl", "out.jsonl.partial"))
    path.write_text("".join(row["note"] + "\n" for row in ROWS * 8))
    command = [
        sys.executable,
        "-m",
        "cogexp",
        "predict",
        run.folder,
        path,
        "-o",
        out,
        "--threads=1",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        while not (journal.exists() and journal.stat().st_size > 100):
            assert first.poll() is None
            time.sleep(0.002)
        first.kill()
    assert not out.exists()
    with journal.open("a") as file:
        file.write('"cut sh')
    assert "Going on after row" in subprocess.run(command, capture_output=True, text=True).stderr
    assert [json.loads(x)["reply"] for x in out.read_text().splitlines()] == [
        x["y"] for x in ROWS * 8
    ]
    assert sorted(tmp_path.iterdir()) == [path, out]


def test_chat_answers_each_line(run):
    command = [sys.executable, "-m", "cogexp", "chat", run.folder]
    said = subprocess.run(
        command, input="the farm is 3\n/new\nthe move is 3\n", capture_output=True, text=True
    )
    assert (said.returncode, said.stdout) == (0, "farm\nmove\n")


def test_the_tools_are_functions_that_take_rows_in_memory(run):
    assert cogexp.predict(run.folder, pd.DataFrame(ROWS[::40])[["note"]]) == list(LABELS)
    assert cogexp.ask(run.folder, "the attack is 1") == "attack"
    (result,) = cogexp.score(run.folder, data=ROWS[::4], scorers=["label", "text"])
    assert [result.scores[name].value for name in ("label_accuracy", "chrf")] == [1, 1]
    assert cogexp.compare(run.folder)["picks"][0]["file"]["level"] == "Q8_0"
    assert cogexp.preview(ROWS)[0]["messages"][1]["content"] == "farm"
    with pytest.raises(cogexp.CogexpError, match="must be at least 1"):
        cogexp.ask(run.folder, "x", threads=0)


def test_run_takes_a_dataset_and_an_extractor_is_held_to_its_shape(
    tiny_llama, tmp_path, monkeypatch
):
    from datasets import Dataset

    monkeypatch.chdir(tmp_path)
    rows = [
        {
            "prompt": x["note"],
            "completion": json.dumps({"tool": x["y"]} if x["y"] != "move" else {}),
        }
        for x in ROWS
    ]
    job = f"model.name={tiny_llama}", "logger=none", "gguf_eval.quant=[]", "gguf_eval.grammar=true"
    result = cogexp.run(
        *job, "trainer.max_steps=60", "optimizer.lr=1e-3", data=Dataset.from_list(rows)
    )
    assert (result.pick.metric, result["quants"][0]["scores"]["json_match"]["value"]) == (
        "json_match",
        1,
    )
    assert result.untrained.scores["json_valid"].value == 0
    assert "Accuracy by field" in (result.folder / "report.html").read_text()
    assert cogexp.ask(result, "anything else", grammar=True).startswith(('{"tool":', "{}"))
    with pytest.raises(cogexp.CogexpError, match="Did you mean json_match"):
        cogexp.run(*job, "pick.metric=json_mach", data=rows)
