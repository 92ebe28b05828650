import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from cogexp.evaluate.cases import Case, Expected, cases_of, schemas_of
from cogexp.evaluate.questions import Asking, native_format, pose
from cogexp.evaluate.scorers.comparing import ToolCalls
from cogexp.evaluate.task import Task
from cogexp.evaluate.tool_calls.calls import Call, CallFormat
from cogexp.evaluate.tool_calls.formats import PATIENCE, LostCall, written_calls
from cogexp.evaluate.tool_calls.verdicts import Verdict, judge, schema_fault
from cogexp.runtime.chat.renderer import Renderer
from cogexp.runtime.llama.jobs import common_length
from tests.evaluate.pupil import CHATS, ORDERS, TOOLS, calls, says, tool
from tests.tiny import tiny_tokenizer

BARE = CallFormat("tool", "args")
TAGGED = CallFormat("name", "arguments", "<tool_call>", "</tool_call>", padding="\n")
MOVE, BUILD = Call("move", {"x": 1}), Call("build", {"what": "farm"})
RIGHT = '{"tool": "move", "args": {"x": 1}}'
NAMED = '{"name": "move", "arguments": {"x": 1}}'


def expecting(*due):
    return Case("1", [], expected=[Expected(call) for call in due], schemas=schemas_of(TOOLS))


@pytest.mark.parametrize(
    ("form", "reply", "failed_step", "lenient"),
    [
        (BARE, RIGHT, None, True),
        (BARE, '\n{"args":{"x":1.0},\n"tool":"move"} ', None, True),
        (BARE, f"<think>Not {NAMED}</think>\n{RIGHT}", None, True),
        (BARE, f"```json\n{RIGHT}\n```", "valid_json", True),
        (BARE, f"Sure: {RIGHT}", "valid_json", True),
        (BARE, f"{RIGHT} Done!", "valid_json", True),
        (BARE, f"[{RIGHT}]", "valid_json", True),
        (BARE, f"<tool_call>{NAMED}</tool_call>", "valid_json", True),
        (BARE, RIGHT[:-1], "valid_json", False),
        (BARE, RIGHT.replace("1", "NaN"), "valid_json", False),
        (BARE, '{"a":' * 5000, "valid_json", False),
        (BARE, "", "valid_json", False),
        (BARE, NAMED, "known_tool", True),
        (BARE, '{"name": "move", "arguments": "{\\"x\\": 1}"}', "known_tool", True),
        (BARE, f'{{"tool_calls": [{{"function": {NAMED}}}]}}', "known_tool", True),
        (BARE, '{"tool": ["move"], "args": {}}', "known_tool", False),
        (BARE, RIGHT.replace("move", "Move"), "known_tool", False),
        (BARE, RIGHT.replace("1", '"1"'), "valid_schema", False),
        (BARE, RIGHT.replace("1", "true"), "valid_schema", False),
        (BARE, '{"tool": "move", "args": {}}', "valid_schema", False),
        (BARE, BARE.write([BUILD]), "right_tool", False),
        (BARE, RIGHT + RIGHT, "right_tool", False),
        (BARE, RIGHT.replace("1", "2"), "right_arguments", False),
        (BARE, RIGHT.replace("1", '1, "y": 2'), "right_arguments", False),
        (TAGGED, f"<tool_call>\n{NAMED}\n</tool_call>", None, True),
        (TAGGED, f"At once.\n<tool_call>{NAMED}</tool_call>\n", None, True),
        (TAGGED, NAMED, "valid_json", True),
        (TAGGED, f"<tool_call>{NAMED}", "valid_json", True),
        (TAGGED, f"<tool_call>{RIGHT}</tool_call>", "known_tool", True),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_the_first_step_that_a_reply_fails(form, reply, failed_step, lenient):
    verdict = judge(expecting(MOVE), form, reply)
    assert (verdict.failed_step, verdict.lenient) == (failed_step, lenient)
    assert bool(verdict.reason) == bool(failed_step)


def test_a_reply_that_never_ends_is_not_right():
    verdict = judge(expecting(MOVE), BARE, RIGHT, ended=False)
    assert (verdict.correct, verdict.lenient) == (False, True)
    assert "in its thoughts" in judge(expecting(MOVE), BARE, "<think>Hm", ended=False).reason


def test_several_calls_may_come_in_any_order_but_must_all_come():
    other = Call("move", {"x": 2})
    case = expecting(MOVE, other, BUILD)
    assert judge(case, TAGGED, TAGGED.write([BUILD, other, MOVE])).correct
    assert judge(case, TAGGED, TAGGED.write([MOVE, BUILD])).failed_step == "right_tool"
    twice = judge(case, TAGGED, TAGGED.write([MOVE, MOVE, BUILD]))
    assert twice.reason == 'move: "x" is 1, not 2'


@pytest.mark.parametrize(
    ("reply", "correct"),
    [
        ("I cannot do that.", True),
        ('Her record is {"name": "Ada"}.', True),
        (TAGGED.write([MOVE]), False),
        ("<tool_call>{broken", False),
        (RIGHT, False),
        (" ", False),
    ],
)
def test_where_no_call_is_due(reply, correct):
    verdict = judge(expecting(), TAGGED, reply)
    assert (verdict.correct, verdict.lenient) == (correct, correct)


def test_a_schema_that_is_broken_or_lies_elsewhere_stops_nothing():
    assert schema_fault({"type": "dict"}, {}) is None
    assert schema_fault({"$ref": "urn:example:absent"}, {}) is None
    nested = {"properties": {"a": {"items": {"$ref": "#/$defs/n"}}}, "$defs": {"n": {"minimum": 1}}}
    assert schema_fault(nested, {"a": [1, 0]}) == "a.1: 0 is less than the minimum of 1"


def test_only_answers_that_are_nothing_but_calls_are_taken_for_calls():
    assert written_calls(RIGHT) == ([MOVE], BARE)
    assert written_calls(f"[{NAMED}]") == ([MOVE], CallFormat(listed=True))
    for text in ('{"name": "Ada", "age": 36}', "[]", "7", f"Call {RIGHT}", None):
        assert written_calls(text) is None


def test_which_turns_are_judged():
    declining = {"messages": [*ORDERS[0]["messages"][:2], says("I cannot.")]}
    plain = {"messages": [says("hi", "user"), says("hello")]}
    untrained = {**CHATS[3], "messages": [says("hi", "user"), {**says("no"), "weight": 0}]}
    records = [*ORDERS, declining, plain, CHATS[1], untrained, {"text": "a"}]
    chats = cases_of(records, {})
    due = [[None if x.expected is None else len(x.expected) for x in chat] for chat in chats]
    assert due == [[1], [1], [0], [None], [1, 0], [], []]
    assert list(chats[0][0].schemas) == ["get_game_state", "attack_unit"]


def real_template(name):
    tokenizer = tiny_tokenizer()
    source = Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja"
    tokenizer.chat_template = source.read_text(encoding="utf-8")
    return Renderer(tokenizer)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("llama3_2", "<|eot_id|>"),
        ("qwen3_coder", "<|im_end|>"),
        ("qwen3_5_nothink", "<|im_end|>"),
        ("glm4moe", ""),
        ("mistral_medium_3_5", "<|im_end|>"),
        ("gemma4", "<|tool_response>"),
        ("lfm2_2_5", "<|im_end|>"),
        ("olmo3_instruct", "<|im_end|>"),
    ],
)
def test_calls_that_real_templates_write_are_read_back(name, ending):
    render = real_template(name)
    form = native_format(render)
    arguments = {"zip": "007", "n": -1.5, "on": True, "list": [1, "a, b:c"], "inner": {"k": "é"}}
    schemas = {key: {"type": "string" if key == "zip" else "object"} for key in arguments}
    tools = [tool("geo.find", **schemas), tool("wait")]
    due = [Call("geo.find", arguments), Call("wait", {})][: 1 if "llama" in name else 2]
    case = Case("1", [], tools, [Expected(call) for call in due], schemas_of(tools))

    def written(made):
        asked = [says("Where?", "user")]
        whole = render([*asked, calls(*[(x.name, x.arguments) for x in made])], tools, prompt=False)
        start = common_length(render(asked, tools, prompt=True), whole)
        return whole[start:].rstrip().removesuffix(ending)

    assert judge(case, form, written(due)) == Verdict()
    wrong = [Call("geo.find", {**arguments, "zip": "7"}), *due[1:]]
    assert not judge(case, form, written(wrong)).correct
    assert judge(case, form, written(due).rstrip()[:-3]).failed_step == "valid_json"


