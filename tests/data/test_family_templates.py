"""Real templates of each family: what is trained is what llama-server asks, and then parses."""

import json
import re
import subprocess

import pytest

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.data.frames import plain
from cogexp.data.tokens.masking import ChatMasker, TurnFinder
from cogexp.evaluate.cases import cases_of
from cogexp.evaluate.questions import native_format
from cogexp.evaluate.tool_calls.suites import DESCRIBED
from cogexp.evaluate.tool_calls.verdicts import judge
from cogexp.making.export.stage import export
from cogexp.runtime.chat.amend import amend_template
from cogexp.runtime.chat.probe import end_of_turn
from cogexp.runtime.chat.renderer import Renderer, render_prompt
from tests.data.families import template
from tests.data.samples import WEATHER, call, turn
from tests.data.test_templates import EVERYTHING, serving
from tests.tiny import save_tiny_llama, tiny_tokenizer

# By its name in trl, or in llama.cpp's source: the token that ends a turn.
TEMPLATES = {
    "ibm-granite-granite-4.0": "<|end_of_text|>",
    "ibm-granite-granite-3.3-2B-Instruct": "<|end_of_text|>",
    "HuggingFaceTB-SmolLM3-3B": "<|im_end|>",
    "LFM2-8B-A1B": "<|im_end|>",
    "LFM2.5-Instruct": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "google-gemma-4-31B-it": "<turn|>",
    "qwen3_5_nothink": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "gemma4": "<turn|>",
    "gemma3": "<end_of_turn>",
    "phi3_5": "<|end|>",
    "phi4_mini": "<|end|>",
    "olmo3_instruct": "<|endoftext|>",
    "llama3_2": "<|eot_id|>",
    "mistral_v3": "</s>",
}
ASKED = [turn("system", "Be brief."), turn("user", "Oslo?")]
CALLED = [*ASKED, turn("assistant", "", tool_calls=[call() | {"id": "call00001"}])]
RETURNED = [*CALLED, turn("tool", "rain", tool_call_id="call00001")]
ANSWERED = [*ASKED, turn("assistant", "It rains.")]


@pytest.fixture(params=TEMPLATES)
def tokenizer(request):
    name, tokenizer = request.param, tiny_tokenizer()
    if name.islower() and "-" not in name:
        tokenizer.chat_template = template(name)
    else:
        source = request.getfixturevalue("llama_source")
        tokenizer.chat_template = (source / "models/templates" / f"{name}.jinja").read_text()
    marks = re.findall(r"<\|[a-z_]+\|?>|<[a-z_]+\|>", tokenizer.chat_template)
    tokenizer.add_tokens(sorted(set(marks)))
    tokenizer.add_special_tokens({"eos_token": TEMPLATES[name]})
    amend_template(tokenizer, EVERYTHING)
    return tokenizer


def built(program):
    return subprocess.run([program, "--version"], capture_output=True, text=True).stderr


def last_answer(tokenizer, messages, tools=None):
    *_, last = TurnFinder(tokenizer).turns({"messages": messages, "tools": tools})
    assert last.prompt == render_prompt(tokenizer, messages[:-1], tools)
    return last.answer


def test_answers_alone_are_trained_and_end_their_turn(tokenizer):
    assert end_of_turn(tokenizer) == tokenizer.eos_token_id
    for before in (ASKED, [*ANSWERED, turn("user", "Oslo?")], RETURNED):
        answer = last_answer(tokenizer, [*before, turn("assistant", "Wet.")], [WEATHER])
        assert answer.endswith(tokenizer.eos_token)
        assert plain(answer.removesuffix(tokenizer.eos_token)) == "Wet."
    chat = ChatMasker(tokenizer, 10_000).mask({"messages": RETURNED, "tools": [WEATHER]})
    trained = [id for row in chat.rows for id, on in zip(row.ids, row.trained, strict=True) if on]
    assert "Oslo" in tokenizer.decode(trained)
    assert not re.search(r"Oslo\?|brief|rain\b", tokenizer.decode(trained))


