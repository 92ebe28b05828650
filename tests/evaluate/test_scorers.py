"""Each scorer against an independent reckoning, and the choice among them."""

import json
import random
import subprocess
import sys
from functools import partial

import pytest
from sacrebleu import sentence_chrf
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ConfigError, ScorerError
from cogexp.core.metrics import row_values
from cogexp.core.results import ExampleResult
from cogexp.core.store import Store
from cogexp.evaluate.cases import Case, cases_of
from cogexp.evaluate.marking import baseline, constant_answer, field_scores, mark, scores_of
from cogexp.evaluate.questions import Answered
from cogexp.evaluate.scorers import Attempt, load_scorers
from cogexp.evaluate.task import task_from
from cogexp.evaluate.tool_calls.calls import CallFormat
from cogexp.evaluate.tool_calls.verdicts import judge
from tests.data.samples import WEATHER, chat, turn


def task(answers):
    return task_from([chat(f"q{at}", answer) for at, answer in enumerate(answers)])


def answered(pairs):
    case = Case("1", [{"role": "user", "content": "q"}], source="a.csv, row 2")
    return [
        Answered(ExampleResult("", "", reply=given, expected=due), Attempt(case, due, given))
        for given, due in pairs
    ]


def scorers_for(names, answers, folder, **keys):
    cfg = ScoringConfig(scorers=names if isinstance(names, list) else [names], **keys)
    return load_scorers(task(answers), cfg, Store(folder / "store"))


def score_pairs(folder, names, pairs, **keys):
    """The scores of (reply, expected) pairs, their lines, and the scorers' failures."""
    scorers, items = scorers_for(names, [x for _, x in pairs], folder, **keys), answered(pairs)
    failures = mark(items, scorers, "F16")
    lines = [item.line for item in items]
    return scores_of(lines, scorers), lines, failures


@pytest.fixture
def scored(tmp_path):
    return partial(score_pairs, tmp_path)


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["yes", "no"] * 10, "label"),
        (["0", "1", "2"] * 10, "label"),
        (['["a", "b"]', '["b"]', "[]"] * 10, "labels"),
        (['["O", "O", "B"]', '["O", "B", "O"]'] * 10, "json"),
        ([json.dumps([f"name {n}"]) for n in range(20)], "json"),
        ([f"{n},50" for n in range(20)], "number"),
        ([f"{n}.03.2024" for n in range(10, 30)], "exact"),
        (["{}", '{"a": 1}'] * 10, "json"),
        ([str(n % 30) for n in range(100)], "number"),
        ([f"So it is ${n},000." for n in range(1, 20)], "number"),
        ([f"2024-01-{n}" for n in range(10, 30)], "exact"),
        ([f"The answer to question {n} takes a whole sentence." for n in range(20)], "text"),
        ([json.dumps({"tool": "go", "args": {}})] * 5, "tool_calls"),
    ],
)
def test_auto_goes_by_the_answers(answers, kind):
    assert task(answers).scorers(ScoringConfig()) == [kind]


def test_labels_are_scored_as_scikit_learn_scores_them(scored):
    draw, labels = random.Random(0), list("abcdefg")
    due = draw.choices(labels, range(1, 8), k=300)
    given = [x if draw.random() < 0.7 else draw.choice([*labels, "none"]) for x in due]
    scores, lines, _ = scored("label", list(zip(given, due, strict=True)))
    assert scores["label_accuracy"].value == pytest.approx(accuracy_score(due, given))
    assert scores["label_valid"].value == pytest.approx(1 - given.count("none") / 300)

    def macro(rows):
        return f1_score(
            [due[at] for at in rows], [given[at] for at in rows], labels=labels, average="macro"
        )

    f1 = scores["label_macro_f1"]
    assert f1.value == pytest.approx(macro(range(300)))
    again = sorted(macro(draw.choices(range(300), k=300)) for _ in range(200))
    assert (f1.low, f1.high) == pytest.approx((again[5], again[-6]), abs=0.02)
    assert all(0 <= value <= 1 for line in lines for value in line.scores.values())
    assert sum(row_values("label_macro_f1", lines)) / 300 == pytest.approx(macro(range(300)))


def test_several_labels_are_scored_as_scikit_learn_scores_them(scored):
    draw, labels = random.Random(0), list("abcdefg")
    due = [draw.sample(labels, draw.randrange(4)) for _ in range(300)]
    given = [x[::-1] if draw.random() < 0.5 else [*x[1:], draw.choice("abz")] for x in due]
    pairs = [(json.dumps(a), json.dumps(b)) for a, b in zip(given, due, strict=True)]
    scores, lines, _ = scored("auto", pairs)
    truth, said = map(MultiLabelBinarizer().fit([[*labels, "z"]]).transform, (due, given))
    assert scores["labels_match"].value == pytest.approx(accuracy_score(truth, said))
    f1 = scores["labels_micro_f1"]
    assert f1.value == pytest.approx(f1_score(truth, said, average="micro"))
    draws = (draw.choices(range(300), k=300) for _ in range(200))
    again = sorted(f1_score(truth[rows], said[rows], average="micro") for rows in draws)
    assert (f1.low, f1.high) == pytest.approx((again[5], again[-6]), abs=0.01)
    assert all(0 <= value <= 1 for line in lines for value in line.scores.values())


