"""llama.cpp samples under our grammars, and jsonschema checks what comes out."""

import json

import jsonschema
import pytest

from cogexp.evaluate.cases import schemas_of
from cogexp.evaluate.tool_calls.calls import CallFormat
from cogexp.evaluate.tool_calls.formats import call_grammar
from cogexp.evaluate.tool_calls.suites import load_suite, mcp_tools
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.jobs import Job, Runtime, Sampling
from tests.evaluate.test_scorers import scorers_for
from tests.runtime import in_child

SCHEMAS = {
    'odd "name" \\ é': {"properties": {'k"\\': {"enum": ["a\nb", 1, None]}}, "required": ['k"\\']},
    "nothing": {},
    "optional": {
        "properties": {"a": {"type": "boolean"}, "b": {"const": 2}, "c": {"type": "null"}},
        "additionalProperties": False,
    },
    "lists": {
        "properties": {
            "two": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 3},
            "either": {"anyOf": [{"type": ["number", "null"]}, {"type": "string"}]},
        },
        "required": ["two"],
    },
    "tree": {
        "properties": {"node": {"$ref": "#/$defs/node"}},
        "required": ["node"],
        "$defs": {"node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}},
    },
}
TAGGED = CallFormat(opening="<call>", closing="</call>", padding="\n")


def sample(pupil, grammars, max_tokens=120):
    jobs = [Job([5], prompt_length=1, grammar=grammar) for grammar in grammars]
    sampling, runtime = Sampling(max_tokens, temperature=100), Runtime(sequences=16)
    return run_in_child(in_child.run, pupil.f16.path, jobs, runtime, sampling)[0]


@pytest.mark.parametrize(
    "form", [CallFormat("tool", "args"), TAGGED, CallFormat(opening="[CALLS]", listed=True)]
)
def test_all_that_a_grammar_allows_is_a_valid_call(pupil, form):
    replies = sample(pupil, [call_grammar(SCHEMAS, form, optional=False, several=True)] * 48)
    read = [form.read_json(reply.text) for reply in replies if reply.stop == "end"]
    calls = [form.as_call(value) for values in read for value in values]
    for call in calls:
        jsonschema.validate(call.arguments, SCHEMAS[call.name])
    assert {call.name for call in calls} == set(SCHEMAS)
    assert {len(values) for values in read} >= {1, 2}
    assert len({tuple(call.arguments) for call in calls if call.name == "optional"}) > 1


def test_text_is_allowed_only_where_asked_and_never_starts_a_call(pupil):
    grammars = [call_grammar(SCHEMAS, TAGGED, x, several=False) for x in [True, False] * 10]
    replies = sample(pupil, grammars, max_tokens=30)
    assert all(reply.text.startswith("<call>\n") for reply in replies[1::2])
    texts = [reply.text for reply in replies[::2] if not reply.text.startswith("<call>\n")]
    assert texts
    assert not any("<" in text or "{" in text for text in texts)


def test_a_list_of_labels_holds_only_known_ones(pupil, tmp_path):
    labels = ["a", 'b "c"', "é"]
    (scorer,) = scorers_for("auto", [json.dumps(labels[n:]) for n in range(4)] * 3, tmp_path)
    lists = [json.loads(reply.text) for reply in sample(pupil, [scorer.grammar()] * 32)]
    assert {label for found in lists for label in found} == set(labels)
    assert {len(found) for found in lists} >= {0, 1, 2}


def test_llama_cpp_takes_the_grammar_of_every_public_schema(pupil, shared_data):
    suites = [*(shared_data / "bfcl").glob("*.json"), *(shared_data / "chat").glob("*tools*")]
    offers = [case.schemas for path in suites for case in load_suite(str(path)).cases]
    offers += [schemas_of(mcp_tools(str(path))) for path in (shared_data / "mcp").glob("*.json")]
    grammars = {call_grammar(schemas, TAGGED, False, False) for schemas in offers}
    assert len(grammars) > 700
    assert {reply.stop for reply in sample(pupil, grammars, max_tokens=1)} == {"length"}
