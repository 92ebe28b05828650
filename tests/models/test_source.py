"""Downloading with the real client, from a stand-in for the Hub."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from cogexp.errors import ModelError
from cogexp.models import source

TOOL_USE = "additional_chat_templates/tool_use.jinja"


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        commit = digest(json.dumps(files))
        if "/resolve/" in path:
            body = files[path.partition(f"{commit}/")[2]]
        elif "/tree/" in path:
            entries = [{"path": n, "size": len(x), "oid": digest(x)} for n, x in files.items()]
            body = json.dumps([{"type": "file", **entry} for entry in entries])
        else:
            body = json.dumps({"id": "me/model", "sha": commit})
        self.send_response(200)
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
    source._download.cache_clear()
    return source.locate(name)


@pytest.fixture
def files(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        names = "README.md", "config.json", "model.safetensors", "onnx/config.json", TOOL_USE
        server.files = {name: name for name in names}
        point_at(server.server_port, monkeypatch)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.files
        server.shutdown()


def test_named_templates_come_too_and_the_key_follows_only_what_is_fetched(files):
    first = locate()
    fetched = {path.relative_to(first.folder).as_posix() for path in first.folder.rglob("*.*")}
    assert fetched == {"config.json", "model.safetensors", TOOL_USE}
    files["README.md"] = "better words"
    assert locate().key == first.key
    files["model.safetensors"] = "better weights"
    assert locate().key != first.key


def test_a_hub_that_never_answers_leaves_the_cache_in_use(files, monkeypatch):
    online = locate()
    monkeypatch.setattr(source, "_SECONDS_TO_ANSWER", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        point_at(mute.getsockname()[1], monkeypatch)
        assert locate() == online
        with pytest.raises(ModelError, match="timed out"):
            locate("me/other")