def test_empty_fields_earn_nothing(scored):
    empty = dict.fromkeys(("order", "name", "phone"))
    due = [empty, empty | {"order": 1}, empty | {"order": 2, "name": "Ada"}]
    scores, lines, _ = scored("json", [(json.dumps(empty), json.dumps(x)) for x in due])
    assert scores["json_field_f1"].value == 0
    assert {key: x.accuracy.value for key, x in field_scores(lines).items()} == {
        "order": 0,
        "name": 0,
    }
    scores, _, _ = scored("json", [(json.dumps(due[1]), json.dumps(x)) for x in due])
    assert scores["json_field_f1"].value == pytest.approx(1 / 3)  # 1 of 3 given, and of 3 due


def test_a_choice_has_a_recall_for_each_value(scored):
    def ticket(n, urgent):
        return json.dumps({"id": n, "about": {"urgent": urgent}})

    _, lines, _ = scored("json", [(ticket(n, False), ticket(n, n < 13)) for n in range(77)])
    fields = field_scores(lines)
    urgent = fields["about.urgent"]
    assert urgent.accuracy.value == 64 / 77
    assert {k: (x.value, x.n) for k, x in urgent.recall.items()} == {
        "false": (1, 64),
        "true": (0, 13),
    }
    assert (fields["id"].accuracy.value, fields["id"].recall) == (1, {})


@pytest.mark.parametrize(
    ("name", "given", "due", "values"),
    [
        ("exact", " New\nYork ", "New York", [1]),
        ("exact", "new york", "New York", [0]),
        ("exact", "<think>Paris?</think>Rome", "Rome", [1]),
        ("number", "3 + 4 makes 1,234.50.", "#### 1234.5", [1]),
        ("number", "It is 5, no: -5", "5", [0]),
        ("number", "7-5", "5", [1]),
        ("number", "99,50", "12,50", [0]),
        ("number", "12,5 Euro", "12,50", [1]),
        ("number", "12.5", "12,50", [1]),
        ("number", "1234,5", "1.234,50", [1]),
        ("number", "9.234,50", "1.234,50", [0]),
        ("number", "9 234,50", "1 234,50", [0]),
        ("number", "1'234.5", "1234.50", [1]),
        ("number", "123456", "1,23,456", [1]),
        ("number", "1250", "1,250", [1]),
        ("number", "0.25", "0,250", [1]),
        ("number", "-0,5", "0,5", [0]),
        ("number", "It is .5", "0.5", [1]),
        ("number", "1,2,3", "3", [1]),
        ("label", "1", "1.0", [1, 1, 1]),
        ("labels", "a, b", '["a", "b"]', [0, 0]),
        ("labels", "none", "[]", [0, 0]),
        ("number", "No idea", "5", [0]),
        ("json", '{"b": [1.0], "a": "x"}', '{"a": "x", "b": [1]}', [1, 1, 1]),
        ("json", '{"a": "x", "b": true, "c": 1}', '{"a": "x", "b": 1}', [0, 0.4, 1]),
        ("json", "{}", "{}", [1, 1, 1]),
        ("json", "```json\n{}\n```", "{}", [0, 0, 0]),
        (
            "text",
            "a cat sat",
            "the cat sat",
            [sentence_chrf("a cat sat", ["the cat sat"]).score / 100],
        ),
    ],
)
def test_one_reply_worked_out_by_hand(scored, name, given, due, values):
    scores, _, _ = scored(name, [(given, due)])
    assert [score.value for score in scores.values()] == pytest.approx(values)


def test_an_unknown_scorer_is_refused_with_the_nearest(scored):
    with pytest.raises(ConfigError, match="Did you mean exact"):
        scored("exakt", [("a", "a")])


def test_the_answers_show_what_a_comma_before_three_digits_means(scored):
    _, lines, _ = scored("number", [("12,50", "12,50"), ("1,25", "1,250"), ("1250", "1.250")])
    assert [line.correct for line in lines] == [True] * 3


@pytest.mark.parametrize(("name", "due"), [("number", "7"), ("json", "[7]")])
def test_a_reply_that_cannot_be_marked_counts_as_wrong(scored, name, due):
    scores, _, failures = scored(name, [(due, due), ("n/a", "n/a"), (due, "n/a"), ("x", "n/a")])
    first = next(iter(scores.values()))
    assert (first.value, first.n, failures) == (0.5, 4, {name: 2})


