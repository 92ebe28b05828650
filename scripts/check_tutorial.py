"""Runs the commands and the code of docs/tutorial.md, and its notebook.

The second part's hosted model is a local stand-in, which gives the logged answers.
llama-server must be on PATH.
"""

import argparse
import csv
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"


def blocks(part: str, language: str) -> str:
    return "".join(re.findall(rf"```{language}\n(.*?)```", part, re.DOTALL))


@contextmanager
def commands_run(part: str, overrides: list[str], folder: Path) -> Iterator[None]:
    """A server that they leave running lasts as long as the context."""
    commands = blocks(part, "sh").replace("hydra.run.dir", f"{shlex.join(overrides)} hydra.run.dir")
    shell = subprocess.Popen(["bash", "-ec", commands], cwd=folder, process_group=0)
    try:
        if shell.wait():
            sys.exit(f"A command of the tutorial ended with status {shell.returncode}.")
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGTERM)


def from_a_table(part: str, overrides: list[str], folder: Path) -> None:
    shutil.copytree(DOCS / "tutorial", folder / "docs/tutorial", dirs_exist_ok=True)
    cells = json.loads((DOCS / "tutorial/tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code = code.replace("run(*job", f"run(*job, *{overrides!r}")
    with commands_run(part, overrides, folder):
        subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


@contextmanager
def stand_in(calls: list[dict[str, Any]]) -> Iterator[list[Any]]:
    """Where `OpenAI()` looks for the hosted model. Yields the requests that reach it."""
    received: list[Any] = []

    class Hosted(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            response = next(x["response"] for x in calls if x["request"] == received[-1])
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

    with HTTPServer(("127.0.0.1", 0), Hosted) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="none")
        yield received
        server.shutdown()


def from_logs(part: str, overrides: list[str], folder: Path) -> None:
    def plainly(ticket: str) -> str:
        messages = [{"role": "user", "content": ticket}]
        return text_of(client["local"].chat.completions.create(model="", messages=messages))

    def text_of(reply: Any) -> str:
        return reply.choices[0].message.content

    def lines(name: str) -> list[str]:
        return (folder / "tickets" / name).read_text(encoding="utf-8").splitlines()

    client: dict[str, Any] = {}
    with commands_run(part, overrides, folder):
        calls = list(map(json.loads, lines("test.jsonl")))
        with stand_in(calls) as sent_on:
            exec(blocks(part, "python"), client)
            routed = [text_of(client["complete"](**call["request"])) for call in calls]
        plain = [plainly(call["request"]["messages"][-1]["content"]) for call in calls]
        stray = [plainly(row["ticket"]) for row in csv.DictReader(lines("off_topic.csv"))]
    due = [call["response"]["choices"][0]["message"]["content"] for call in calls]
    (unsure,) = re.findall(r"fallback\.reply='(.*)'", blocks(part, "sh").replace("\\", ""))
    answered = [(x, y) for x, y in zip(plain, due, strict=True) if x != unsure]
    figures = {
        "Exact, of all test rows": (sum(x == y for x, y in answered), len(due)),
        "Answered": (len(answered), len(due)),
        "Exact, of those answered": (sum(x == y for x, y in answered), len(answered)),
        "Off topic caught": (stray.count(unsure), len(stray)),
        "Sent on by the client": (len(sent_on), len(due)),
        "Exact through the client": (sum(map(str.__eq__, routed, due)), len(due)),
    }
    print()
    for name, (count, total) in figures.items():
        print(f"{name}: {count} of {total} ({count / max(total, 1):.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="for each training")
    parser.add_argument("--part", type=int, choices=(1, 2), help="run this one alone")
    parser.add_argument("--folder", type=Path, help="work here, and keep the runs")
    parser.add_argument("--tickets", type=Path, help="a folder to use in place of the bundled one")
    options = parser.parse_args()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    page = (DOCS / "tutorial.md").read_text(encoding="utf-8").replace("8080", port)
    if options.tickets:
        own = shlex.join(["cp", "-r", f"{options.tickets.resolve()}/.", "tickets"])
        page = re.sub(r"cp -r .*TICKETS.*", lambda _: own, page)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.update(PATH=path, no_proxy="127.0.0.1")
    parts = zip(page.split("\n## ")[1:], (from_a_table, from_logs), strict=True)
    with tempfile.TemporaryDirectory() as temporary:
        for number, (part, follow) in enumerate(parts, 1):
            if options.part in (None, number):
                folder = (options.folder or Path(temporary)) / f"part{number}"
                folder.mkdir(parents=True, exist_ok=True)
                follow(part, options.overrides, folder)


if __name__ == "__main__":
    main()
