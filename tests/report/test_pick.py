"""The pick, from run folders to its verdicts and words."""

import numpy as np
import pytest

from cogexp.core.config.shipping import PickConfig
from cogexp.core.results import (
    FieldScore,
    Quality,
    Score,
    read_examples,
    read_result,
    write_examples,
    write_result,
)
from cogexp.core.runs import load_runs
from cogexp.flows.comparing import compare
from cogexp.report.charts.pareto import pareto_front
from cogexp.report.comparison import as_json
from cogexp.select.contest import AgainstFull, Entrant
from tests.report.made_up import (
    calls,
    usual_scores,
    write_config,
    write_failed,
    write_run,
    write_sweep,
)


def compared(folder, **pick):
    return compare(load_runs([folder]), PickConfig(**pick))


def picked(folder, **pick):
    [found] = as_json(compared(folder, **pick))["picks"]
    return found


def notes(pick):
    return " ".join(pick["notes"])


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return write_sweep(tmp_path_factory.mktemp("sweep"), usual_scores(), untrained=calls(120))


def test_the_smallest_file_within_the_tolerance_wins(sweep):
    pick = picked(sweep)
    assert (pick["status"], pick["metric"], pick["examples"]) == ("decided", "tool_accuracy", 128)
    assert pick["file"]["settings"] == {"optimizer.lr": 1e-4}
    assert pick["file"]["path"] == str(sweep / "5" / "gguf" / "Q4_K_M.gguf")
    assert pick["file"]["gap"] == pytest.approx(1 / 128)
    assert pick["notes"] == []


def test_a_file_is_within_tolerance_exactly_when_its_interval_is(sweep):
    rows = [row for row in compared(sweep).rows if row.gap_interval]
    assert {row.verdict for row in rows} == {"pick", "within tolerance", "undecided", "worse"}
    for row in rows:
        low, high = row.gap_interval
        assert low <= row.gap <= high
        assert (row.verdict in ("pick", "within tolerance")) == (high <= 0.08)
        assert (row.verdict == "worse") == (low > 0.08)


def test_the_pareto_front_holds_the_files_that_nothing_smaller_matches(sweep):
    [(ranking, _)] = compared(sweep).picks
    levels = ["Q2_K", "Q4_0", "Q4_K_M", "Q8_0"]
    assert [row.name for row in pareto_front(ranking)] == [f"{n} (lr=1e-4)" for n in levels]


def test_a_budget_changes_what_best_means_and_says_what_it_costs(sweep):
    pick = picked(sweep, max_mb=100)
    assert (pick["file"]["level"], pick["file"]["settings"]["optimizer.lr"]) == ("Q4_0", 1e-4)
    assert "budget leaves out" in notes(pick)
    assert "97.7%" in notes(pick)


def test_no_file_may_fit_the_budget(sweep):
    pick = picked(sweep, max_mb=50)
    assert pick["file"] is None
    assert "88.0 MB" in pick["reason"]


@pytest.mark.parametrize("wrong", [0, 1])
def test_thin_data_gives_the_safest_file_even_if_a_small_one_scores_higher(tmp_path, wrong):
    write_run(tmp_path, {"F16": calls(wrong, 10), "Q8_0": calls(0, 10), "Q2_K": calls(0, 10)})
    pick = picked(tmp_path)
    assert (pick["status"], pick["file"]["level"]) == ("undecided", "F16")


def test_ties_settle_a_file_only_once_there_are_enough_of_them(tmp_path):
    def with_examples(count):
        levels = {"F16": calls(0, count), "Q4_0": calls(0, count)}
        return picked(write_run(tmp_path / str(count), levels))

    assert with_examples(37)["file"]["level"] == "Q4_0"  # 0.92 ** 36 is 0.0497
    assert with_examples(35)["status"] == "undecided"


def test_a_file_that_may_be_within_tolerance_is_named_with_no_promise(tmp_path):
    pick = picked(write_run(tmp_path, {"F16": calls(0), "Q8_0": calls(0), "Q4_0": calls(7)}))
    assert (pick["status"], pick["file"]["level"]) == ("decided", "Q8_0")
    assert "Q4_0, 92.0 MB, is behind the best, perhaps by more than 8 points" in notes(pick)
    assert "cannot separate" not in notes(pick)
    assert "examples" not in notes(pick)
    assert notes(pick).count("more") == 1  # the one above: nothing is promised


