"""Which rows and columns a comparison has, and how the terminal shows them."""

import pytest

from cogexp.core.config.shipping import PickConfig, QuantizingConfig
from cogexp.core.results import RunResult, read_result, write_result
from cogexp.core.runs import load_runs
from cogexp.flows.comparing import compare
from cogexp.launch.next_command import tuning_hint
from cogexp.report.comparison import as_json
from cogexp.report.terminal import comparison_text, levels_table
from cogexp.select.rows import show
from tests.report.made_up import (
    calls,
    usual_scores,
    write_config,
    write_failed,
    write_run,
    write_sweep,
)

TWO = {"F16": calls(0), "Q4_0": calls(1)}


def compared(*folders):
    return compare(load_runs(folders), PickConfig())


def test_jobs_that_share_a_training_show_its_reference_once(tmp_path):
    write_sweep(tmp_path, usual_scores(), untrained=calls(120))
    comparison = compared(tmp_path, tmp_path / "3")
    assert (len(comparison.runs), comparison.keys) == (12, ["optimizer.lr"])
    levels = ["F16", "Q8_0", "Q4_K_M", "Q4_0", "Q2_K"]
    assert [row.level for row in comparison.rows] == ["untrained", *levels * 3]
    assert [row.settings["optimizer.lr"] for row in comparison.rows[1::5]] == [3e-5, 1e-4, 3e-4]


def test_keys_that_only_steer_the_work_are_not_columns(tmp_path):
    for n in (0, 1):
        steering = {"store": f"s{n}", "fresh": bool(n), "logger.name": str(n), "pick.max_mb": 9 + n}
        write_run(tmp_path / str(n), TWO, {"trainer.epochs": n + 1, **steering})
    assert compared(tmp_path).keys == ["trainer.epochs"]


def test_a_choice_of_group_stands_for_its_keys(tmp_path):
    for name, decay in [("adamw", 0.1), ("sgd", 0.0)]:
        write_run(tmp_path / name, TWO, {"optimizer": name}, defaults={"optimizer.decay": decay})
    assert [row.name for row in compared(tmp_path).rows[::2]] == [
        "F16 (optimizer=adamw)",
        "F16 (optimizer=sgd)",
    ]


def test_a_key_changed_in_a_config_file_is_a_column_too(tmp_path):
    for length in (64, 128):
        write_run(
            tmp_path / str(length), TWO, defaults={"data.max_length": length}, key=str(length)
        )
    assert compared(tmp_path).keys == ["data.max_length"]


def test_models_with_the_same_settings_are_told_apart_by_folder(tmp_path):
    write_run(tmp_path / "monday", TWO, key="before the data was edited")
    write_run(tmp_path / "friday", TWO, key="after")
    assert {row.settings["run"] for row in compared(tmp_path).rows} == {"monday", "friday"}


def test_methods_and_calibrations_are_different_files_of_one_model(tmp_path):
    for n, (method, text) in enumerate([("plain", "a"), ("imatrix", "a"), ("imatrix", "b")]):
        write_run(
            tmp_path / str(n), TWO, {"gguf_eval.method": method, "gguf_eval.calibration": text}
        )
    assert [row.name for row in compared(tmp_path).rows] == [
        "F16",
        "Q4_0 (calibration=a)",
        "Q4_0 imatrix (calibration=a)",
        "Q4_0 imatrix (calibration=b)",
    ]


def test_seeds_are_shown_as_mean_and_spread(tmp_path):
    for seed, wrong in enumerate([10, 20, 30]):
        write_run(tmp_path / str(seed), {"F16": calls(wrong, 100)}, {"seed": seed})
    comparison = compared(tmp_path)
    [group] = as_json(comparison)["seeds"]
    assert group["tool_accuracy"] == pytest.approx({"mean": 0.8, "stdev": 0.1})
    assert "80.0% ± 10.0%" in comparison_text(comparison)


def test_jobs_without_a_result_are_marked_rows_and_hide_no_other(tmp_path):
    write_run(tmp_path / "0", TWO, {"optimizer.lr": 1e-4})
    write_failed(tmp_path / "1", {"optimizer.lr": 0.1}, "The loss is \x1b[31mnot finite.")
    write_config(tmp_path / "2", {"optimizer.lr": 0.01})
    comparison = compared(tmp_path)
    assert [row.kind for row in comparison.rows] == ["file", "file", "unfinished", "failed"]
    text = comparison_text(comparison)
    assert "Failed: lr=0.1: The loss is \\x1b[31mnot finite." in text
    assert "File to ship" in text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("result.json", "{"),
        ("result.json", "[]"),
        ("examples.jsonl", "nonsense\n"),
        ("examples.jsonl", "{}\n"),
        ("metrics.jsonl", "3\n"),
        (".hydra/config.yaml", "a: [1"),
        (".hydra/config.yaml", "- 1"),
    ],
)
def test_a_damaged_run_is_a_failed_row(tmp_path, name, content):
    write_run(tmp_path / "0", TWO)
    (write_run(tmp_path / "1", TWO, {"seed": 1}) / name).write_text(content)
    rows = as_json(compared(tmp_path))["rows"]
    assert sorted(row["kind"] for row in rows) == ["failed", "file", "file"]
    assert any(str(tmp_path / "1") in (row["error"] or "") for row in rows)


