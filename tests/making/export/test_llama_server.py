"""llama-server has its own template engine, and is another build of llama.cpp."""

import pytest

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.making.export.splitting import probe_chats
from cogexp.making.export.stage import export
from cogexp.making.quantize.stage import quantize
from cogexp.runtime.chat.amend import amend_template
from cogexp.runtime.chat.renderer import encode
from cogexp.runtime.llama.header import read_header
from tests.making.export.models import from_pieces, greedy_reply, random_model, save
from tests.making.export.servers import free_port, real_template, serving


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "gpt2"])
def test_the_server_feeds_the_prompt_that_training_saw(
    name, llama_tool, tokenizer, pieces, tmp_path
):
    server = llama_tool("llama-server")
    if name == "qwen2":
        tokenizer.chat_template = real_template("qwen2_5")
    elif name == "gemma3":
        tokenizer = from_pieces(pieces, "none", real_template("gemma3"))
    else:
        tokenizer.chat_template = None
        amend_template(tokenizer, ["tools"])
    folder = save(tmp_path / "model", random_model(name, len(tokenizer)), tokenizer)
    cfg, store = QuantizingConfig(), Store(tmp_path / "store")
    file = quantize(export(folder, name, cfg, store), folder, "Q4_K_M", cfg, None, store)

    port = free_port()
    command = [server, "-m", file.path, "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    command += ["-t", "1", "--no-warmup"]
    with serving(command, port, "/health", tmp_path / "server.log") as post:
        chats = probe_chats(tokenizer)
        assert len(chats) == 4
        for chat in chats:
            body = {"messages": chat.messages} | ({"tools": chat.tools} if chat.tools else {})
            prompt = post("/apply-template", body)["prompt"]
            ids = post("/tokenize", {"content": prompt, "add_special": True})["tokens"]
            assert prompt == chat.prompt.removeprefix("<s>")  # the server adds BOS as an id
            assert ids == encode(tokenizer, chat.prompt)


@pytest.mark.parametrize("name", ["llama", "olmo2"])  # the second goes through the converter
def test_a_plain_request_gets_the_greedy_reply(name, llama_tool, tokenizer, tmp_path, exported):
    model, chat = random_model(name, len(tokenizer)), [{"role": "user", "content": "8 + 9?"}]
    wanted = greedy_reply(model, tokenizer, chat, 16)
    model.generation_config.update(do_sample=True, temperature=0.7, repetition_penalty=3.0, top_k=9)
    file = exported(save(tmp_path / "model", model, tokenizer))

    port = free_port()
    command = [llama_tool("llama-server"), "-m", file, "--port", str(port), "-t", "1"]
    with serving(command, port, "/health", tmp_path / "server.log") as post:

        def reply(**settings):
            body = {"messages": chat, "max_tokens": 16, **settings}
            return post("/v1/chat/completions", body)["choices"][0]["message"]["content"]

        assert reply() == wanted
        assert reply(temperature=0.8, seed=1) != wanted
    assert "general.sampling.top_k" not in read_header(file).metadata


def test_a_model_of_plain_text_keeps_the_servers_sampling(tokenizer, tmp_path, exported):
    tokenizer.chat_template = None
    file = exported(save(tmp_path / "model", random_model("llama", len(tokenizer)), tokenizer))
    assert not any("sampling" in key for key in read_header(file).metadata)