def test_a_file_whose_gap_may_be_nothing_is_not_called_behind(tmp_path):
    pick = picked(write_run(tmp_path, {"F16": calls(0, 20), "Q4_0": calls(1, 20)}))
    assert "cannot separate Q4_0" in pick["reason"]


def test_a_thousand_examples_refuse_a_file_that_is_six_points_worse(tmp_path):
    levels = {"F16": calls(50, 1000), "Q8_0": calls(52, 1000), "Q4_0": calls(110, 1000)}
    pick = picked(write_run(tmp_path, levels))
    assert (pick["tolerance"], pick["file"]["level"]) == (0.02, "Q8_0")


def test_each_run_is_held_to_its_own_untrained_model(tmp_path):
    write_run(tmp_path / "first", {"F16": calls(30)}, {"model.name": "base"}, untrained=calls(120))
    write_run(tmp_path / "next", {"F16": calls(29)}, {"model.name": "first"}, untrained=calls(30))
    assert "no better than untrained" not in [row.verdict for row in compared(tmp_path).rows]


def test_runs_that_differ_in_more_than_the_rate_give_no_advice_on_it(tmp_path):
    for lr, epochs, wrong in [(1e-5, 1, 30), (1e-4, 9, 0)]:
        overrides = {"optimizer.lr": lr, "trainer.epochs": epochs}
        write_run(tmp_path / str(lr), {"F16": calls(wrong)}, overrides)
    assert "learning rate" not in notes(picked(tmp_path))


def test_pick_metric_chooses_what_is_ranked(tmp_path):
    write_run(tmp_path, {"F16": calls(0), "Q4_0": calls(0)}, losses={"F16": 0.1, "Q4_0": 0.9})
    assert picked(tmp_path)["file"]["level"] == "Q4_0"
    assert picked(tmp_path, metric="eval_loss")["file"]["level"] == "F16"


def test_the_reference_is_a_decided_pick_only_when_the_rest_are_ruled_out(tmp_path):
    clear = picked(write_run(tmp_path / "a", {"F16": calls(0), "Q2_K": calls(60)}))
    close = picked(write_run(tmp_path / "b", {"F16": calls(0), "Q2_K": calls(13)}))
    assert (clear["status"], close["status"]) == ("decided", "undecided")
    assert "Q2_K, 88.0 MB, is behind the best, perhaps by more than 8 points" in close["reason"]


def test_loss_breaks_ties_and_a_few_bytes_do_not(tmp_path):
    for lr, loss, extra in [(1e-5, 0.3, 0), (1e-4, 0.2, 64), (1e-3, 0.4, 0)]:
        levels, losses = {"F16": calls(0), "Q4_0": calls(0)}, {"F16": loss, "Q4_0": loss}
        folder = write_run(tmp_path / str(lr), levels, {"optimizer.lr": lr}, losses=losses)
        result = read_result(folder)
        result.quants[1].bytes += extra
        write_result(folder, result)
    assert picked(tmp_path)["file"]["settings"] == {"optimizer.lr": 1e-4}


def test_without_tool_calls_loss_decides(tmp_path):
    base = np.random.default_rng(0).lognormal(size=128)
    levels = {"F16": base, "Q4_K_M": base + 0.02, "Q2_K": base + 0.4}
    pick = picked(write_run(tmp_path, levels, untrained=base + 1))
    assert (pick["metric"], pick["file"]["level"]) == ("eval_loss", "Q4_K_M")
    assert pick["file"]["gap"] == pytest.approx(0.02)


def test_a_collapsed_file_is_not_ranked(tmp_path):
    write_run(tmp_path, {"F16": [1.0] * 128, "Q8_0": [1.0] * 128, "Q2_K": [np.nan] * 128})
    assert [row.verdict for row in compared(tmp_path).rows][1:] == ["pick", "not ranked"]


def test_the_turns_of_one_chat_are_one_example(tmp_path):
    ids = [f"{chat}{turn}" for chat in range(8) for turn in ["", *(f".{n}" for n in range(1, 16))]]
    pick = picked(write_run(tmp_path, {"F16": calls(0), "Q4_0": calls(0)}, ids=ids))
    assert (pick["examples"], pick["status"]) == (8, "undecided")


