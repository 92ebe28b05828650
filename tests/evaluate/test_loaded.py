import json
import math
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import psutil
import pytest
import torch

import cogexp
from cogexp.cli import main
from cogexp.runtime.chat.renderer import Renderer
from tests.conftest import ROOT
from tests.evaluate.pupil import CHATS, ORDERS, TOOLS, says

ANSWERS = {x["messages"][1]["content"]: x["messages"][2]["content"] for x in ORDERS}


@pytest.fixture(scope="module")
def model(pupil):
    with cogexp.load(pupil.f16.path, system="game", max_reply_tokens=64, threads=1) as loaded:
        yield loaded


def greedy(pupil, messages, most=64):
    """transformers' reply, and its probability."""
    prompt = Renderer(pupil.tokenizer)(messages, None, prompt=True)
    ids, written, probability = pupil.tokenizer.encode(prompt), [], 1.0
    while len(written) < most:
        with torch.no_grad():
            best = pupil.model(torch.tensor([ids + written])).logits[0, -1].softmax(0).max(0)
        probability *= best.values.item()
        if best.indices.item() == pupil.tokenizer.convert_tokens_to_ids("<|im_end|>"):
            break
        written.append(best.indices.item())
    return pupil.tokenizer.decode(written), probability


def test_replies_and_confidence_are_those_of_transformers_whatever_was_asked_before(pupil, model):
    game, turns = says("game", "system"), [says("state", "user"), says(ANSWERS["state"])]
    for prompt, history, before in [
        ("state", (), []),
        ("attack", [("state", ANSWERS["state"])], turns),
        ("attack", turns, turns),
        ("attack", None, []),
        ("attack", (), []),
    ]:
        reply = model.ask(prompt, history)
        text, probability = greedy(pupil, [game, *before, says(prompt, "user")])
        assert (reply, reply.confidence) == (text, pytest.approx(probability, rel=0.03))
    assert pickle.loads(pickle.dumps(reply)).confidence == reply.confidence


def test_confidence_is_that_of_llama_servers_logprobs(
    pupil, model, llama_tool, monkeypatch, tmp_path
):
    llama_tool("llama-server")
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from check_server import serving

    prompts = ["state", "attack", "attack the"]
    answer, kept = says(ANSWERS["attack"]), tmp_path / "replies.jsonl"
    rows = [{"messages": [says("game", "system"), says(x, "user"), answer]} for x in prompts]
    cogexp.score(pupil.f16.path, data=rows, replies=kept, max_reply_tokens=64)
    scored = [json.loads(line)["confidence"] for line in kept.read_text().splitlines()]
    ways = model.predict(prompts), cogexp.predict(pupil.f16.path, rows, max_reply_tokens=64), scored
    with serving(pupil.f16.path) as client:
        for prompt, batched, predicted, in_scoring in zip(prompts, *ways, strict=True):
            (choice,) = client.chat.completions.create(
                model="",
                messages=[says("game", "system"), says(prompt, "user")],
                temperature=0,
                max_tokens=64,
                logprobs=True,
            ).choices
            logprob, alone = sum(x.logprob for x in choice.logprobs.content), model.ask(prompt)
            assert alone == batched == choice.message.content
            ours = [math.log(x.confidence) for x in (alone, batched, predicted)]
            assert [*ours, math.log(in_scoring)] == pytest.approx([logprob] * 4, rel=0.01)
            assert len(choice.logprobs.content) == len(pupil.tokenizer.encode(alone)) + 1


def test_each_row_gets_its_own_reply_or_none(model, capsys):
    replies = model.predict(["state", "", "go " * 5000, None, "attack"])
    assert replies == [ANSWERS["state"], None, None, None, ANSWERS["attack"]]
    assert "3 of 5 rows got no reply (first: row 2: it holds no" in capsys.readouterr().err
    table = pd.DataFrame({"question": ["attack", "", "state"]})
    assert model.predict(table) == [ANSWERS["attack"], None, ANSWERS["state"]]
    assert model.predict(ORDERS) == list(ANSWERS.values())
    assert model.predict([]) == []


