"""Prediction with a model whose replies are known: which row gets which, and how it is written."""

import csv
import json
import shutil
import subprocess
import sys
from functools import partial

import openpyxl
import pytest
from openpyxl.utils.escape import unescape

import cogexp
from cogexp.api import predictions
from cogexp.api.model import find_model
from cogexp.cli import main
from cogexp.core.config.shipping import PickConfig
from cogexp.core.files import write_csv
from cogexp.core.results import ExampleResult, Pick, read_result, write_examples, write_result
from tests.evaluate.conftest import pupil  # noqa: F401 (a fixture)
from tests.evaluate.pupil import CHATS, TOOLS, write_lines
from tests.launch.conftest import launch  # noqa: F401 (a fixture)
from tests.report.made_up import calls, summarize, write_config, write_run

REPLIES = {"go 7": '<call>{"name": "move", "args": {"x": 7}}</call>', "hello": "What is the order?"}
CELLS = [
    ["id", "message", "phone", "note", "column 5"],
    ["007", "hello", "+44 20 7946 0958", "=SUM(A1:A2)", "#N/A"],
    ["8", "  go 7  ", "-1,200.50", "e\u0301cole \u202bRTL\u202c \x1b[31m", "_x0041_"],
    ["9", "", "-5%", "a\r\nb\tc", ""],
]


def place(file, folder, level="F16"):
    shutil.copyfile(file, folder / "gguf" / f"{level}.gguf")


@pytest.fixture
def run(pupil, tmp_path):  # noqa: F811
    """Its template has no default tools, as after 0.2.0, and it was started in another folder."""
    folder = write_run(tmp_path / "run", {"F16": calls(0)}, {"data.tools": "tools.json"})
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    (folder / ".hydra" / "hydra.yaml").write_text(f"hydra: {{runtime: {{cwd: {tmp_path}}}}}")
    place(pupil.f16.path, folder)
    result = read_result(folder)
    result.pick = Pick("gguf/F16.gguf", 1, "tool_accuracy")
    result.task.columns = {"instruction": "message"}
    write_result(folder, result)
    return folder


def test_a_run_is_asked_with_its_tools_and_in_its_column(run, pupil, tmp_path):  # noqa: F811
    rows = [{"question": "farm", "message": text} for text in REPLIES]
    assert cogexp.predict(run, rows) == list(REPLIES.values())
    assert cogexp.predict(run / "gguf/F16.gguf", rows) == list(REPLIES.values())
    assert cogexp.predict(pupil.f16.path, list(REPLIES), max_reply_tokens=30) != [*REPLIES.values()]
    assert cogexp.ask(run, "go 7") == REPLIES["go 7"]
    (tmp_path / "tools.json").unlink()
    with pytest.raises(cogexp.CogexpError, match=r"Pass data\.tools=FILE"):
        cogexp.predict(run, rows)


def test_a_real_run_keeps_the_column_that_it_guessed_and_its_tools(launch, capsys):  # noqa: F811
    rows = [{"note": f"the farm is number {n}", "y": "ab"[n % 2]} for n in range(30)]
    tools, data = launch.root / "tools.json", write_lines(launch.root / "notes.jsonl", rows)
    tools.write_text(json.dumps(TOOLS))
    job = f"data.path={data}", "data.tools=tools.json", "gguf_eval.quant=[]", "trainer.max_steps=0"
    file = launch(*job).folder / "gguf/F16.gguf"
    tools.unlink()  # they are in the template now
    cogexp.predict(file, [{"question": "who asks", "note": "the farm"}], max_reply_tokens=1)
    assert 'instruction from "note"; not used: question' in capsys.readouterr().err
    cogexp.score(
        file, data=[row | {"question": "who asks"} for row in rows[:6]], max_reply_tokens=1
    )
    assert 'instruction from "note", output from "y"' in capsys.readouterr().err


def test_replies_get_room_for_answers_as_long_as_the_runs(run):
    assert find_model(run).reply_tokens == 512
    write_examples(run, [ExampleResult("F16", "0", expected="é" * 400)])
    assert find_model(run).reply_tokens == 800