@pytest.mark.parametrize(
    ("levels", "untrained"),
    [
        ({"F16": calls(50), "Q4_0": calls(55)}, calls(40)),
        ({"F16": calls(128), "Q4_0": calls(128)}, calls(128)),
        ({"F16": calls(40), "Q4_0": calls(39)}, calls(40)),  # rounding luck is not learning
        ({"F16": [2.5] * 20, "Q4_0": [2.6] * 20}, [2.4] * 20),
    ],
)
def test_there_is_no_pick_when_nothing_beats_the_untrained_model(tmp_path, levels, untrained):
    pick = picked(write_run(tmp_path, levels, untrained=untrained))
    assert (pick["status"], pick["file"]) == ("none", None)
    assert "untrained" in pick["reason"]


def test_without_an_untrained_file_the_trainings_own_losses_say_whether_it_learned(tmp_path):
    result = read_result(write_run(tmp_path, {"F16": [3.0] * 20}))
    result.train.eval_loss = result.train.eval_loss_before + 1
    write_result(tmp_path, result)
    assert picked(tmp_path)["file"] is None


def test_a_model_that_was_only_quantized_gets_a_pick(tmp_path):
    result = read_result(write_run(tmp_path, {"F16": calls(9), "Q4_0": calls(9)}))
    result.train.steps, result.train.eval_loss = 0, result.train.eval_loss_before
    write_result(tmp_path, result)
    pick = picked(tmp_path)
    assert pick["file"]["level"] == "Q4_0"
    assert "not trained" in notes(pick)


def test_a_model_with_no_right_call_to_lose_is_ranked_by_loss(tmp_path):
    write_run(tmp_path, {"F16": [1.0] * 128, "Q8_0": [1.0] * 128, "Q2_K": [9.0] * 128})
    result, examples = read_result(tmp_path), read_examples(tmp_path)
    result.train.steps = 0
    for quant in result.quants:
        quant.scores = {"tool_accuracy": Score(0, 0, 0, 128)}
    for example in examples:
        example.scores = {"tool_accuracy": 0.0}
    write_result(tmp_path, result)
    write_examples(tmp_path, examples)
    assert picked(tmp_path)["file"]["level"] == "Q8_0"


def test_a_gain_within_noise_is_pointed_out(tmp_path):
    write_run(tmp_path, {"F16": calls(40), "Q4_0": calls(40)}, untrained=calls(41))
    assert "too small" in notes(picked(tmp_path))


def test_a_chrf_that_fell_while_the_loss_did_is_not_called_a_gain(tmp_path):
    write_run(tmp_path, {"F16": [1.9] * 16}, untrained=[2.1] * 16)
    result, examples = read_result(tmp_path), list(read_examples(tmp_path))
    result.task.metric = "chrf"
    result.untrained.scores = {"chrf": Score(0.3, 0.3, 0.3, 16)}
    result.quants[0].scores = {"chrf": Score(0.2, 0.2, 0.2, 16)}
    for example in examples:
        example.scores = {"chrf": 0.2 if example.level == "F16" else 0.3}
    write_result(tmp_path, result)
    write_examples(tmp_path, examples)
    said = notes(picked(tmp_path))
    assert "does not beat the untrained model's 30.0%" in said
    assert "gain" not in said


@pytest.mark.parametrize(("count", "outcome"), [(128, "confirmed"), (10, "inconclusive")])
def test_the_test_data_judges_the_winner_and_never_chooses_a_smaller_file(tmp_path, count, outcome):
    levels = {"F16": calls(3), "Q4_0": calls(3), "Q2_K": calls(60)}
    pick = picked(write_run(tmp_path, levels, test=dict.fromkeys(levels, calls(0, count))))
    assert (pick["file"]["level"], pick["split"]) == ("Q4_0", "test")
    assert pick["test"] == {"score": 1, "examples": count, "outcome": outcome}
    assert pick["scores"]["tool_accuracy"]["value"] == 1
    assert pick["headline"].endswith("100.0% on the test rows")


@pytest.mark.parametrize("against", ["best", "full"])
def test_a_pick_that_the_test_rows_contradict_gives_way_to_the_safe_file(tmp_path, against):
    levels = {"F16": calls(0), "Q4_0": calls(0), "Q2_K": calls(60)}
    test = {"F16": calls(8), "Q4_0": calls(64), "Q2_K": calls(0)}
    pick = picked(write_run(tmp_path, levels, test=test), against=against)
    assert (pick["status"], pick["file"]["level"]) == ("undecided", "F16")
    assert pick["scores"]["tool_accuracy"]["value"] == 120 / 128
    assert "chose Q4_0" in pick["reason"] and "50.0%" in pick["reason"]


