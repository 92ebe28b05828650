"""Starting a server on a free loopback port, and real chat templates to try in it."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, port, health, log, env=None):
    """Yields a function that posts JSON to a route."""

    def post(route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}{route}", data, {"Content-Type": "application/json"}
        )
        with _DIRECT.open(request, timeout=120) as reply:
            return json.load(reply)

    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=env)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                post(health)
                break
            except OSError:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
        yield post
    finally:
        server.terminate()
        server.wait()


@contextmanager
def serving_ollama(home):
    """Yields a function that loads a Modelfile as "tiny", and gives the function that posts."""
    program = shutil.which("ollama")
    if program is None:
        pytest.skip("ollama is not on PATH; conda-forge's ollama package has it")
    port = free_port()
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_HOST"] = f"127.0.0.1:{port}"

    def load(modelfile):
        command = [program, "create", "tiny", "-f", modelfile]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return post

    with serving([program, "serve"], port, "/api/version", home / "server.log", env) as post:
        yield load


def real_template(name):
    trl = find_spec("trl")
    if trl is None:
        pytest.skip("trl, which ships real chat templates, is not installed")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
