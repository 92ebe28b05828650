"""Ask llama-server tool cases through the openai client, and compare its verdicts with cogexp's.

python scripts/check_server.py RUN/gguf/Q8_0.gguf chats.jsonl [--cases 32]
"""

import argparse
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import openai

from cogexp.core import console
from cogexp.evaluate.cases import Case
from cogexp.evaluate.side_by_side import Settings, score_files
from cogexp.evaluate.tool_calls.calls import Call, CallFormat
from cogexp.evaluate.tool_calls.suites import load_suite
from cogexp.evaluate.tool_calls.verdicts import judge
from cogexp.runtime.llama.jobs import default_threads

# The server has parsed the calls already, so any format will do to hand them to the judge.
PARSED = CallFormat(opening="<parsed>", closing="</parsed>")


@contextmanager
def serving(gguf: Path) -> Iterator[openai.OpenAI]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "-m", gguf, "--jinja", "--host", "127.0.0.1", "--port", port]
    command += ["--threads", default_threads(), "--ctx-size", 4096, "--parallel", 1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            while not is_ready(client):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"llama-server ended:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield client
        finally:
            server.kill()
            server.wait()


def is_ready(client: openai.OpenAI) -> bool:
    with suppress(openai.APIError):  # refused, or still loading
        greeting = [{"role": "user", "content": "Hi"}]
        return bool(client.chat.completions.create(model="", messages=greeting, max_tokens=1))
    return False


def ask(client: openai.OpenAI, case: Case) -> tuple[bool, bool, str]:
    """Whether the server's answer is right, whether it has parsed calls, and what it was."""
    try:
        choice = client.chat.completions.create(
            model="",
            messages=case.messages,
            tools=case.tools or openai.omit,
            parallel_tool_calls=True if case.tools else openai.omit,
            temperature=0,
            max_tokens=256,
        ).choices[0]
        parsed = [item.function for item in choice.message.tool_calls or []]
        calls = [Call(item.name, json.loads(item.arguments)) for item in parsed]
    except (openai.APIStatusError, ValueError) as error:
        return False, False, f"error: {error}"
    reply = PARSED.write(calls) or choice.message.content or ""
    verdict = judge(case, case.format or PARSED, reply, choice.finish_reason != "length")
    return verdict.correct, bool(calls), reply


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gguf", type=Path)
    parser.add_argument("tools", help="as for cogexp evaluate --tools")
    parser.add_argument("--mcp", help="as for cogexp evaluate --mcp")
    parser.add_argument("--cases", type=int, help="ask a fixed sample of this many")
    options = parser.parse_args()
    if not shutil.which("llama-server"):
        sys.exit("llama-server is not on PATH; conda-forge's llama.cpp package has it.")

    cases = load_suite(options.tools, options.mcp, options.cases).cases
    (scored,) = score_files([options.gguf], None, Settings(cases=cases))
    if not scored.lines:
        return 1
    with serving(options.gguf) as client:
        answers = [ask(client, case) for case in cases]
    agreed = 0
    for line, (correct, _, reply) in zip(scored.lines, answers, strict=True):
        agreed += line.correct == correct
        if line.correct != correct:
            print(console.printable(f"{line.source}: {line.prompt!r}"))
            print(console.printable(f"  cogexp ({line.reason or 'right'}): {line.reply!r}"))
            print(console.printable(f"  server ({'right' if correct else 'wrong'}): {reply!r}"))
    ours, theirs = sum(bool(line.correct) for line in scored.lines), sum(a[0] for a in answers)
    print(f"Of {len(cases)} cases, {ours} are right in cogexp and {theirs} in llama-server.")
    print(
        f"It returned parsed tool_calls for {sum(a[1] for a in answers)}. {agreed} verdicts agree."
    )
    return 0 if agreed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
