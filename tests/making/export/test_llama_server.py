"""llama-server has its own template engine, and is another build of llama.cpp."""

import pytest

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.making.export.splitting import probe_chats
from cogexp.making.export.stage import export
from cogexp.making.quantize.stage import quantize
from cogexp.runtime.chat.amend import amend_template
from cogexp.runtime.chat.renderer import encode
from tests.making.export.models import from_pieces, random_model, save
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
