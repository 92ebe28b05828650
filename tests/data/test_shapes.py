import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cogexp.core.config.data import DataConfig
from cogexp.core.errors import ConfigError, DataError
from cogexp.data.records.columns import recognise
from cogexp.data.records.shapes import to_record
from tests.data.samples import PARAMETERS, WEATHER, call, chat, read, refusal, turn

PLAIN = chat("a", "b")
WITH_INPUT = chat("a\n\nx", "b")
WITH_SYSTEM = {"messages": [turn("system", "s"), *PLAIN["messages"]]}
WITH_TOOLS = {
    "messages": [
        turn("user", "a"),
        turn("assistant", "", tool_calls=[call()]),
        turn("tool", '{"rain": true}'),
        turn("assistant", "b"),
    ],
    "tools": [WEATHER],
}
OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}


def sharegpt(*turns, **more):
    return {"conversations": [{"from": who, "value": text} for who, text in turns], **more}


SHAPES = {
    "alpaca": ({"instruction": "a", "input": "x", "output": "b", "text": "all"}, WITH_INPUT),
    "dolly": ({"instruction": "a", "context": "x", "response": "b", "category": "c"}, WITH_INPUT),
    "no input": ({"instruction": "a", "input": "", "output": "b"}, PLAIN),
    "input alone": ({"input": "a", "output": "b"}, PLAIN),
    "input and context": ({"context": "x", "input": "a", "output": "b"}, WITH_INPUT),
    "completion": ({"prompt": "a", "completion": "b"}, PLAIN),
    "a user's name": ({"user": "ann", "Question": "a", "Answer": "b"}, PLAIN),
    "system": ({"systemPrompt": "s", "user": "a", "assistant": "b"}, WITH_SYSTEM),
    "history": ({"history": [["a", "b"]], "prompt": "c", "output": "d"}, chat(*"abcd")),
    "turns": ({"prompt": [turn("user", "a")], "completion": [turn("assistant", "b")]}, PLAIN),
    "text": ({"id": 1, "text": " a\n"}, {"text": " a\n"}),
    "bare list": (PLAIN["messages"], PLAIN),
    "messages first": ({"prompt": "a", **PLAIN}, PLAIN),
    "as JSON text": ({"messages": json.dumps(PLAIN["messages"])}, PLAIN),
    "as pandas prints": ({"messages": repr(PLAIN["messages"])}, PLAIN),
    "developer": ({"messages": [turn("developer", "s"), *PLAIN["messages"]]}, WITH_SYSTEM),
    "parts": (chat([{"type": "text", "text": t} for t in "ax"], "b"), chat("a\nx", "b")),
    "sharegpt": (sharegpt(("human", "a"), ("gpt", "b"), system="s"), WITH_SYSTEM),
    "openai tools": (WITH_TOOLS, WITH_TOOLS),
    "openai functions": (
        {
            "messages": [
                turn("user", "a"),
                turn("assistant", None, function_call=OSLO),
                turn("function", {"rain": True}),
                turn("assistant", "b", tool_calls=None),
            ],
            "functions": [WEATHER["function"]],
        },
        WITH_TOOLS,
    ),
    "sharegpt tools": (
        sharegpt(
            ("human", "a"),
            ("function_call", json.dumps(OSLO)),
            ("observation", '{"rain": true}'),
            ("gpt", "b"),
            tools=json.dumps([WEATHER["function"]]),
        ),
        WITH_TOOLS,
    ),
    "anthropic tools": (
        chat(
            "a",
            [{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}],
            [{"type": "tool_result", "content": '{"rain": true}'}],
            "b",
        )
        | {"tools": [WEATHER["function"] | {"parameters": None, "input_schema": PARAMETERS}]},
        WITH_TOOLS,
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_is_recognised_without_configuration(name, save):
    row, record = SHAPES[name]
    assert read(save("a.jsonl", [row, row])) == [record, record]
    assert read(save("a.json", json.dumps(row))) == [record]


@pytest.mark.parametrize(
    "answer", ["1.10", "0", "1e3", "false", "[]", '{"b": [1.50, "é"], "a": null}', "9" * 30]
)
def test_an_answer_that_is_no_string_becomes_its_json_text(answer, save):
    path = save("a.jsonl", f'{{"question": "a", "answer": {answer}}}')
    assert read(path) == [chat("a", answer)]


def test_columns_map_anything_else_and_nested_fields(save):
    row = {"Die Frage": "a", "context": "x", "answers": {"text": ["b", "c"]}}
    columns = {"question": "die_frage", "output": "answers.text.0"}
    path = save("a.jsonl", [row])
    assert read(path, columns=columns) == [WITH_INPUT]
    assert read(path, columns=columns | {"input": ""}) == [PLAIN]
    assert read(path, columns={"text": "context"}) == [{"text": "x"}]
    assert "data.columns.text=no names no column" in refusal(path, columns={"text": "no"})


@pytest.mark.parametrize(
    "row",
    [
        {"id": 1, "Die Frage": "a", "Lösung": "b"},
        {"instruction": "a", "prompt": "z", "output": "b"},
        {"question": "a", "output": "b", "response": "z"},
        {"text": "a", "response": "b"},
    ],
)
def test_an_ambiguous_shape_lists_the_columns_and_an_override_that_works(row, save):
    path = save("a.jsonl", [row])
    message = refusal(path)
    assert ", ".join(row) in message
    suggested = re.findall(r"\+data\.columns\.(instruction|output)='?(\w+)", message)
    assert read(path, columns=dict(suggested)) == [PLAIN]


def test_a_file_of_single_turns_is_not_taken_for_plain_text(save):
    assert "each row is one turn" in refusal(save("a.jsonl", PLAIN["messages"]))


def test_rows_may_differ_in_shape_and_add_columns_late(save):
    rows = [{"prompt": "a", "output": "b"}] * 150 + [{"prompt": "a", "output": "b", "input": "x"}]
    assert read(save("a.jsonl", [*rows, WITH_SYSTEM]))[-3:] == [PLAIN, WITH_INPUT, WITH_SYSTEM]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "a", "context": "x"}, '"answer" is missing'),
        ({"context": "x", "answer": "b"}, '"question" is missing'),
        ({"question": "a", "answer": float("nan")}, '"answer" is empty'),
        ({"text": "a"}, '"question" is missing'),
        (7, "not an object"),
        (chat("a"), "no assistant turn"),
        (chat("a", " "), "in turn 2, the assistant's answer is empty"),
        ({"messages": [turn("robot", "a")]}, 'the role "robot" is not known'),
        (chat([{"type": "image_url", "image_url": "x"}], "b"), "of type image_url"),
        ({"messages": [turn("assistant", "", tool_calls=[call("{oops")])]}, "not valid JSON"),
        ({"messages": [turn("assistant", "", tool_calls=[call("[1]")])]}, "not a JSON object"),
        (PLAIN | {"tools": "a hammer"}, "+data.columns.tools="),
    ],
)
def test_a_bad_row_stops_the_run_with_its_line_unless_it_may_be_skipped(row, cause, save):
    good = {"question": "a", "context": "x", "answer": "b"}
    path = save("a.jsonl", [good, row, good])
    message = refusal(path)
    assert message.startswith(f"{path}, line 2: ")
    assert cause in message
    assert message.endswith("or pass data.skip_bad_rows=true.")
    assert read(path, skip_bad_rows=True) == [WITH_INPUT] * 2


