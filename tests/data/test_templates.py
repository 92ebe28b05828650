import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

from cogexp.core.errors import ModelError
from cogexp.data.tokens.masking import TurnFinder
from cogexp.runtime.chat.amend import amend_template
from cogexp.runtime.chat.renderer import Renderer, TemplateRefusal, render_prompt
from tests.data.families import family_tokenizer
from tests.data.samples import WEATHER, call, chat, trained_texts, turn

EVERYTHING = {"system", "tools", "calls", "results", "training"}
BARE = {"type": "function", "function": {"name": "ping"}}
WITH_CALLS = [
    turn("system", "Be brief."),
    turn("user", "Oslo and Århus?"),
    turn("assistant", "Let me see.", tool_calls=[call(), call('{"city": "Århus"}')]),
    turn("tool", "rain"),
    turn("tool", "sun"),
]


def test_a_model_without_a_template_gets_the_instruction_format():
    tokenizer = family_tokenizer(None)
    assert "### Instruction" in amend_template(tokenizer, ())[0]
    assert render_prompt(tokenizer, chat("a", "b", "c")["messages"]) == (
        "### Instruction:\na\n\n### Response:\nb<|im_end|>\n\n"
        "### Instruction:\nc\n\n### Response:\n"
    )


def test_the_date_is_pinned_unless_the_user_gives_one():
    tokenizer, messages = family_tokenizer("llama3_2"), [turn("user", "a")]
    assert "Today Date: 26 Jul 2024" in render_prompt(tokenizer, messages)
    for date in ("1 May", "2 May"):  # a model that is trained on has the earlier run's value
        amend_template(tokenizer, (), {"date_string": date})
        assert f"Today Date: {date}" in render_prompt(tokenizer, messages)
    assert "strftime_now(" not in tokenizer.chat_template


def test_tools_calls_and_results_are_shown_where_the_template_dropped_them(tokenizer):
    assert "weather" not in render_prompt(tokenizer, WITH_CALLS, [WEATHER])
    assert len(amend_template(tokenizer, EVERYTHING)) == 1
    assert render_prompt(tokenizer, WITH_CALLS, [WEATHER, BARE]) == (
        "<|im_start|>system\nBe brief.\n\nTools:\nweather: Today's weather. "
        '{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]}\nping\n\n'
        'To call a tool, reply with:\n<tool_call>\n{"name": "<name>", "arguments": {...}}\n'
        "</tool_call><|im_end|>\n<|im_start|>user\nOslo and Århus?<|im_end|>\n"
        "<|im_start|>assistant\nLet me see.\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Århus"}}\n</tool_call>'
        "<|im_end|>\n<|im_start|>user\n<tool_response>\nrain\n</tool_response>\n"
        "<tool_response>\nsun\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("family", ["smollm2", "llama3", "gemma", "gemma3", "phi3"])
def test_amending_changes_no_plain_chat_and_happens_once(family):
    tokenizer, messages = family_tokenizer(family), chat("a", "b", "c")["messages"]
    before = render_prompt(tokenizer, messages)
    assert amend_template(tokenizer, EVERYTHING)
    assert render_prompt(tokenizer, messages) == before
    assert amend_template(tokenizer, EVERYTHING) == []


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_2"])
def test_a_template_that_shows_tools_is_left_alone(family):
    assert amend_template(family_tokenizer(family), EVERYTHING) == []


def test_call_ids_are_adapted_to_a_template_that_insists_on_nine_characters(prepared, tokenizer):
    tokenizer.chat_template = (
        "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls or [] %}"
        "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
        "{{ c.function | tojson }}{{ c.id }}{% endfor %}{{ m.content + eos_token }}{% endfor %}"
    )
    calling = turn("assistant", "", tool_calls=[call() | {"id": "call_8Fq2LmZ0aa"}])
    data = prepared(tokenizer, [{"messages": [turn("user", "a"), calling], "tools": [WEATHER]}])
    assert trained_texts(tokenizer, data.train.examples)[0].endswith("}}Fq2LmZ0aa<|im_end|>")


def test_a_template_is_a_program_in_a_sandbox(tokenizer):
    tokenizer.chat_template = "{{ messages.__class__.__mro__ }}"
    with pytest.raises(TemplateRefusal, match="unsafe"):
        render_prompt(tokenizer, [turn("user", "a")])
    tokenizer.chat_template = "{% for %}"
    with pytest.raises(ModelError, match="not valid Jinja"):
        render_prompt(tokenizer, [turn("user", "a")])


@contextmanager
def serving(program, model, template_file):
    """Yields a function that posts JSON to a llama-server of our own."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, body=None):
        data = body and json.dumps(body).encode()
        with opener.open(f"http://127.0.0.1:{port}/{route}", data, timeout=120) as reply:
            return json.load(reply)

    options = f"--host 127.0.0.1 --port {port} -t 1 -c 2048 -np 1 --jinja --no-warmup".split()
    command = [program, "-m", model, "--chat-template-file", template_file, *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "llama-server stopped"
                try:
                    ask("health")
                    break
                except (urllib.error.URLError, ConnectionError):
                    time.sleep(0.1)
            yield ask
        finally:
            server.kill()


def trained_calls():
    """The text that training teaches for a turn with two calls, without its end token."""
    tokenizer = family_tokenizer("smollm2")
    amend_template(tokenizer, EVERYTHING)
    (made,) = TurnFinder(tokenizer).turns({"messages": WITH_CALLS, "tools": [WEATHER]})
    return made.answer.removesuffix("<|im_end|>")


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """A random model whose last token is the whole of that text, so that a bias makes it say so."""
    from cogexp.core.config.shipping import QuantizingConfig
    from cogexp.core.store import Store
    from cogexp.making.export.stage import export
    from tests.tiny import save_tiny_llama, tiny_tokenizer

    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([trained_calls()])
    folder = save_tiny_llama(tmp_path_factory.mktemp("parrot"), vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    store = Store(tmp_path_factory.mktemp("store"))
    biases = [[len(tokenizer) - 1, 100], [tokenizer.eos_token_id, 50]]
    sampling = {"logit_bias": biases, "presence_penalty": 100, "temperature": 0, "max_tokens": 4}
    return export(folder, "parrot", QuantizingConfig(), store).path, sampling


@pytest.mark.parametrize("family", ["smollm2", "gemma", None])
def test_llama_server_renders_the_amended_template_alike_and_parses_its_calls(
    family, llama_tool, request, tmp_path
):
    program = llama_tool("llama-server")
    model, sampling = request.getfixturevalue("parrot")
    tokenizer = family_tokenizer(family)
    amend_template(tokenizer, EVERYTHING)
    (tmp_path / "chat.jinja").write_text(tokenizer.chat_template)
    served = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    with serving(program, model, tmp_path / "chat.jinja") as ask:
        for messages, tools in [
            (WITH_CALLS, [WEATHER, BARE]),
            (WITH_CALLS[1:2], [WEATHER]),
            (chat("a", "b", "c")["messages"], []),
        ]:
            prompt = ask("apply-template", {"messages": messages, "tools": tools})["prompt"]
            assert prompt == Renderer(tokenizer, served)(messages, tools, prompt=True)

        body = {"messages": WITH_CALLS[:2], "tools": [WEATHER], "parallel_tool_calls": True}
        reply = ask("v1/chat/completions", body | sampling)["choices"][0]["message"]
    assert reply["content"].strip() == "Let me see."
    assert [
        (made["function"]["name"], json.loads(made["function"]["arguments"]))
        for made in reply["tool_calls"]
    ] == [("weather", {"city": "Oslo"}), ("weather", {"city": "Århus"})]