def test_files_scored_before_a_failure_still_count(tmp_path):
    write_run(tmp_path, TWO, {"gguf_eval.quant": ["Q4_0", "Q2_K"]}, error="llama.cpp crashed.")
    verdicts = [(row.level, row.verdict or row.kind) for row in compared(tmp_path).rows]
    assert verdicts == [("F16", "within tolerance"), ("Q4_0", "pick"), ("Q2_K", "failed")]


def test_a_run_without_files_shows_its_training_loss(tmp_path):
    result = read_result(write_run(tmp_path, TWO))
    write_result(tmp_path, RunResult(train=result.train))
    text = comparison_text(compared(tmp_path))
    assert "0.1000  trained, not exported" in text
    assert "No pick" in text


def test_the_store_is_not_searched_for_runs(tmp_path):
    write_run(tmp_path / "runs" / "0", TWO)
    (write_run(tmp_path / "store" / "score" / "key", TWO) / "entry.json").write_text("{}")
    assert len(compared(tmp_path).runs) == 1


def test_the_table_of_one_run(tmp_path):
    levels = {"F16": calls(0), "Q2_K": calls(64)}
    result = read_result(write_run(tmp_path, levels, untrained=calls(96)))
    result.quants[1].findings = [{"cause": "bad_scales", "evidence": "Seen.", "remedy": "Redo."}]
    header, untrained, _, low, *notes = levels_table(result).split("\n")
    assert header.split()[:3] == ["level", "size", "bits"]
    assert untrained.split()[::2] == ["untrained", "25.0%"]
    assert low.split()[:4] == ["Q2_K", "88.0", "MB", "5.20"]
    for words in ("128 held-out examples", "180 in Q2_K", "Q2_K: bad_scales. Seen. Redo."):
        assert words in " ".join(notes)
    assert levels_table(RunResult()) == ""


@pytest.mark.parametrize(
    ("value", "text"),
    [(3e-5, "3e-5"), (1.2345678e-4, "1.235e-4"), (0.1, "0.1"), (2.0, "2"), (True, "true")],
)
def test_values_are_written_as_one_would_type_them(value, text):
    assert show(value) == text


@pytest.mark.parametrize(("imatrix_kld", "worse"), [(0.01, True), (0.04, False)])
def test_a_tuned_file_that_loses_to_the_imatrix_one_is_marked(tmp_path, imatrix_kld, worse):
    write_run(tmp_path, TWO)
    result = read_result(tmp_path)
    result.quants[1].kld, result.quants[1].imatrix_kld = 0.02, imatrix_kld
    write_result(tmp_path, result)
    assert ("Q4_0 is worse: it has 2.00×" in levels_table(result)) == worse
    assert ("worse than imatrix" in comparison_text(compared(tmp_path))) == worse


def test_a_trained_file_far_ahead_of_the_imatrix_one_is_not_called_flawless(tmp_path):
    write_run(tmp_path, TWO)
    result = read_result(tmp_path)
    quant = result.quants[1]
    quant.method, quant.kld, quant.imatrix_kld = "trained", 0.02, 17.6
    assert "Trained Q4_0 has under 0.01×" in levels_table(result)


@pytest.mark.parametrize(("level", "method"), [("Q4_0", "tuned"), ("Q2_0", "trained")])
def test_the_advised_method_suits_the_level(tmp_path, level, method):
    write_run(tmp_path, TWO)
    result = read_result(tmp_path)
    result.quants[1].level = level
    advice = tuning_hint(QuantizingConfig(), result, ["seed=1"])
    assert advice.endswith(f"seed=1 gguf_eval.method={method} gguf_eval.quant={level}")


@pytest.mark.parametrize("width", [80, 100])
def test_the_table_names_each_rows_run_and_fits_the_terminal(tmp_path, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    for name in ("monday", "friday"):
        keys = ("model.name", "data.path", "data.system")
        write_run(tmp_path / name, TWO, dict.fromkeys(keys, f"/a/long/way/down/to/{name}"))
    lines = comparison_text(compared(tmp_path)).split("File to ship")[0].splitlines()
    assert max(map(len, lines)) <= width
    assert sorted(line.split()[0] for line in lines[1:5]) == ["friday"] * 2 + ["monday"] * 2