def test_templates_whose_calls_cannot_be_read():
    assert [native_format(real_template(name)) for name in ("gptoss", "smollm2")] == [None, None]


def test_a_template_that_lists_its_calls():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS] "
        "{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}</s>{% endfor %}"
    )
    form = native_format(Renderer(tokenizer))
    assert form == CallFormat(opening="[TOOL_CALLS]", listed=True, padding=" ")
    assert judge(expecting(MOVE), form, f"[TOOL_CALLS] [{NAMED}]").correct


@pytest.mark.parametrize(
    "body", ["move(1)", "move(x=open('f'))", "move(**x)", "import os", "move(x=-'a')", "(" * 500]
)
def test_a_python_call_may_hold_only_plain_values(body):
    form = CallFormat(opening="<f>", closing="</f>", dialect="olmo3")
    assert judge(expecting(MOVE), form, f"<f>{body}</f>").failed_step == "valid_json"


def test_a_prompt_beyond_the_context_fails_its_case_alone():
    (question,) = pose(cases_of(ORDERS, {})[0], tiny_tokenizer(), Asking(8, Task()))
    mark = ToolCalls("tool_calls", Task(), None, None).mark(question.attempt(None))
    assert (question.job(), mark.correct) == (None, False)
    assert "the context holds 8" in mark.reason


@pytest.mark.parametrize(
    "reply",
    [RIGHT, json.dumps(json.loads(RIGHT), indent=2), f"[{RIGHT}]", f"Here:\n```json\n{NAMED}"],
)
def test_no_reply_is_given_up_before_its_call_is_whole(reply):
    assert not any(LostCall(("move",))(reply[:end], end) for end in range(len(reply)))


def test_lost_replies_are_given_up():
    give_up = LostCall(("move",))
    assert not give_up(RIGHT, 99)
    assert not give_up('{"tool": "other", "args"', 99)  # which step it fails is still open
    assert not give_up("<think>Hm", 99)
    assert not give_up("Sorry", PATIENCE - 1)
    for lost in ("Sorry", f"{RIGHT} And", f"Here: {RIGHT}", 'So {"tool": "other"', 'So {"units":'):
        assert give_up(lost, PATIENCE)