def test_a_run_of_0_2_0_has_the_columns_that_its_config_names(run):
    result = read_result(run)
    result.task.columns = {}
    write_result(run, result)
    shutil.rmtree(run / ".hydra")
    write_config(run, {"data.columns": {"question": "Frage", "answer": "y", "input": ""}})
    assert find_model(run).columns == {"instruction": "Frage", "input": ""}


def test_every_row_keeps_its_place(run, capsys):
    rows = ["", "go 7", " ", None, 5, "x " * 5000, "hello", ""]
    replies = cogexp.predict(run, rows, "data.skip_bad_rows=true")
    assert replies == [None, REPLIES["go 7"], None, None, None, None, REPLIES["hello"], None]
    assert "Warning: 1 of 8 rows got no reply (first: row 6" in capsys.readouterr().err
    assert (cogexp.predict(run, []), cogexp.predict(run, [""])) == ([], [None])


def test_rows_keep_their_order_over_several_cores(run):
    asked = ["go 7" if n % 97 == 0 else "hello" for n in range(2100)]
    assert cogexp.predict(run, asked, threads=3) == [REPLIES[x] for x in asked]


def test_the_command_exits_with_1_for_a_row_that_is_too_long(run, tmp_path, capsys):
    path = write_lines(tmp_path / "in.jsonl", ["x " * 5000, "hello"])
    assert main(["predict", str(run), str(path), "--json"]) == 1
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(line["row"], line["reply"]) for line in lines] == [(1, None), (2, REPLIES["hello"])]


def test_the_input_may_be_sorted_and_added_to_meanwhile(run, tmp_path, monkeypatch):
    path, out = write_lines(tmp_path / "in.jsonl", list(REPLIES)), tmp_path / "out.jsonl"
    call = predictions.Child.call

    def while_the_user_edits(*arguments, **options):
        write_lines(path, ["hello", "go 7"])
        call(*arguments, **options)
        write_lines(path, ["both", "hello", "go 7"])

    monkeypatch.setattr(predictions.Child, "call", while_the_user_edits)
    cogexp.predict(run, path, out=out)
    rows = map(json.loads, out.read_text().splitlines())
    assert [tuple(row.values())[:2] for row in rows] == list(REPLIES.items())


def read_back(out):
    if out.suffix == ".xlsx":
        rows = list(openpyxl.load_workbook(out).active)
        assert {cell.data_type for row in rows for cell in row[:-1] if cell.value} == {"s"}
        return [
            [unescape(x) if isinstance(x := cell.value or "", str) else x for cell in row]
            for row in rows
        ]
    with out.open(encoding="utf-8", newline="") as file:
        if out.suffix == ".csv":
            return list(csv.reader(file))
        rows = list(map(json.loads, file))
    return [list(rows[0]), *([cell or "" for cell in row.values()] for row in rows)]


@pytest.mark.parametrize("kind", ["jsonl", "xlsx", "csv"])
def test_cells_come_out_as_they_went_in(run, tmp_path, capsys, kind):
    path, out = tmp_path / "in.csv", tmp_path / f"out.{kind}"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([[*CELLS[0][:4], ""], *CELLS[1:]])
    assert main(["predict", str(run), str(path), "-o", str(out)]) == 0
    written, expected = read_back(out), [list(row) for row in CELLS]
    if kind == "csv":
        expected[1][3] = "'=SUM(A1:A2)"
    assert [row[:-2] for row in written] == expected
    assert [written[at][-2] for at in (0, 1, 3)] == ["reply", REPLIES["hello"], ""]
    name, confidence, _, none = (row[-1] for row in written)
    assert (name, none, isinstance(confidence, float)) == ("confidence", "", kind != "csv")
    assert float(confidence) == pytest.approx(cogexp.ask(run, "hello").confidence, rel=0.01)
    assert ("1 cell that a spreadsheet could run" in capsys.readouterr().err) == (kind == "csv")


