"""What all training rows share is asked of the model by a request that says nothing of it."""

import json

import pytest

from tests.data.families import family_tokenizer, template
from tests.data.samples import WEATHER, call, chat, turn
from tests.data.test_templates import parrot, serving, trained_calls  # noqa: F401

LIMITS = {"type": "number", "minimum": -1.5, "multipleOf": 1e-05, "default": None, "x": {}}
ODD = {
    "type": "function",
    "function": {
        "name": "odd",
        "description": 'Says "{{ é }}" {% or %}\n\\n\t.',
        "parameters": {"type": "object", "properties": {"items": LIMITS}, "required": []},
    },
}
ASKED = [turn("user", "Oslo?")]
CALLED = {"messages": [*ASKED, turn("assistant", "", tool_calls=[call()])]}


def prompt(tokenizer, tools=None):
    return tokenizer.apply_chat_template(ASKED, tools, tokenize=False, add_generation_prompt=True)


def trained_prompt(data, at=0):
    example = data.train.examples[at]
    return data.tokenizer.decode(example.ids[: example.trained.argmax()])


@pytest.mark.parametrize("family", ["smollm2", "qwen2_5", "llama3_2"])
def test_llama_server_lists_the_shared_tools_unless_it_is_sent_others(
    family, prepared, llama_tool, request, tmp_path
):
    program, (model, sampling) = llama_tool("llama-server"), request.getfixturevalue("parrot")
    tokenizer = family_tokenizer("smollm2")
    tokenizer.chat_template = template(family)
    shared = prepared(tokenizer, [CALLED | {"tools": [WEATHER, ODD]}] * 2)
    varied = prepared(tokenizer, [CALLED | {"tools": [WEATHER]}, CALLED | {"tools": [ODD]}])
    (tmp_path / "chat.jinja").write_text(shared.tokenizer.chat_template)
    plain, own = {"messages": ASKED}, {"messages": ASKED, "tools": [WEATHER]}
    with serving(program, model, tmp_path / "chat.jinja") as ask:
        assert ask("apply-template", plain)["prompt"] == trained_prompt(shared)
        assert ask("apply-template", own)["prompt"] == trained_prompt(varied)
        if family == "llama3_2":  # the model's reply is a call in the form of the others
            return
        text, parsed = (
            ask("v1/chat/completions", sampling | body)["choices"][0]["message"]
            for body in (plain | {"max_tokens": 1}, own | {"parallel_tool_calls": True})
        )
    assert (text["content"], text.get("tool_calls")) == (trained_calls(), None)
    assert json.loads(parsed["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}


def test_data_tools_are_the_default_and_a_later_run_replaces_them(prepared, save, tokenizer):
    first = prepared(tokenizer, [CALLED], tools=save("tools.json", [WEATHER]))
    assert prompt(first.tokenizer) == trained_prompt(first)
    assert "Today's weather." in trained_prompt(first)
    second = prepared(first.tokenizer, [CALLED | {"tools": [ODD]}])
    assert prompt(second.tokenizer) == trained_prompt(second)
    assert "Today's weather." not in trained_prompt(second)
    mixed = prepared(second.tokenizer, [CALLED | {"tools": [ODD]}, chat("Oslo?", "No.")])
    assert prompt(mixed.tokenizer) == trained_prompt(mixed, 1) == prompt(tokenizer)


def test_a_template_that_is_named_for_tools_serves_a_request_without_any(prepared, tokenizer):
    tokenizer.chat_template = {"default": template("smollm2"), "tool_use": template("qwen2_5")}
    data = prepared(tokenizer, [CALLED | {"tools": [WEATHER]}])
    assert prompt(data.tokenizer) == trained_prompt(data) == prompt(tokenizer, [WEATHER])


@pytest.mark.parametrize("family", ["smollm2", "gemma", "llama3"])
def test_data_system_is_the_default_and_the_given_tokenizer_stays_as_it_was(family, prepared):
    tokenizer, system = family_tokenizer(family), 'Say "yes", {{ or }} \\n\nno.'
    brief = {"messages": [turn("system", "Be brief."), *chat("a", "b")["messages"]]}
    data = prepared(tokenizer, [chat("Oslo?", "b"), brief], system=system)
    assert trained_prompt(data).count(system) == 1
    assert prompt(data.tokenizer) == trained_prompt(data)
    assert system not in trained_prompt(data, 1)
    assert tokenizer.chat_template == template(family)
