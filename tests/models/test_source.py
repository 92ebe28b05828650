"""Downloading with the real client, from a stand-in for the Hub."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import _http

from cogexp.core.errors import ModelError
from cogexp.models import source

TOOL_USE = "additional_chat_templates/tool_use.jinja"


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        commit = digest(json.dumps(files))
        name = path.partition("/resolve/main/")[2]
        # Like some mirrors, it has no listing, and does not say why a file is missing.
        status, body = (200, files[name]) if name in files else (404, "")
        status, body = files.get("refusal", (status, body))
        if failures := self.server.failures.get((self.command, name)):
            status, body = failures.pop(), "Try again"
        self.send_response(status)
        self.send_header("X-Request-Id", "Root=1-abc")
        if status > 404:
            self.send_header("X-Error-Message", body)
        headers = {"ETag": digest(body), "X-Repo-Commit": commit, "Content-Length": len(body)}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def point_at(port, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
    template = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf_api.api, "endpoint", constants.ENDPOINT)


def locate(name="me/model"):
    source.download.cache_clear()
    return source.locate(name)


@pytest.fixture
def failures(monkeypatch):
    """By method and file, the statuses that come before the true answer."""
    for module in (_http, source):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=lambda seconds: None))
    return {}


@pytest.fixture
def files(failures, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        names = "README.md", "config.json", "model.safetensors", "onnx/config.json", TOOL_USE
        server.files = {name: name for name in names}
        server.failures = failures
        point_at(server.server_port, monkeypatch)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.files
        server.shutdown()


def test_named_templates_come_too_and_the_key_follows_only_what_is_fetched(files):
    first = locate()
    fetched = {path.relative_to(first.folder).as_posix() for path in first.folder.rglob("*.*")}
    assert fetched == {"config.json", "model.safetensors", "README.md", TOOL_USE}
    files["README.md"] = "better words"
    assert locate().key == first.key
    files["model.safetensors"] = "better weights"
    assert locate().key != first.key


def test_a_hub_that_never_answers_leaves_the_cache_in_use(files, monkeypatch):
    online = locate()
    monkeypatch.setattr(source, "_SECONDS_TO_ANSWER", 0.1)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        point_at(mute.getsockname()[1], monkeypatch)
        assert locate() == online
        with pytest.raises(ModelError, match="timed out"):
            locate("me/other")


def test_a_whole_model_in_shards_loads_from_a_hub_without_a_listing(files):
    del files["model.safetensors"]
    index = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})
    files |= {"model.safetensors.index.json": index, "one.safetensors": "1"}
    with pytest.raises(ModelError, match="a shard"):
        locate()
    files["two.safetensors"] = "2"
    assert (locate().folder / "two.safetensors").read_text() == "2"


def test_a_refusal_gives_the_servers_whole_message_and_no_request_id(files):
    said = "This organization requires single sign-on. " * 3 + "Ask its owner"
    files["refusal"] = (451, said)
    with pytest.raises(ModelError) as caught:
        locate()
    assert f"HTTP 451: {said}" in str(caught.value)
    assert "Root=" not in str(caught.value)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("name", ["config.json", "merges.txt", "model.safetensors"])
def test_a_passing_refusal_is_tried_again(files, failures, status, method, name):
    files["merges.txt"] = "merges.txt"
    failures[method, name] = [status] * 3
    assert (locate().folder / name).read_text() == name
    assert failures[method, name] == []


def test_a_passing_refusal_does_not_hide_weights_that_the_cache_lacks(files, failures):
    source.download.cache_clear()
    source.locate("me/model", weights=False)
    failures["HEAD", "config.json"] = [429]
    assert (locate().folder / "model.safetensors").exists()


def test_a_lasting_refusal_leaves_the_cache_in_use_and_is_otherwise_reported(files):
    online = locate()
    files["refusal"] = (503, "Down for repairs")
    assert locate() == online
    with pytest.raises(ModelError, match="HTTP 503: Down for repairs"):
        locate("me/other")