def test_a_cell_that_no_sheet_holds_is_refused_before_any_reply(run, tmp_path):
    with pytest.raises(cogexp.CogexpError, match="cannot hold row 2"):
        cogexp.predict(run, [{"message": "hello", "log": "x" * 40_000}], out=tmp_path / "o.xlsx")
    assert not list(tmp_path.glob("o.*"))


def test_only_what_could_run_is_marked_in_a_csv(tmp_path):
    running = ["=1", "\t=A1", "+A1", "-2+3", "@SUM(A1)", "-cmd|' /c x'!A0", "-SUM(1)", "＝1", "-E5"]
    numbers = ["-", "-3", "-1e5", "-12,50 €", "-$4", "-7 EUR", "+1 (555) 010-0100 ext. 12", "a=b"]
    assert write_csv(tmp_path / "a.csv", [running, numbers]) == len(running)
    assert read_back(tmp_path / "a.csv") == [[f"'{cell}" for cell in running], numbers]


@pytest.fixture
def sweep(pupil, tmp_path):  # noqa: F811
    """Ranked with the defaults, job 1's Q4_0 is the pick."""
    for job, wrong in enumerate((60, 0)):
        levels = {"F16": calls(wrong), "Q4_0": calls(wrong)}
        folder = write_run(tmp_path / "sweep" / str(job), levels, {"optimizer.lr": job + 1.0})
        for level in levels:
            place(pupil.f16.path, folder, level)
    return tmp_path / "sweep"


def test_a_sweep_gives_the_pick_that_it_stored_even_as_a_copy(sweep, tmp_path):
    assert find_model(sweep).path == sweep / "1/gguf/Q4_0.gguf"  # it has stored none yet
    summarize([sweep], sweep, PickConfig())
    stored = sweep / "comparison.json"
    stored.write_text(stored.read_text().replace("1/gguf/Q4_0", "0/gguf/F16"))
    copy = shutil.copytree(sweep, tmp_path / "copy")
    assert [find_model(x).path for x in (sweep, copy)] == [
        x / "0/gguf/F16.gguf" for x in (sweep, copy)
    ]


def test_a_run_gives_the_pick_that_it_stored_and_only_0_1_0s_is_ranked(sweep):
    run = sweep / "1"
    with pytest.raises(cogexp.CogexpError, match="has no pick"):
        find_model(run)
    stored = json.loads((run / "result.json").read_text())
    stored["pick"] = {"path": "gguf/F16.gguf", "bytes": 1, "metric": "tool_accuracy"}
    (run / "result.json").write_text(json.dumps(stored))
    assert find_model(run).path.name == "F16.gguf"
    del stored["pick"]
    (run / "result.json").write_text(json.dumps(stored))
    assert find_model(run).path.name == "Q4_0.gguf"


def test_scorers_may_be_lambdas_and_partials(pupil):  # noqa: F811
    def has(word, reply, expected, record):
        return {"moves": word in reply}

    scorers = [lambda reply, expected, record: {"asks": "?" in reply}, partial(has, "move")]
    (result,) = cogexp.score(pupil.f16.path, data=[CHATS[0], *CHATS[2:4]], scorers=scorers)
    assert [result.scores[x].value for x in ("asks", "moves")] == pytest.approx([1 / 3, 2 / 3])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: cogexp.predict("a.gguf", ["a"], temprature=1), "Did you mean temperature"),
        (lambda: cogexp.predict("a.gguf", ["a"], gpu_layers=-1), "must be auto"),
        (lambda: cogexp.score("a.gguf", top_p=2), "must be at most 1"),
        (lambda: cogexp.diagnose("a.gguf", timeout=0), "must be above 0"),
        (lambda: cogexp.compare(".", logger="wand"), "Did you mean wandb"),
    ],
)
def test_a_wrong_keyword_is_refused(call, words):
    with pytest.raises(cogexp.CogexpError, match=words):
        call()


def test_the_functions_load_neither_the_commands_nor_torch(run):
    code = (
        "import sys, cogexp; cogexp.predict(sys.argv[1], ['hello']); "
        "assert not {'cogexp.cli', 'torch', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, run], check=True)
