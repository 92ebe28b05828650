import json

import pytest

from cogexp.cli import main
from tests.report.made_up import calls, write_run

LEVELS = {"F16": calls(0), "Q8_0": calls(0), "Q4_0": calls(20)}


def pick_of(capsys, *arguments):
    assert main(["compare", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["picks"][0]


def test_it_prints_the_table_and_writes_beside_the_runs(tmp_path, capsys):
    write_run(tmp_path / "0", LEVELS)
    assert main(["compare", str(tmp_path)]) == 0
    assert f"File to ship: {tmp_path}/0/gguf/Q8_0.gguf" in capsys.readouterr().out
    written = {path.name for path in tmp_path.iterdir() if path.is_file()}
    assert written == {"report.html", "results.csv", "examples.csv", "comparison.json"}


def test_the_runs_own_tolerance_holds_unless_an_option_replaces_it(tmp_path, capsys):
    write_run(tmp_path, LEVELS, {"pick.accuracy_tolerance": 0.4})
    assert pick_of(capsys, tmp_path)["file"]["level"] == "Q4_0"
    assert pick_of(capsys, tmp_path, "--accuracy-tolerance", 0.05)["file"]["level"] == "Q8_0"


def test_several_folders_get_a_report_of_their_own(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (0, 1):
        write_run(tmp_path / str(seed), LEVELS, {"seed": seed})
    assert pick_of(capsys, "0", "1")["file"]["path"] == str(tmp_path / "0/gguf/Q8_0.gguf")
    assert len(list(tmp_path.glob("outputs/compare/*/report.html"))) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing"], "does not exist"),
        (["empty"], "no run in"),
        (["run/result.json"], "not a folder"),
        (["run", "--max-mb", "0"], "must be above 0"),
        (["run", "--loss-tolerance", "nan"], "must be a finite number"),
    ],
)
def test_a_wrong_call_gets_one_line(tmp_path, capsys, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_run(tmp_path / "run", LEVELS)
    assert main(["compare", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line
