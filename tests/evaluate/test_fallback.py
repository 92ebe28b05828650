"""Confidence and the fallback as figures, against values worked out by hand."""

import json
from dataclasses import replace

import pytest

import cogexp
from cogexp.core.config.data import DataConfig
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.store import Store
from cogexp.data.examples import Data
from cogexp.data.prepare import prepare_file
from cogexp.evaluate.marking import field_scores, mark, scores_of
from cogexp.flows.examiner import Examiner
from cogexp.runtime.llama.files import GgufFile
from cogexp.runtime.llama.header import FALLBACK_KEY
from tests.doctor.faults import edit
from tests.evaluate.pupil import CHATS, TOOLS, calls, chat, says, write_lines
from tests.evaluate.test_scorers import answered, scorers_for

UNSURE = "What is the order?"  # the pupil's reply to "hello"
ROWS = [
    CHATS[0],
    CHATS[2],
    chat("tower", calls(("build", {"what": "wall"}))),
    chat("hello", says("No.")),  # a fallback is no answer, though no call is due
]
OFF_TOPIC = [{"messages": [says(x, "user")], "tools": TOOLS} for x in ("hello", "go 7")]
FIGURES = {"tool_accuracy": 2 / 4, "answered": 3 / 4, "answered_accuracy": 2 / 3, "valid_json": 1}


def marked(folder, scorer, rows, fallback=None):
    """`rows` hold a reply, the answer and the confidence."""
    items = answered([row[:2] for row in rows])
    for item, row in zip(items, rows, strict=True):
        item.line.confidence = row[2]
    scorers, lines = scorers_for(scorer, [x[1] for x in rows], folder), [x.line for x in items]
    assert mark(items, scorers, "F16", fallback) == {}
    return {name: score.value for name, score in scores_of(lines, scorers).items()}, lines


def test_calibration_error_by_hand(tmp_path):
    rows = [("a", "a", 1.0), ("a", "a", 0.95), ("a", "b", 0.9), ("b", "b", 0.62), ("b", "b", 0.68)]
    rows += [("b", "a", 0.05)]
    by_hand = (abs(2.85 - 2) + abs(1.3 - 2) + abs(0.05 - 0)) / 6
    scores, _ = marked(tmp_path, "label", rows)
    assert list(scores) == ["label_accuracy", "label_macro_f1", "label_valid", "calibration_error"]
    assert scores["calibration_error"] == pytest.approx(by_hand)
    scores, _ = marked(tmp_path, "label", [*rows, *[("unsure", "a", 0.99)] * 2], "unsure")
    del scores["label_macro_f1"]
    assert scores == pytest.approx(
        {
            "label_accuracy": 4 / 8,
            "label_valid": 1,
            "answered": 6 / 8,
            "answered_accuracy": 4 / 6,
            "calibration_error": by_hand,
        }
    )
    assert list(marked(tmp_path, "text", rows)[0]) == ["chrf"]


def test_a_fallback_that_is_a_label_is_right_where_that_is_due(tmp_path):
    rows = [("other", "other", 0.5), ("other", "a", 0.5), ("a", "a", 0.5)]
    _, lines = marked(tmp_path, "label", rows, "other")
    assert [(x.correct, x.fell_back) for x in lines] == [(1, 0), (0, 1), (1, 0)]


def test_a_fallback_earns_no_field_and_blames_none(tmp_path):
    due, unsure = '{"queue": "a", "urgent": true}', '{"queue": "unsure", "urgent": true}'
    scores, lines = marked(tmp_path, "json", [(due, due, 1), (unsure, due, 1)], unsure)
    assert (scores["json_match"], scores["json_valid"]) == (0.5, 1)
    assert scores["json_field_f1"] == pytest.approx(4 / 6)
    assert field_scores(lines)["queue"].accuracy.n == 1


@pytest.fixture
def unsure(pupil, tmp_path):
    path = edit(pupil.f16.path, tmp_path / "unsure.gguf", {FALLBACK_KEY: UNSURE})
    return GgufFile(path, "unsure", "F16")


@pytest.mark.parametrize("portion", [100, 3])
def test_evaluate_learns_the_fallback_from_the_file(
    pupil, unsure, tmp_path, capsys, monkeypatch, portion
):
    monkeypatch.setattr("cogexp.evaluate.side_by_side._PORTION", portion)
    off, kept = write_lines(tmp_path / "off.jsonl", OFF_TOPIC), tmp_path / "replies.jsonl"
    files = unsure.path, pupil.f16.path
    with_it, without = cogexp.score(*files, data=ROWS, off_topic=off, replies=kept)
    figures = FIGURES | {"off_topic_caught": 1 / 2}
    assert {name: with_it.scores[name].value for name in figures} == pytest.approx(figures)
    assert without.scores["tool_accuracy"].value == 3 / 4 and "answered" not in without.scores
    assert "has no fallback" in capsys.readouterr().err
    lines = [json.loads(line) for line in kept.read_text().splitlines()]
    assert [(x["prompt"], x["correct"]) for x in lines if x["split"] == "off_topic"] == [
        ("hello", True),
        ("go 7", False),
    ]


@pytest.mark.parametrize("has_test", [True, False])
def test_a_run_asks_off_topic_rows_with_those_that_it_quotes(pupil, unsure, tmp_path, has_test):
    path, store = str(write_lines(tmp_path / "rows.jsonl", ROWS)), Store(tmp_path / "store")
    split = prepare_file(path, DataConfig(), pupil.tokenizer, store)[1]
    data = replace(Data(split, split, split if has_test else None), off_topic=OFF_TOPIC)
    examiner = Examiner(data, pupil.tokenizer, DataConfig(), ScoringConfig(), store)
    result, lines = examiner.score(unsure, unsure)
    quoted = result.test if has_test else result
    assert (quoted.scores["answered"].n, quoted.scores["off_topic_caught"].value) == (4, 0.5)
    assert [x.split for x in lines] == ["eval"] * 4 + ["test"] * 4 * has_test + ["off_topic"] * 2
    assert examiner.summary.metric == "tool_accuracy"
    assert examiner.summary.baseline["tool_accuracy"].n == 4
