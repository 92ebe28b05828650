"""The tutorial and the page for a browser, each taken from the manual and run."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

import cogexp
from cogexp.core.results import read_result
from tests.conftest import ROOT
from tests.making.task_model.tasks import ACTS, LABELLED, save_tiny_encoder
from tests.report import test_page

browser = test_page.browser
RECIPE = (ROOT / "docs" / "browser.md").read_text(encoding="utf-8")

QUEUES = dict(zip(ACTS, ("delivery", "returns", "account"), strict=True))


def logged(at, row):
    """An easy ticket: the bundled ones take a real encoder, and minutes."""
    order = str(at % 7 + 1) if at % 2 else None
    turn = {"role": "user", "content": row["text"] + (f" {order}" if order else "")}
    request = {"model": "big", "messages": [{"role": "system", "content": "Reply in JSON."}, turn]}
    request |= {"response_format": {"type": "json_object"}, "temperature": 0, "max_tokens": 50}
    answer = json.dumps({"queue": QUEUES[row["label"]], "order_id": order})
    choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}
    return {"request": request, "response": {"choices": [choice]}}


CALLS = [logged(at, row) for at, row in enumerate(LABELLED)]
TEST_CALLS = [logged(at, x | {"text": x["text"] + " thanks"}) for at, x in enumerate(LABELLED[::6])]


def follow(*arguments):
    command = [sys.executable, ROOT / "scripts" / "check_tutorial.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def quickly(tmp_path_factory):
    encoder = save_tiny_encoder(tmp_path_factory.mktemp("encoder"))
    limits = "shrink.effort=0.08", "pick.accuracy_tolerance=0.5", "logger=none"
    return f"shrink.encoder={encoder}", *limits


@pytest.fixture(scope="module")
def router(quickly, llama_tool, tmp_path_factory):
    llama_tool("llama-server")
    folder = tmp_path_factory.mktemp("tutorial")
    files = {
        "calls.jsonl": map(json.dumps, CALLS),
        "test.jsonl": map(json.dumps, TEST_CALLS),
        "unanswered.csv": ["ticket", *(f"{x} soon" for own in ACTS.values() for x in own)],
        "off_topic.csv": ["ticket", "what a lovely morning", "zebra crossing"],
    }
    tickets = tmp_path_factory.mktemp("tickets")
    for name, lines in files.items():
        (tickets / name).write_text("\n".join(lines))
    places = f"--folder={folder}", f"--tickets={tickets}"
    said = follow("--part=2", *places, *quickly, "fallback.rate=0.3")
    return folder / "part2" / "outputs" / "router", said


def test_the_first_part_ends_with_a_served_reply(tiny_llama, llama_tool):
    llama_tool("llama-server")
    job = f"model.name={tiny_llama}", "optimizer.lr=1e-3", "logger=none", "gguf_eval.quant=[]"
    said = follow("--part=1", *job)
    # So small a model may misspell its label.
    assert re.search(r'"content":"[a-z]+"', said) and '"stop"' in said
    assert re.search(r'"id","message","reply".*\n"101",', said) and "Ship " in said


def test_the_second_parts_client_gets_what_was_scored_and_sends_on_the_rest(router):
    run, said = router
    counts = {name: int(x) for name, x in re.findall(r"^(.+): (\d+) of \d+ \(", said, re.M)}
    scores = read_result(run).pick.scores
    exact, sent_on = counts["Exact, of all test rows"], counts["Sent on by the client"]
    # Two builds of llama.cpp may break a near tie differently.
    assert 10 < exact == pytest.approx(len(TEST_CALLS) * scores["json_match"].value, abs=2)
    assert 0 < sent_on == pytest.approx(len(TEST_CALLS) - counts["Answered"], abs=1)
    assert counts["Exact through the client"] == pytest.approx(exact + sent_on, abs=1)


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    if shutil.which("npm") is None:
        pytest.skip("node's npm is not on PATH")
    folder = tmp_path_factory.mktemp("browser")
    command = re.search(r"^npm install .*", RECIPE, re.M)[0].split()
    env = os.environ | {"npm_config_fetch_retries": "0", "npm_config_audit": "false"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if re.search("ENOTFOUND|EAI_AGAIN|ECONNREFUSED", done.stderr):
        pytest.skip("npm cannot reach its registry")
    assert done.returncode == 0, done.stderr
    page = re.search(r"```html\n(.*?)```", RECIPE, re.S)[1]
    (folder / "site" / "index.html").write_text(page, encoding="utf-8")
    handler = partial(SimpleHTTPRequestHandler, directory=folder / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield folder / "site", f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def in_bytes(router):
    return router[0], [call["request"]["messages"][1]["content"] for call in TEST_CALLS]


@pytest.fixture
def in_word_pieces(quickly, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cogexp.run("+experiment=smallest", *quickly, data=LABELLED)
    return result.folder, [row["text"].title() + ", José!" for row in LABELLED[::10]]


@pytest.mark.parametrize("model", ["in_word_pieces", "in_bytes"])
def test_the_web_page_replies_as_llama_cpp_does(model, site, browser, request):
    (folder, url), (run, texts) = site, request.getfixturevalue(model)
    shutil.copy(run / read_result(run).pick.path, folder / "model.gguf")
    with cogexp.load(run) as loaded:
        replies = {text: loaded.ask(text) for text in texts}
    # WebAssembly rounds differently, so each reply is asked for where it is least of a tie.
    surest = {str(replies[x]): x for x in sorted(texts, key=lambda x: replies[x].confidence)}
    due = sorted(surest, key=lambda x: -replies[surest[x]].confidence)[:6]
    page, fetched, shown = browser.new_page(), [], []
    page.on("request", lambda x: fetched.append(x.url))
    page.goto(url)
    for reply in due:
        page.fill("textarea", surest[reply])
        page.click("button")
        page.wait_for_selector("button:enabled")
        shown.append(page.locator("output").text_content())
    page.close()
    assert shown == due and len(due) >= 3
    assert all(x.removeprefix("blob:").startswith(url) for x in fetched)