@pytest.mark.parametrize("against", ["best", "full"])
@pytest.mark.parametrize(
    ("wrong", "constant"), [(128, None), (120, None), (70, 70), (80, 70), (128, [])]
)
def test_a_file_that_cannot_do_the_task_is_no_pick(tmp_path, against, wrong, constant):
    levels = dict.fromkeys(["F16", "Q4_0"], calls(wrong))
    write_run(tmp_path, levels, test=levels, constant=None if constant is None else calls(constant))
    pick = picked(tmp_path, against=against)
    assert (pick["status"], pick["file"], pick["test"]) == ("none", None, None)
    assert f"has a tool accuracy of {1 - wrong / 128:.1%}" in pick["reason"]


@pytest.mark.parametrize("against", ["best", "full"])
def test_there_is_no_pick_where_every_file_fails_the_test_rows_alike(tmp_path, against):
    levels = ["F16", "Q4_0"]
    write_run(tmp_path, dict.fromkeys(levels, calls(0)), test=dict.fromkeys(levels, calls(80)))
    assert picked(tmp_path, against=against)["test"]["outcome"] == "confirmed"
    result = read_result(tmp_path)
    result.task.test_baseline = {"tool_accuracy": Score(0.4, 0.3, 0.5, 128)}
    write_result(tmp_path, result)
    pick = picked(tmp_path, against=against)
    assert (pick["file"], pick["test"]) == (None, None) and "37.5% on the test" in pick["reason"]


def test_a_small_file_within_the_tolerance_must_still_beat_the_constant(tmp_path):
    write_run(tmp_path, {"F16": calls(9, 1000), "Q4_0": calls(12, 1000)}, constant=calls(12, 1000))
    assert [row.verdict for row in compared(tmp_path).rows] == ["pick", "no better than a constant"]


def test_a_student_far_below_its_teacher_is_told_so(tmp_path):
    result = read_result(write_run(tmp_path, {"F16": calls(20, 100)}))
    result.teacher = Quality(scores={"tool_accuracy": Score(0.93, 0.9, 0.95, 100)})
    write_result(tmp_path, result)
    assert "has 93.0% on the validation rows. F16 falls 13 points short" in notes(picked(tmp_path))


def test_a_value_that_is_never_caught_is_named(tmp_path):
    result = read_result(write_run(tmp_path, {"F16": calls(13)}))
    recall = {"false": Score(1, 0.9, 1, 64), "true": Score(0, 0, 0.23, 13)}
    result.quants[0].fields = {"urgent": FieldScore(Score(0.83, 0.7, 0.9, 77), recall)}
    write_result(tmp_path, result)
    assert picked(tmp_path)["notes"] == ["Of the 13 rows where urgent is true, F16 gets 0 right."]


def test_runs_that_share_a_test_file_are_ranked_together_on_it(tmp_path):
    for name, wrong, on_test in [("a", 0, 40), ("b", 30, 2)]:
        levels, test = {"F16": calls(wrong)}, {"F16": calls(on_test)}
        write_run(tmp_path / name, levels, {"data.path": name}, test=test, data=name, test_data="t")
    write_run(tmp_path / "c", {"F16": calls(20)}, {"data.path": "c"}, data="t")
    pick = picked(tmp_path)
    assert (pick["file"]["settings"], pick["split"]) == ({"data.path": "b"}, "eval")
    assert pick["scores"]["tool_accuracy"]["value"] == 126 / 128


@pytest.mark.parametrize(("best", "words"), [(3e-5, "lowest"), (3e-4, "optimizer.lr=9e-4")])
def test_a_best_rate_at_the_edge_is_said(tmp_path, best, words):
    scores = {lr: dict.fromkeys(["F16", "Q4_0"], calls(30 * (lr != best))) for lr in usual_scores()}
    assert words in notes(picked(write_sweep(tmp_path, scores)))


def test_a_rate_that_diverged_closes_the_range(tmp_path):
    scores = {lr: dict.fromkeys(["F16", "Q4_0"], calls(n)) for lr, n in [(1e-5, 30), (1e-4, 0)]}
    assert "highest" in notes(picked(write_sweep(tmp_path, scores)))
    write_failed(tmp_path / "9", {"optimizer.lr": 0.1}, "The loss is not finite at step 3.")
    assert "highest" not in notes(picked(tmp_path))


