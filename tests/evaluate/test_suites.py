import json
import shlex
import sys
from pathlib import Path

import pytest

from cogexp.core.errors import DataError
from cogexp.evaluate.tool_calls import suites as listing
from cogexp.evaluate.tool_calls.calls import Call, CallFormat
from cogexp.evaluate.tool_calls.suites import load_suite, mcp_tools
from cogexp.evaluate.tool_calls.verdicts import judge
from tests.conftest import ROOT
from tests.evaluate.pupil import calls, says, write_lines

FORMAT = CallFormat(opening="<call>", closing="</call>")
MOVE = {"name": "move", "inputSchema": {"properties": {"x": {"type": "integer"}}}}
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "budget": {"type": "float"},
    "stops": {"type": "array", "items": {"type": "dict"}},
}
ROW = {
    "id": "simple_python_0",
    "question": [[says("Plan it.", "user")]],
    "function": [
        {
            "name": "trip.plan",
            "parameters": {"type": "dict", "properties": PROPERTIES, "required": ["city"]},
        }
    ],
}
OPTIONS = {
    "city": ["New York, NY", "NYC"],
    "days": [1],
    "budget": [100.0, ""],
    "stops": ["", [{"at": ["Rome"], "nights": [2, ""]}]],
}


def bfcl_file(folder, truth):
    (folder / "possible_answer").mkdir()
    answer = {"id": ROW["id"], "ground_truth": truth}
    write_lines(folder / "possible_answer" / "BFCL_v4_simple.json", [answer])
    return str(write_lines(folder / "BFCL_v4_simple.json", [ROW]))


@pytest.mark.parametrize(
    ("change", "correct"),
    [
        ({}, True),
        ({"city": "new-york ny"}, True),
        ({"budget": 100}, True),
        ({"stops": [{"at": "ROME"}]}, True),
        ({"city": "York"}, False),
        ({"days": 1.0}, False),
        ({"days": True}, False),
        ({"days": "1"}, False),
        ({"days": ...}, False),
        ({"budget": ""}, False),
        ({"stops": [{"nights": 2}]}, False),
        ({"stops": [{"at": "Rome", "by": "train"}]}, False),
        ({"pets": 0}, False),
    ],
)
def test_bfcl_s_rules(tmp_path, change, correct):
    (case,) = load_suite(bfcl_file(tmp_path, [{"trip.plan": OPTIONS}])).cases
    arguments = {k: v for k, v in ({"city": "NYC", "days": 1} | change).items() if v is not ...}
    assert judge(case, FORMAT, FORMAT.write([Call("trip.plan", arguments)])).correct == correct


def test_parallel_calls_are_matched_however_their_options_overlap(tmp_path):
    truth = [{"trip.plan": {"city": cities}} for cities in (["A", "B"], ["A"])]
    (case,) = load_suite(bfcl_file(tmp_path, truth)).cases
    for cities, correct in (("AB", True), ("BA", True), ("BB", False)):
        reply = FORMAT.write([Call("trip.plan", {"city": city}) for city in cities])
        assert judge(case, FORMAT, reply).correct == correct


def test_bfcl_files_that_cannot_be_scored(tmp_path):
    with pytest.raises(DataError, match="possible_answer"):
        load_suite(str(write_lines(tmp_path / "lone.json", [ROW])))
    with pytest.raises(DataError, match="single-turn Python"):
        load_suite(str(write_lines(tmp_path / "BFCL_v4_simple_java.json", [ROW])))
    with pytest.raises(DataError, match="row 1 or its answer is not in BFCL's form"):
        load_suite(bfcl_file(tmp_path, [{"other_tool": {}}]))