def calling(cities, form):
    def row(city):
        call = {"function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        last = turn("assistant", "", tool_calls=[call]) if city else turn("assistant", "No way.")
        return {"messages": [turn("user", "q"), last], "tools": [WEATHER]}

    rows = list(map(row, cities))
    attempts = (Attempt(case, case.answer, "No.", format=form) for (case,) in cases_of(rows, {}))
    return task_from(rows), [Answered(ExampleResult("", ""), x) for x in attempts]


def test_where_no_call_is_an_empty_list_other_text_is_wrong():
    ((case,),) = cases_of([chat("q", "[]") | {"tools": [WEATHER]}], {})
    verdicts = (judge(case, CallFormat(opening="<call>"), reply) for reply in ("[]", "zq wvx"))
    assert [verdict.correct for verdict in verdicts] == [True, False]


@pytest.mark.parametrize(
    "form", [CallFormat("tool", "args"), CallFormat(opening="[TOOL_CALLS]", dialect="mistral")]
)
@pytest.mark.parametrize("cities", [["Rome", "Oslo", None, "Oslo"], ["Rome", None, "Oslo", None]])
def test_tool_calls_have_a_baseline(tmp_path, cities, form):
    kind, items = calling(cities, form)
    scorers = load_scorers(kind, ScoringConfig(), Store(tmp_path))
    assert baseline(items, scorers, constant_answer(items, kind))["tool_accuracy"].value == 0.5


def same(reply, expected, record, lowered=False):
    return (reply.lower() if lowered else reply) == expected


@pytest.mark.parametrize(
    ("name", "answers", "share"),
    [
        ("auto", ["a", "b", "b", "c", "b", "c", "a", "b"], 0.5),
        ("auto", ['["c"]', '["c"]', '["a", "b"]', '["b", "a"]', '["a", "b"]', '["b", "a"]'], 4 / 6),
        ("auto", ["{}", '{"a": 1, "b": 2}', '{"b": 2, "a": 1}', '{"a": 2}'], 0.5),
        ("auto", ["So 1", "It is 2", "That makes 2", "3"], 0.5),
        ("auto", ["Oslo", "Rome", "Bern", "Riga"], 0.25),
        (same, ["a", "b", "b", "b"], 0.75),
    ],
)
def test_the_baseline_is_the_best_constant_answer(tmp_path, name, answers, share):
    items, scorers = answered(("", x) for x in answers), scorers_for(name, answers, tmp_path)
    scores = baseline(items, scorers, constant_answer(items, task(answers)))
    assert next(iter(scores.values())).value == pytest.approx(share)


def test_none_leaves_out_a_row_but_never_a_reply(scored):
    def close(reply, expected, record):
        return abs(int(reply) - int(expected)) < 2 if (reply + expected).isdigit() else None

    scores, _, failures = scored(close, [("3", "4"), ("many", "4"), ("3", "n/a")])
    assert (scores["close"].value, scores["close"].n, failures) == (0.5, 2, {"close": 1})
    close.higher_is_better = False
    assert scored(close, [("9", "4"), ("many", "4")])[0]["close"].value == 0.5

    def gap(reply, expected, record):
        return {"gap": abs(int(reply) - int(expected))} if reply.isdigit() else None

    with pytest.raises(ScorerError, match=r"a.csv, row 2: .* no gap .* no worst value"):
        scored(gap, [("9", "4"), ("many", "4")])


def test_functions_of_any_kind_overwrite_no_metric(scored):
    def exact_match(*_):
        return {"exact_match": 0.25, "kld": 3}

    names = ["exact", exact_match, partial(same, lowered=True), lambda *_: 0, lambda *_: 1]
    scores, _, _ = scored(names, [("A", "a")])
    assert {name: x.value for name, x in scores.items()} == {
        **{"exact_match": 0, "own_exact_match": 0.25, "own_kld": 3},
        **{"same": 1, "score": 0, "own_score": 1},
    }


def test_a_scorer_that_exits_is_an_error(scored, tmp_path, monkeypatch):
    with pytest.raises(ScorerError, match="raised SystemExit"):
        scored(lambda *_: sys.exit(0), [("a", "a")])
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "leaving.py").write_text("raise SystemExit(0)")
    with pytest.raises(ConfigError, match="SystemExit"):
        scored("leaving.score", [("a", "a")])


NOISY = """
import ctypes, os, sys
print("importing")
def score(reply, expected, record):
    print("python")
    sys.__stdout__.write("held\\n")
    ctypes.CDLL(None).puts(b"C")
    os.system("echo child")
    return 1
"""


def test_what_a_scorer_prints_stays_out_of_the_json(pupil, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    (tmp_path / "a.csv").write_text("question,answer\nWhy?,So.\n")
    command = [sys.executable, "-m", "cogexp", "evaluate", pupil.f16.path, "--data", "a.csv"]
    command += ["--scorers", "noisy.score", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)[0]["scores"]["score"]["value"] == 1
    assert {"importing", "python", "held", "C", "child"} <= set(done.stderr.split())
