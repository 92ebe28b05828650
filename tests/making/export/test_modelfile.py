import json
from urllib.error import HTTPError

import pytest
import torch
from gguf import GGUFWriter
from transformers import AutoModelForCausalLM

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.making.export.stage import export, write_modelfile
from cogexp.models.tokenizer import load_tokenizer
from cogexp.runtime.chat.amend import amend_template
from cogexp.runtime.chat.probe import say
from cogexp.runtime.chat.renderer import Renderer, render_prompt
from tests.making.export.models import byte_level, from_pieces, greedy_reply, random_model, save
from tests.making.export.servers import real_template, serving_ollama
from tests.making.export.test_tokenizers import QWEN2
from tests.tiny import CHATML

AWKWARD_TEMPLATE = (
    """{% for m in messages %}{{ '{{ .Secret }} \"\"\" \\t\u3000\ufeff' + m.role"""
    " + '{' + m.content }}}\n{% endfor %}"
)
ADD = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "<Adds> é.", "parameters": ADD}}
]
ASK, ANSWER, MORE = say("user", "8 + 9?"), say("assistant", "17"), say("user", "Sure?")
CHATS = [[ASK], [say("system", "Be brief."), ASK, ANSWER, MORE]]


def calling(*numbers):
    calls = [{"function": {"name": "add", "arguments": {"a": number}}} for number in numbers]
    return say("assistant", "") | {"tool_calls": calls}


TOOL_CHATS = [
    *CHATS,
    [ASK, calling(1), say("tool", "one")],
    [ASK, calling(1, 2), say("tool", "one"), say("tool", "two"), ANSWER, MORE],
]


def modelfile_for(tokenizer, folder, gguf=None, architecture="llama", **options):
    tokenizer.save_pretrained(folder / "model")
    target = folder / "gguf" / "Modelfile"
    if gguf is None:
        target.parent.mkdir(exist_ok=True)
        writer = GGUFWriter(gguf := target.with_name("Q4_K_M.gguf"), architecture)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
    write_modelfile(gguf, load_tokenizer(folder / "model"), target, **options)
    return target


def test_the_file_names_its_neighbour_the_turns_and_the_stops(pieces, tmp_path):
    text = modelfile_for(from_pieces(pieces, "none"), tmp_path).read_text()

    assert 'FROM "./Q4_K_M.gguf"\n' in text
    assert "<start_of_turn>system\n{{ .System }}<end_of_turn>\n" in text
    assert "<s>" not in text  # Ollama adds BOS itself
    assert ".Tools" not in text
    assert "PARAMETER temperature 0\n" in text
    assert text.endswith('PARAMETER stop "<end_of_turn>"\nPARAMETER stop "</s>"\n')


def test_a_model_without_a_chat_template_takes_plain_text(tokenizer, tmp_path):
    tokenizer.chat_template = None
    assert 'TEMPLATE """{{ .Prompt }}"""' in modelfile_for(tokenizer, tmp_path).read_text()


@pytest.mark.parametrize(
    ("architecture", "template"),
    [
        ("llama", "{{ messages[-1].content | lower }}"),
        ("llama", "{% for m in messages %}{{ loop.revindex }}. {{ m.content }}{% endfor %}"),
        ("nemotron_h", CHATML),
        ("gemma4", CHATML),
        ("qwen3", CHATML),  # with GPT-2's splitting
    ],
)
def test_no_modelfile_ships_that_would_give_other_prompts(
    architecture, template, tokenizer, tmp_path, capsys
):
    assert modelfile_for(tokenizer, tmp_path).exists()
    tokenizer.chat_template = template
    assert not modelfile_for(tokenizer, tmp_path, architecture=architecture).exists()
    assert "has no Modelfile" in capsys.readouterr().err


def test_the_templates_switches_apply(tokenizer, tmp_path):
    tokenizer.chat_template = real_template("qwen3")
    assert "<think>" not in modelfile_for(tokenizer, tmp_path).read_text()
    amend_template(tokenizer, (), {"enable_thinking": False})
    unthinking = modelfile_for(tokenizer, tmp_path)
    assert "<think>\n\n</think>" in unthinking.read_text()