@pytest.mark.parametrize(
    ("name", "count", "due"),
    [
        ("bfcl/BFCL_v4_simple_python.json", 400, 400),
        ("bfcl/BFCL_v4_multiple.json", 200, 200),
        ("bfcl/BFCL_v4_irrelevance.json", 240, 0),
        ("chat/openai_drone_tools.jsonl", 103, 103),
    ],
)
def test_public_suites(shared_data, name, count, due):
    cases = load_suite(str(shared_data / name)).cases
    assert (len({case.id for case in cases}), sum(len(x.expected) for x in cases)) == (count, due)
    assert all(item.call.name in case.schemas for case in cases for item in case.expected)


def test_the_bundled_suite_has_its_schemas_and_a_stable_sample():
    suite = load_suite("rts", limit=10)
    assert (len(suite.cases), suite.total >= 100) == (10, True)
    assert suite == load_suite("rts", limit=10)
    case = suite.cases[0]
    assert judge(case, case.format, case.answer).correct
    verdict = judge(case, case.format, '{"tool": "attack_unit", "args": {}}')
    assert verdict.failed_step == "valid_schema"


def own_cases(folder, answer):
    rows = [{"messages": [says("go", "user"), turn]} for turn in (answer, says("No."))]
    return str(write_lines(folder / "cases.jsonl", rows))


@pytest.mark.parametrize(
    "reply", [[MOVE], {"tools": [MOVE]}, {"id": 1, "result": {"tools": [MOVE]}}]
)
def test_own_cases_over_a_saved_list_of_tools(tmp_path, reply):
    saved = tmp_path / "my tools.json"
    saved.write_text(json.dumps(reply))
    cases = load_suite(own_cases(tmp_path, calls(("move", {"x": 1}))), str(saved)).cases
    assert [len(case.expected) for case in cases] == [1, 0]
    assert cases[1].tools[0]["function"]["parameters"] == MOVE["inputSchema"]
    with pytest.raises(DataError, match=r"no tool mvoe\. Did you mean move"):
        load_suite(own_cases(tmp_path, calls(("mvoe", {}))), str(saved))
    with pytest.raises(DataError, match="breaks its schema: x: 'a' is not of type 'integer'"):
        load_suite(own_cases(tmp_path, calls(("move", {"x": "a"}))), str(saved))
    with pytest.raises(DataError, match="Give it as --mcp"):
        load_suite(str(saved))


def test_a_live_server_is_only_asked_for_its_list(tmp_path):
    script, trace = Path(__file__).with_name("mcp_server.py"), tmp_path / "ran.json"
    (tool,) = mcp_tools(shlex.join([sys.executable, str(script), str(trace)]))
    assert (tool["function"]["name"], tool["function"]["description"]) == ("move", "Move there.")
    assert tool["function"]["parameters"]["required"] == ["x"]
    assert not trace.exists()


def test_a_server_that_fails_gives_a_short_error(tmp_path, monkeypatch, capfd):
    with pytest.raises(DataError, match="No such file"):
        mcp_tools(str(tmp_path / "absent"))
    with pytest.raises(DataError, match="Its last words: no API key"):
        mcp_tools(shlex.join([sys.executable, "-c", "raise SystemExit('no API key')"]))
    monkeypatch.setattr(listing, "SECONDS_TO_ANSWER", 0.3)
    with pytest.raises(DataError, match="did not answer"):
        mcp_tools(shlex.join([sys.executable, "-c", "import sys; sys.stdin.read()"]))
    assert capfd.readouterr() == ("", "")


def test_the_examples_in_the_docs_fit_the_real_server_s_schemas(shared_data, tmp_path):
    page = (ROOT / "docs" / "tool-calls.md").read_text(encoding="utf-8")
    rows = [json.loads(line) for line in page.splitlines() if line.startswith('    {"messages"')]
    path = write_lines(tmp_path / "chats.jsonl", rows)
    cases = load_suite(str(path), str(shared_data / "mcp" / "filesystem.json")).cases
    assert [len(case.expected) for case in cases] == [1, 0, 1, 0]
    assert {len(case.tools) for case in cases} == {14}
