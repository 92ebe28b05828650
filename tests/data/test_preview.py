import json
import subprocess
import sys

import pytest

from cogexp.cli import main
from cogexp.launch.data_options import training_data
from tests.conftest import ROOT
from tests.data.samples import chat

TABLE = "Question;Answer;Notes\nWho?;007;x\nWho?;007;y\nRed?;\x1b[31mé;z\n"


def test_it_shows_the_shape_the_counts_and_examples(save, capsys):
    assert main(["preview", save("a.csv", TABLE)]) == 0
    out, err = capsys.readouterr()
    assert "a.csv: 3 rows read, 1 duplicate" in err
    assert 'instruction from "Question", output from "Answer"; not used: Notes' in err
    assert "a.csv, row 2\nuser       Who?\nassistant  007\n" in out
    assert "\\x1b[31mé" in out
    assert "\x1b" not in out


def test_json_is_a_record_a_line_and_loads_no_heavy_library(save):
    code = (
        "import sys; from cogexp.cli import main; main(sys.argv[1:]); "
        "assert not {'torch', 'transformers', 'datasets'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, "preview", save("a.csv", TABLE), "--json"]
    out = subprocess.run(command, capture_output=True, check=True, cwd=ROOT).stdout
    expected = [chat("Who?", "007"), chat("Who?", "007"), chat("Red?", "\x1b[31mé")]
    assert [json.loads(line) for line in out.splitlines()] == expected


def test_a_late_bad_row_leaves_no_output_that_looks_whole(save, capsys):
    assert main(["preview", save("a.csv", TABLE + ";Because;\n"), "--json"]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert 'row 5: "Question" is empty' in err


@pytest.mark.parametrize("objective", ["sft", "distill"])
@pytest.mark.parametrize("answered", [0, 3])
def test_rows_without_answers_are_shown_and_counted(save, capsys, objective, answered):
    path = save("a.csv", TABLE + "Why?;;\n" if answered else "Question\nWhy?\n")
    assert main(["preview", path, "--json", f"objective={objective}"]) == 0
    out, err = capsys.readouterr()
    *others, last = map(json.loads, out.splitlines())
    assert (len(others), last) == (answered, {"messages": [{"role": "user", "content": "Why?"}]})
    assert "1 row without an answer" in err
    assert ("Warning: Only objective=distill" in err) == (objective == "sft")


def test_a_training_commands_overrides_can_be_pasted(save, capsys):
    pasted = [
        *("+experiment=tools", "model=gpt2", "optimizer.lr=1e-4,3e-4", "+launcher=joblib"),
        *("objective.teacher=a.gguf", "hydra.run.dir=out", "+callbacks.x._target_=not.there"),
        *("data.system=Hi", f"data.path={save('a.csv', TABLE)}"),
    ]
    assert main(["preview", *pasted, "--json"]) == 0
    first = json.loads(capsys.readouterr().out.splitlines()[0])
    assert [turn["content"] for turn in first["messages"]] == ["Hi", "Who?", "007"]
    assert training_data(None, pasted)[0].eval_fraction == 0.2  # as the experiment sets it


def test_the_overrides_that_messages_name_work_here_too(save, capsys):
    path = save("a.csv", "Frage,Lösung\na,b\nc,\n")
    overrides = ["+data.columns.instruction=Frage", "+data.columns.output='lösung'"]
    assert main(["preview", path, "--json", *overrides, "data.skip_bad_rows=true"]) == 0
    assert json.loads(capsys.readouterr().out) == chat("a", "b")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.max_lenght=5", "Did you mean data.max_length?"),
        ("data.max_length=many", "must be a valid integer"),
        ("data.max_length=1", "must be at least 2"),
        ("data.subset=[", "data.subset=["),
        ("b.csv", "quote a glob"),
        ("objective=distil", "Did you mean distill?"),
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
    ],
)
def test_a_wrong_override_gets_one_line(override, message, save, capsys):
    assert main(["preview", save("a.csv", TABLE), override]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_with_a_model_the_trained_tokens_are_marked(save, tokenizer, tmp_path, capsys, monkeypatch):
    tokenizer.save_pretrained(tmp_path / "model")
    command = ["preview", save("a.csv", TABLE), "--model", str(tmp_path / "model")]
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert main(command) == 0
    out = capsys.readouterr().out
    assert "<|im_start|>assistant\n⟦007<|im_end|>⟧" in out
    histogram = out.split("tokens  examples\n")[1].splitlines()
    assert sum(int(line.split()[1]) for line in histogram) == 3

    monkeypatch.setenv("FORCE_COLOR", "1")
    assert main(command) == 0
    out = capsys.readouterr().out
    assert "assistant\n\x1b[32m007<|im_end|>\x1b[0m" in out
    assert "\x1b[31m" not in out

    command[1] = save("b.csv", TABLE + "Why?;;\n")
    assert main([*command, "objective=distill", "--examples", "4"]) == 0
    assert "Why?<|im_end|>\n<|im_start|>assistant\n\x1b[32m(the teacher" in capsys.readouterr().out


def test_an_override_may_hold_what_hydra_would_need_quoted(save, capsys):
    path = save("a.csv", "Question;Réponse (fr)\nQui?;Moi\n")
    assert main(["preview", path, "+data.columns.output=Réponse (fr)", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == chat("Qui?", "Moi")
