"""Each scorer against an independent reckoning, and the choice among them."""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sacrebleu import sentence_chrf
from sklearn.metrics import accuracy_score, f1_score

from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ConfigError
from cogexp.core.results import ExampleResult
from cogexp.core.store import Store
from cogexp.evaluate.cases import Case
from cogexp.evaluate.marking import mark, scores_of
from cogexp.evaluate.questions import Answered
from cogexp.evaluate.scorers import Attempt, load_scorers
from cogexp.evaluate.task import task_from
from tests.data.samples import chat
from tests.making.export.servers import free_port, serving


def task(answers):
    return task_from([chat(f"q{at}", answer) for at, answer in enumerate(answers)])


@pytest.fixture
def scored(tmp_path):
    """Gives the scores of (reply, expected) pairs, their lines, and the scorer's failures."""

    def run(name, pairs, **keys):
        cfg = ScoringConfig(scorers=[name], **keys)
        scorers = load_scorers(task([due for _, due in pairs]), cfg, Store(tmp_path / "store"))
        case = Case("1", [{"role": "user", "content": "q"}])
        items = [Answered(ExampleResult("", ""), Attempt(case, due, given)) for given, due in pairs]
        failures = mark(items, scorers, "F16")
        lines = [item.line for item in items]
        return scores_of(lines, scorers), lines, failures

    return run


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["yes", "no"] * 10, "label"),
        (["0", "1", "2"] * 10, "label"),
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
    scores, _, _ = scored("label", list(zip(given, due, strict=True)))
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


@pytest.mark.parametrize(
    ("name", "given", "due", "values"),
    [
        ("exact", " New\nYork ", "New York", [1]),
        ("exact", "new york", "New York", [0]),
        ("exact", "<think>Paris?</think>Rome", "Rome", [1]),
        ("number", "3 + 4 makes 1,234.50.", "#### 1234.5", [1]),
        ("number", "It is 5, no: -5", "5", [0]),
        ("number", "7-5", "5", [1]),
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
    with pytest.raises(ConfigError, match="Did you mean label"):
        scored("labels", [("a", "a")])


class Grader(BaseHTTPRequestHandler):
    """Says what the reply under judgement tells it to."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][0]["content"]
        self.server.prompts.append(prompt)
        said = prompt.partition("<reply>\n")[2].partition("\n")[0]
        self.send_response(500 if said == "crash" else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": said}}]}).encode())

    def log_message(self, *arguments):
        pass


def test_a_judges_failures_are_counted_and_neither_scored_nor_stored(scored, capsys):
    with ThreadingHTTPServer(("127.0.0.1", 0), Grader) as server:
        server.prompts = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        keys = {"judge": f"http://127.0.0.1:{server.server_port}", "rubric": "Be kind."}
        pairs = [(said, "x") for said in ("5", "Grade: 2/5", "10", "Hard to say", "crash")]
        for asked in (5, 10):
            scores, _, failures = scored("judge", pairs, **keys)
            assert len(server.prompts) == asked
        for _ in range(2):
            scored("judge", pairs[:2], **keys)
        server.shutdown()
    assert (scores["judge_score"].value, scores["judge_score"].n) == (0.625, 2)
    assert (failures, len(server.prompts)) == ({"judge": 3}, 12)
    assert "Rubric: Be kind." in server.prompts[0]
    assert "could not score 3 of 5" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="does not answer"):
        scored("judge", pairs, **keys)


def test_llama_server_judges_as_the_same_file_does_in_process(scored, pupil, llama_tool, tmp_path):
    port, pairs = free_port(), [("yes", "yes"), ("no", "yes")]
    command = [llama_tool("llama-server"), "-m", pupil.f16.path, "--port", str(port), "--jinja"]
    command += ["-t", "1", "--grammar", "root ::= [1-5]"]
    with serving(command, port, "/health", tmp_path / "log"):
        served, _, failures = scored("judge", pairs, judge=f"http://127.0.0.1:{port}/v1")
    assert (failures, served["judge_score"].n) == ({}, 2)
    assert served == scored("judge", pairs, judge=str(pupil.f16.path))[0]