@pytest.fixture(scope="module")
def ollama(tiny_llama, tmp_path_factory):
    """Gives, for a tokenizer, a function from a chat to the prompt that Ollama makes of it."""
    home = tmp_path_factory.mktemp("ollama")

    def create(tokenizer, gguf=None, **options):
        post = load(modelfile_for(tokenizer, home, gguf or tiny, **options))

        def prompt(messages, tools=None):
            body = {"model": "tiny", "messages": messages, "tools": tools, "stream": False}
            body |= {"_debug_render_only": True, "options": {"num_thread": 1}}
            return post("/api/chat", body)["_debug_info"]["rendered_template"]

        prompt.post = post
        return prompt

    with serving_ollama(home) as load:
        tiny = export(tiny_llama, "tiny", QuantizingConfig(), Store(home / "store")).path
        yield create


@pytest.mark.parametrize("name", ["smollm2", "llama3_2", "qwen3", "gemma3", "awkward"])
def test_ollama_makes_the_same_prompts(name, ollama, tokenizer):
    tokenizer.chat_template = AWKWARD_TEMPLATE if name == "awkward" else real_template(name)
    prompt = ollama(tokenizer)
    for chat in CHATS:
        assert prompt(chat) == render_prompt(tokenizer, chat)


def test_a_history_that_ollama_has_cut_starts_at_the_next_question(ollama, tokenizer):
    tokenizer.chat_template = real_template("smollm2")
    assert ollama(tokenizer)([ANSWER, MORE]) == render_prompt(tokenizer, [MORE])


def as_ollama_writes(text):
    """Ollama writes properties and arguments itself, with no spaces."""
    properties = TOOLS[0]["function"]["parameters"]["properties"]
    text = text.replace(json.dumps(properties), json.dumps(properties, separators=(",", ":")))
    return text.replace('{"a": ', '{"a":')


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "smollm2", None])
def test_ollama_lists_tools_and_replays_calls(name, ollama, tokenizer):
    tokenizer.chat_template = name and real_template(name)
    amend_template(tokenizer, ["tools", "calls", "results"])
    prompt = ollama(tokenizer)
    nothing = {"type": "object", "properties": {}}
    waiting = {"name": "wait", "description": 'Says "no".', "parameters": nothing}
    tools = [*TOOLS, {"type": "function", "function": waiting}]
    for chat in TOOL_CHATS:
        assert prompt(chat, tools) == as_ollama_writes(render_prompt(tokenizer, chat, tools))


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2"])
def test_the_tools_of_training_are_listed_as_trained_whether_sent_or_not(name, ollama, tokenizer):
    inner = {"y": {"type": ["string", "null"]}, "b": {"anyOf": [{"type": "string"}]}}
    properties = {
        "z": {"description": 'a<b "é"', "type": "integer", "minimum": 1, "enum": [1, 2]},
        "a": {"type": "array", "items": {"type": "string", "description": "x"}},
        "o": {"type": "object", "required": ["y"], "properties": inner},
    }
    schema = {"type": "object", "properties": properties, "required": ["z"]}
    functions = [
        {"name": "move", "description": "Moves.", "parameters": schema},
        {"name": "wait", "parameters": {"type": "object", "properties": {}}},
    ]
    trained = [{"type": "function", "function": function} for function in functions]
    tokenizer.chat_template = real_template(name)
    amend_template(tokenizer, ["tools", "calls"], system="Obey.", tools=trained)
    prompt = ollama(tokenizer)
    for chat in CHATS:
        assert prompt(chat) == prompt(chat, trained) == render_prompt(tokenizer, chat, trained)
    properties["z"]["enum"] = [7]
    assert '"enum":[7]' in prompt([ASK], trained)


def test_ollama_lists_tools_that_the_template_indents(ollama, tokenizer):
    tokenizer.chat_template = real_template("llama3_2")
    chat = TOOL_CHATS[2]
    indented = json.dumps(TOOLS[0], indent=4, ensure_ascii=False)
    before, after = render_prompt(tokenizer, chat, TOOLS).split(indented)
    prompt = ollama(tokenizer)(chat, TOOLS)
    assert json.loads(prompt.removeprefix(before).removesuffix(as_ollama_writes(after))) == TOOLS[0]