def test_a_trained_call_is_right_here_and_in_llama_server(tokenizer, llama_tool, tmp_path):
    answer = last_answer(tokenizer, CALLED, [WEATHER])
    reply = answer.removesuffix(tokenizer.convert_ids_to_tokens(tokenizer.encode(answer)[-1]))
    (case,) = cases_of([{"messages": CALLED, "tools": [WEATHER]}], DESCRIBED)[0]
    form = native_format(Renderer(tokenizer))
    assert judge(case, form, reply, True).correct
    assert not judge(case, form, reply.replace("Oslo", "Rome"), True).correct

    program = llama_tool("llama-server")
    (tmp_path / "chat.jinja").write_text(tokenizer.chat_template)
    parrot = tiny_tokenizer()
    parrot.add_special_tokens({"eos_token": tokenizer.eos_token})
    parrot.add_tokens([reply])
    parrot.chat_template = None
    folder = save_tiny_llama(tmp_path / "model", vocab_size=len(parrot))
    file = export(folder, "parrot", QuantizingConfig(), Store(tmp_path / "store"), parrot).path
    biases = [[len(parrot) - 1, 100], [parrot.eos_token_id, 50]]
    sampling = {
        "logit_bias": biases,
        "presence_penalty": 100,
        "repeat_last_n": 1,
        "temperature": 0,
        "max_tokens": 4,
    }
    with serving(program, file, tmp_path / "chat.jinja") as ask:
        for messages, tools in [(ASKED[1:], []), (ASKED, [WEATHER]), (RETURNED, [WEATHER])]:
            prompt = ask("apply-template", {"messages": messages, "tools": tools})["prompt"]
            assert prompt == render_prompt(tokenizer, messages, tools)
        if "List of tools: [" in tokenizer.chat_template and "(3c585b3)" in built(program):
            pytest.skip("this build of llama-server expects LFM2.5's calls without their tags")
        body = {"messages": ASKED, "tools": [WEATHER]}
        (made,) = ask("v1/chat/completions", body | sampling)["choices"][0]["message"]["tool_calls"]
    assert made["function"]["name"] == "weather"
    assert json.loads(made["function"]["arguments"]) == {"city": "Oslo"}


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4_v10", "olmo3_think", "lfm2_2_5_v3"])
def test_thoughts_are_trained_and_not_scored(name):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template(name)
    tokenizer.add_tokens(["<turn|>"])
    amend_template(tokenizer, (), {"enable_thinking": True})
    answer = last_answer(tokenizer, [*ASKED, turn("assistant", "Wet.", reasoning_content="Hm.")])
    assert "Hm." in answer
    assert plain(answer) in ("Wet.<|im_end|>", "Wet.<turn|>")


@pytest.mark.parametrize("name", ["mistral", "mistral_v2", "mistral_v3"])
def test_a_system_prompt_costs_mistrals_answers_nothing(name):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template(name)
    amend_template(tokenizer, EVERYTHING)
    for chat, tools in [(ANSWERED, None), (CALLED, [WEATHER])]:
        assert last_answer(tokenizer, chat, tools) == last_answer(tokenizer, chat[1:], tools)


def test_template_kwargs_reach_a_server_that_is_told_nothing(llama_tool, tiny_llama, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template("qwen3")
    amend_template(tokenizer, (), {"enable_thinking": False})
    (tmp_path / "chat.jinja").write_text(tokenizer.chat_template)
    file = export(tiny_llama, "tiny", QuantizingConfig(), Store(tmp_path / "store")).path
    with serving(llama_tool("llama-server"), file, tmp_path / "chat.jinja") as ask:
        prompt = ask("apply-template", {"messages": ASKED})["prompt"]
    assert prompt.endswith("assistant\n<think>\n\n</think>\n\n")