def test_a_tool_list_serves_the_rows_that_have_none(save):
    listed = {"name": "ping", "inputSchema": PARAMETERS}
    tools = save("tools.json", json.dumps({"result": {"tools": [listed]}}))
    first, second = read(save("a.jsonl", [PLAIN, WITH_TOOLS]), tools=tools)
    assert first["tools"][0]["function"] == {"name": "ping", "parameters": PARAMETERS}
    assert second == WITH_TOOLS


VOCABULARY = """messages role content user assistant tool function_call tool_calls function name
arguments tools parameters type text tool_use tool_result thinking from value history prompt
output id tool_use_id {} []"""
WORDS = st.sampled_from(VOCABULARY.split())
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(list(SHAPES)), st.data())
def test_junk_in_any_place_of_a_row_gives_a_record_or_a_message(name, data):
    row = holder = json.loads(json.dumps(SHAPES[name][0]))
    while True:
        key = data.draw(
            st.sampled_from(list(holder) if type(holder) is dict else range(len(holder)))
        )
        if not (
            isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 3))
        ):
            break
        holder = holder[key]
    holder[key] = data.draw(JUNK)
    row = row if isinstance(row, dict) else {"messages": row}
    with suppress(DataError):
        record = to_record(row, recognise(list(row), {}))
        assert all(isinstance(message["content"], str) for message in record.get("messages", ()))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"columns": {"anser": "x"}}, "Did you mean answer?"),
        ({"columns": {"answer": "x", "output": "y"}}, "twice"),
        ({"encoding": "klingon"}, "data.encoding=klingon is not known"),
        ({"encoding": "hex"}, "data.encoding=hex is not known"),
        ({"template_kwargs": {"tools": []}}, "comes from the data"),
    ],
)
def test_wrong_keys_are_refused_before_any_reading(keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        DataConfig(**keys)