def test_ollama_refuses_tools_that_the_template_would_drop(ollama, tokenizer):
    with pytest.raises(HTTPError) as refusal:
        ollama(tokenizer)([ASK], TOOLS)
    assert b"does not support tools" in refusal.value.read()


def test_ollama_returns_a_reply_as_a_call(ollama, tiny_llama, tokenizer, tmp_path, exported):
    amend_template(tokenizer, ["tools", "calls"])
    text = Renderer(tokenizer)([ASK, calling(8)], TOOLS, prompt=False)
    ids = torch.tensor([tokenizer.encode(text)])
    labels = ids.clone()
    labels[0, : len(tokenizer.encode(render_prompt(tokenizer, [ASK], TOOLS)))] = -100
    model = AutoModelForCausalLM.from_pretrained(tiny_llama)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(100):  # until it has this one answer by heart
        loss = model(ids, labels=labels).loss
        if loss < 0.02:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    post = ollama(tokenizer, exported(save(tmp_path / "model", model, tokenizer))).post
    body = {"model": "tiny", "messages": [ASK], "tools": TOOLS, "stream": False}
    options = {"num_thread": 1, "num_predict": 100}
    reply = post("/api/chat", body | {"options": options})
    (call,) = reply["message"]["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("add", {"a": 8})
    assert reply["done_reason"] == "stop"


@pytest.mark.parametrize("name", ["llama", "qwen3"])  # Ollama 0.24 has its own engine for Qwen 3
def test_a_plain_request_gets_the_greedy_reply_on_both_routes(name, ollama, tmp_path, exported):
    tokenizer = byte_level(QWEN2)
    model = random_model(name, len(tokenizer), tie_word_embeddings=False)
    wanted = greedy_reply(model, tokenizer, [ASK])
    post = ollama(tokenizer, exported(save(tmp_path / "model", model, tokenizer))).post
    body = {"model": "tiny", "messages": [ASK], "stream": False}

    def reply(**options):
        return post("/api/chat", body | {"options": {"num_predict": 8, **options}})["message"]

    assert reply()["content"] == wanted
    (choice,) = post("/v1/chat/completions", body | {"max_tokens": 8})["choices"]
    assert choice["message"]["content"] == wanted
    assert reply(temperature=1, top_k=40, seed=1)["content"] != wanted


def test_a_long_chat_is_not_cut(ollama, tokenizer, tmp_path, exported):
    model = random_model("llama", len(tokenizer), max_position_embeddings=8192)
    file = exported(save(tmp_path / "model", model, tokenizer))
    chat = [say("user", "~" * 4500), ANSWER, MORE]
    assert ollama(tokenizer, file, context=5000)(chat) == render_prompt(tokenizer, chat)


@pytest.fixture(scope="module")
def gemma4(pieces, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("gemma4"), from_pieces(pieces, "none")
    sizes = {"head_dim": 64, "global_head_dim": 128, "hidden_size_per_layer_input": 32}
    model = random_model(
        "gemma4_text",
        len(tokenizer),
        layer_types=["sliding_attention", "full_attention"],
        vocab_size_per_layer_input=len(tokenizer),
        **sizes,
    )
    save(folder / "model", model, tokenizer)
    file = export(folder / "model", "gemma", QuantizingConfig(), Store(folder))
    tokenizer.add_special_tokens({"bos_token": "<bos>"})  # as Ollama's renderer spells it
    return tokenizer, file.path


@pytest.mark.parametrize("system", [None, 'Say "yes"\n\tor no, {{ .x }} é.'])
@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2"])
def test_ollama_makes_gemma_4s_prompts_with_training_s_system(name, system, ollama, gemma4):
    tokenizer, file = gemma4
    tokenizer.chat_template = real_template(name)
    amend_template(tokenizer, (), system=system)
    prompt = ollama(tokenizer, file)
    for chat in CHATS:
        assert prompt(chat) == render_prompt(tokenizer, chat)