def test_threads_get_their_own_replies(model):
    prompts = list(ANSWERS) * 20
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(model.ask, prompts)) == [ANSWERS[x] for x in prompts]


def test_a_crash_or_an_interrupt_costs_one_call(pupil):
    def interrupt(_):
        raise KeyboardInterrupt

    def abort(_):
        for child in set(psutil.Process().children()) - others:
            child.send_signal(signal.SIGABRT)

    others = set(psutil.Process().children())
    with (
        cogexp.load(pupil.f16.path, temperature=50, max_reply_tokens=3000) as wild,
        pytest.raises(cogexp.CogexpError, match=r"crashed \(SIGABRT\) while replying"),
    ):
        for _ in range(9):  # a reply may end before the signal comes
            wild.stream("state", (), abort)
    with cogexp.load(pupil.f16.path, system="game") as model:
        with pytest.raises(KeyboardInterrupt):
            model.stream("state", (), interrupt)
        assert model.ask("attack") == ANSWERS["attack"]
        (child,) = set(psutil.Process().children()) - others
        child.kill()
        child.wait()
        assert model.ask("state") == ANSWERS["state"]
    assert set(psutil.Process().children()) == others
    with pytest.raises(cogexp.CogexpError, match="has been closed"):
        model.ask("state")


def test_an_unclosed_model_needs_no_torch_and_ends_in_silence(pupil):
    code = (
        "import sys, cogexp; model = cogexp.load(sys.argv[1], system='game'); "
        "print(model.ask('state'), *{'torch', 'transformers', 'llama_cpp'} & set(sys.modules))"
    )
    command = [sys.executable, "-X", "dev", "-c", code, pupil.f16.path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, ANSWERS["state"] + "\n", "")


def test_ask_takes_a_history_with_calls(pupil, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    history = CHATS[1]["messages"]
    messages = [*history, says("go 7", "user")]
    with cogexp.load(pupil.f16.path, max_reply_tokens=4) as model:
        assert model.ask("go 7", history) == greedy(pupil, messages, 4)[0]
    reply = cogexp.ask(pupil.f16.path, "go 7", tools=tmp_path / "tools.json")
    assert reply == '<call>{"name": "move", "args": {"x": 7}}</call>'


def test_chat_remembers_and_starts_llama_cpp_once(pupil, model, monkeypatch, capsys):
    second = model.ask("attack", [("state", ANSWERS["state"])])
    started, popen = [], subprocess.Popen.__init__
    monkeypatch.setattr(
        subprocess.Popen, "__init__", lambda *a, **k: started.append(a) or popen(*a, **k)
    )
    lines = iter(["state", "attack", "/new", "attack", "/quit"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    assert main(["chat", str(pupil.f16.path), "--system=game", "--max-reply-tokens=64"]) == 0
    assert capsys.readouterr().out == f"{ANSWERS['state']}\n{second}\n{ANSWERS['attack']}\n"
    assert len(started) == 1


def test_wrong_calls_are_refused_in_words(pupil, model):
    for history, message in [
        ("hi", "must be a list, and not str"),
        (["hi", "ok"], "item 1, is 'hi'"),
        ([("a", "b"), ("a", None)], "item 2"),
        ([{"role": "bard", "content": "a"}], 'item 1: the role "bard" is not known'),
    ]:
        with pytest.raises(cogexp.CogexpError, match=message):
            model.ask("state", history)
    with pytest.raises(cogexp.CogexpError, match="the context holds 4,096"):
        model.ask("go " * 5000)
    with pytest.raises(cogexp.CogexpError, match="For one text there is ask"):
        model.predict("state")
    for options, message in [({"threads": 0}, "at least 1"), ({"thread": 1}, "mean threads")]:
        with pytest.raises(cogexp.CogexpError, match=message):
            cogexp.load(pupil.f16.path, **options)