def test_a_pick_made_mid_sweep_says_so(tmp_path):
    write_run(tmp_path / "0", {"F16": calls(0), "Q4_0": calls(0)})
    write_config(tmp_path / "1", {"gguf_eval.quant": "Q2_K"})
    assert "1 job has not finished" in notes(picked(tmp_path))


@pytest.mark.parametrize("other", [{"data": "other"}, {"tokens": 31}])
def test_other_data_or_another_tokenizer_is_ranked_apart(tmp_path, other):
    for name, loss, options in [("a", 1.0, {}), ("b", 3.0, other)]:
        levels = dict.fromkeys(["F16", "Q4_0"], [loss] * 128)
        write_run(tmp_path / name, levels, {"model.name": name}, **options)
    picks = as_json(compared(tmp_path))["picks"]
    assert [pick["file"]["eval_loss"] for pick in picks] == [1.0, 3.0]
    assert "on data B" in picks[1]["headline"]


def test_accuracy_is_ranked_across_tokenizers_and_kl_plays_no_part(tmp_path):
    for name, wrong, tokens, kld in [("a", 40, 20, 0.0001), ("b", 0, 31, 9.0)]:
        levels = dict.fromkeys(["F16", "Q4_0"], calls(wrong))
        result = read_result(
            write_run(tmp_path / name, levels, {"model.name": name}, tokens=tokens)
        )
        result.quants[1].kld = kld
        write_result(tmp_path / name, result)
    assert picked(tmp_path)["file"]["settings"] == {"model.name": "b"}


@pytest.mark.parametrize(
    ("wrong", "named"),
    [((30, 19), "Q2_K, 88.0 MB, came near: 1.9 points"), ((30, 35), "Q4_0"), ((50, 45), None)],
)
def test_a_much_smaller_file_that_came_near_is_named(wrong, named, tmp_path):
    levels = {"F16": 0, "Q8_0": 25, "Q4_0": wrong[0], "Q2_K": wrong[1]}  # Q8_0 saves too little
    write_run(tmp_path, {x: calls(count, 1000) for x, count in levels.items()})
    pick = picked(tmp_path, accuracy_tolerance=0.02, against="full")
    near = [note for note in pick["notes"] if "came near" in note]
    assert pick["file"]["level"] == "F16" and len(near) == bool(named)
    assert all(x.startswith(named) and "pick.accuracy_tolerance=" in x for x in near)
    for note in near:
        advised = float(note.partition("tolerance=")[2].partition(",")[0])
        assert picked(tmp_path, accuracy_tolerance=advised, against="full")["file"]["bytes"] < 1e8


@pytest.mark.parametrize(
    ("wrong_by_size", "picked"),
    [
        ({90: 10, 5: 17, 2: 19}, 5),  # 1.7 points, and a standard error of 0.41
        ({90: 10, 5: 19, 2: 17}, 2),
        ({90: 10, 5: 21, 2: 30}, 90),
        ({40: 10, 5: 17}, 40),
        ({90: 10, 5: 10, 2: 17}, 5),
    ],
)
def test_the_best_of_the_far_smaller_files_needs_no_margin(wrong_by_size, picked):
    files = [
        Entrant("", size, (np.arange(1000) < wrong).astype(float))
        for size, wrong in ({270: 0} | wrong_by_size).items()
    ]
    assert files[AgainstFull(files, np.ones(1000), 0.02, 1.0).pick()[0]].bytes == picked


@pytest.mark.parametrize(("first_wrong", "holds"), [(0, False), (500, True)])
def test_a_task_model_must_hold_on_the_rows_that_are_unlike_its_training_rows(first_wrong, holds):
    """1.5 points behind, which on a third of the rows is 4.5, with a standard error of 1.1."""
    rows = np.arange(1000)
    teacher = Entrant("", 10**9, np.zeros(1000), eligible=False, unlike=rows < 333)
    student = Entrant("", 1, ((first_wrong <= rows) & (rows < first_wrong + 15)).astype(float))
    assert AgainstFull([teacher, student], np.ones(1000), 0.02, 1.0).shown(1) == holds


def test_where_no_task_model_holds_the_best_is_picked():
    files = [
        Entrant("", size, (np.arange(1000) < wrong).astype(float), eligible=wrong > 0)
        for size, wrong in {10**9: 0, 1: 90, 2: 50, 3: 60}.items()
    ]
    assert files[AgainstFull(files, np.ones(1000), 0.02, 1.0).pick()[0]].bytes == 2
