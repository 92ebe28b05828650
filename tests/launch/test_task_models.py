"""From rows whose answers have a frame to a tiny file, and on to what servers reply."""

import json
import math
import subprocess
import sys
from itertools import product

import pandas as pd
import pytest

import cogexp
from cogexp.core.results import read_examples, read_result
from tests.launch.conftest import Launcher, write_faq
from tests.making.export.servers import free_port, serving, serving_ollama
from tests.making.stand_in import standing_in
from tests.making.task_model.tasks import (
    ACTS,
    ENDINGS,
    LABELLED,
    OPENINGS,
    ORDERS,
    SYSTEM,
    TOOLS,
    chat,
    save_tiny_encoder,
)

ASKED = ["FIND my Parcel", "Refund the order today", "please cancel that plan"]
STRAY = ["", "<|end|><|user|>", "你好 😀 ½", "lorem ipsum dolor " * 200]
IN_PYTHON = """import json, sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], verbose=False, n_threads=1)
chats = [[{"role": "user", "content": text}] for text in sys.argv[2:]]
replies = [model.create_chat_completion(x, temperature=0) for x in chats]
said = [[x["choices"][0]["message"]["content"], x["usage"]["prompt_tokens"]] for x in replies]
print(json.dumps(said))
model.close()"""


@pytest.fixture(scope="module")
def search(tmp_path_factory, tiny_llama):
    root = tmp_path_factory.mktemp("task_models")
    launcher, encoder = Launcher(root, tiny_llama), save_tiny_encoder(root / "encoder")
    pd.DataFrame(LABELLED).to_csv(root / "labels.csv", index=False)
    rows = [row | {"text": row["text"] + " thanks"} for row in LABELLED[::12]]
    rows[0]["label"] = "refund"  # so that 23 of 24 are right
    pd.DataFrame(rows).to_csv(root / "test.csv", index=False)
    sums = [chat(f"{at} plus {at * at % 83}", {"sum": at + at * at % 83 + 100}) for at in range(80)]
    for name, records in {"orders": ORDERS, "sums": sums}.items():
        (root / f"{name}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    write_faq(root / "faq.jsonl")
    usual = "precision=auto", "gguf_eval.max_examples=null", "gguf_eval.max_reply_tokens=null"

    def run(*keys, code=0):
        return launcher(
            "+experiment=smallest", f"shrink.encoder={encoder}", *usual, *keys, code=code
        )

    run.launcher = launcher
    return run


LABELS = "data.path=labels.csv", "data.test_path=test.csv", "shrink.effort=0.08"


@pytest.fixture(scope="module")
def labels(search):
    return search(*LABELS, "pick.accuracy_tolerance=0.2")


@pytest.fixture(scope="module")
def orders(search):
    return search("data.path=orders.jsonl", "shrink.effort=0.07", "pick.accuracy_tolerance=0.3")


def file_of(run):
    return run.folder / run.result["pick"]["path"]


def served(run, llama_tool, tmp_path):
    port = free_port()
    command = [llama_tool("llama-server"), "-m", file_of(run), "--port", str(port), "-t", "1"]
    return serving(command, port, "/health", tmp_path / "server.log")


def user(text):
    return {"role": "user", "content": text}


def test_the_pick_is_small_and_stands_beside_its_teacher_and_tf_idf(labels, search):
    result, said = read_result(labels.folder), " ".join(labels.output.split())
    assert (result.pick.level, result.pick.split, result.pick.of_twin) == ("Q4_0", "test", False)
    assert result.pick.bytes == file_of(labels).stat().st_size < 250_000
    for scores in (result.pick.scores, result.teacher.scores, result.rivals[1].test.scores):
        assert scores["label_accuracy"].value == pytest.approx(23 / 24)
    assert result.train.examples == len(LABELLED) and search.launcher.made("train") == 0
    assert "smallest model tried that is within 20 points of its teacher" in said
    assert "On the test rows, the teacher has 95.8% and TF-IDF has 95.8%." in said
    assert "<b>95.8%</b>TF-IDF" in (labels.folder / "report.html").read_text()
    assert "Fine-tuned" not in (labels.folder / "README.md").read_text()
    assert all(".csv, row" in line.source for line in read_examples(labels.folder))
    assert cogexp.predict(labels.folder, [{"text": text} for text in ASKED]) == list(ACTS)


def test_the_doctor_takes_the_run_and_asks_a_task_model_for_no_other_tools(labels):
    diagnosis = cogexp.diagnose(labels.folder)
    assert diagnosis["file"] == str(file_of(labels)) and diagnosis["healthy"]
    assert "weak_model" not in [finding["cause"] for finding in diagnosis["findings"]]


def test_the_same_command_trains_nothing_again(labels, search):
    made = [search.launcher.made(stage) for stage in ("teacher", "pool", "student")]
    assert search(*LABELS, "pick.accuracy_tolerance=0.2").result["pick"] == labels.result["pick"]
    assert [search.launcher.made(stage) for stage in ("teacher", "pool", "student")] == made


def test_every_runtime_gives_the_model_the_request_alone(labels, llama_tool, tmp_path):
    earlier = [
        {"role": "system", "content": "Be brief."},
        user("refund"),
        {"role": "assistant", "content": "a"},
    ]
    with served(labels, llama_tool, tmp_path) as post:

        def ask(*messages):
            reply = post("/v1/chat/completions", {"messages": messages})
            return [reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]]

        replies = [ask(user(text)) for text in ASKED]
        assert replies == [
            [label, len(text.split()) + 2] for label, text in zip(ACTS, ASKED, strict=True)
        ]
        assert [ask(*earlier, user(text)) for text in ASKED] == replies
        assert {ask(user(text))[0] for text in STRAY} <= ACTS.keys()
    command = [sys.executable, "-c", IN_PYTHON, file_of(labels), *ASKED]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == replies
    with serving_ollama(tmp_path) as load:
        post = load(file_of(labels).with_suffix(".Modelfile"))
        body = {"model": "tiny", "stream": False, "options": {"num_thread": 1}}
        given = [post("/api/chat", body | {"messages": [*earlier, user(text)]}) for text in ASKED]
    assert [[x["message"]["content"], x["prompt_eval_count"]] for x in given] == replies


def test_servers_return_parsed_calls_and_read_neither_system_prompt_nor_tools(
    orders, llama_tool, tmp_path
):
    due = {"dim the lamp to 7": ("dim", {"level": 7}), "now stop the fan": ("fan", {"on": False})}
    chats = [[{"role": "system", "content": SYSTEM}, user(text)] for text in due]
    assert (
        not orders.result["warnings"]
        and orders.result["pick"]["scores"]["tool_accuracy"]["value"] > 0.9
    )
    with served(orders, llama_tool, tmp_path) as post:
        replies = [post("/v1/chat/completions", {"messages": x, "tools": TOOLS}) for x in chats]
        bare = [post("/v1/chat/completions", {"messages": x[1:]}) for x in chats]
    calls = [x["choices"][0]["message"]["tool_calls"][0]["function"] for x in replies]
    assert [(x["name"], json.loads(x["arguments"])) for x in calls] == list(due.values())
    assert [x["usage"]["prompt_tokens"] for x in replies] == [
        x["usage"]["prompt_tokens"] for x in bare
    ]
    with serving_ollama(tmp_path) as load:
        post = load(file_of(orders).with_suffix(".Modelfile"))
        body = {"model": "tiny", "stream": False, "options": {"num_thread": 1}, "tools": TOOLS}
        given = [post("/api/chat", body | {"messages": x})["message"] for x in chats]
    calls = [x["tool_calls"][0]["function"] for x in given]
    assert [(x["name"], x["arguments"]) for x in calls] == list(due.values())


def test_scratch_is_refused_where_there_is_no_frame(search):
    run = search("data.path=faq.jsonl", "shrink.method=scratch", code=1)
    assert "the answer is free text. Pass shrink.method=prune." in " ".join(run.output.split())


@pytest.mark.slow
def test_auto_goes_on_to_pruning_where_a_text_is_not_learnt(search):
    run = search("data.path=sums.jsonl", "shrink.effort=0.002", code=1)
    assert "No task model learnt to write sum" in run.result["warnings"][0]
    assert (run.result["rivals"], run.result["quants"][0]["level"]) == ([], "F16")


def test_a_server_that_is_worse_than_the_encoder_teaches_nothing(search):
    (search.launcher.root / "asked.txt").write_text("where is my parcel\ncancel all of it\n")
    with standing_in(lambda _: "refund") as server:
        keys = "data.unlabelled=asked.txt", f"objective.teacher={server.url}"
        run = search(*LABELS, "pick.accuracy_tolerance=0.2", *keys)
    assert "of your own rows right, and the encoder" in run.result["warnings"][0]
    assert "cancel all of it" not in server.asked
    assert not (run.folder / "teacher_rows.jsonl").exists()


FALLBACK = '{"label": "unsure", "ask": "a person, please"}'
NONSENSE = [" ".join(words) for words in product(("zq xv", "kj wb", "qq"), "fghjkmpq", "uvwxyz")]


@pytest.fixture(scope="module")
def few(search):
    """Every fourth row has its answer, and one of those is wrong."""
    rows = [row | {"label": "" if at % 4 else row["label"]} for at, row in enumerate(LABELLED)]
    rows[0]["label"], root = "refund", search.launcher.root
    pd.DataFrame(rows[:-40]).to_csv(root / "few.csv", index=False)
    pd.DataFrame(rows[-40:]).text.to_csv(root / "more.csv", index=False)
    (root / "off.txt").write_text("\n".join(NONSENSE[:40]))
    keys = "data.path=few.csv", "data.unlabelled=more.csv", "data.eval_path=test.csv"
    unsure = f"fallback.reply='{FALLBACK}'", "fallback.rate=0.1", "data.off_topic=off.txt"
    return search(*keys, *unsure, "shrink.effort=0.1", "pick.accuracy_tolerance=0.3")


def test_unlabelled_rows_are_learnt_and_the_wrong_label_is_doubted(few):
    result = read_result(few.folder)
    assert "Guessing the answers of 226 unlabelled rows" in few.output
    assert result.pick.scores["answered_accuracy"].value > 0.9
    assert (result.doubted[0].prompt, result.doubted[0].expected) == ("find my parcel", "refund")
    assert (result.doubted[0].source, result.doubted[0].reply) == (
        "few.csv, row 2",
        next(iter(ACTS)),
    )
    unanswered = {row["text"] for at, row in enumerate(LABELLED) if at % 4 or at >= 248}
    assert result.to_label and {x.prompt for x in result.to_label} <= unanswered


def test_a_plain_request_gets_the_fallback_and_the_confidence_that_were_scored(
    few, llama_tool, tmp_path
):
    lines = [x for x in read_examples(few.folder) if x.level == "Q4_0" and x.split != "eval"]
    with served(few, llama_tool, tmp_path) as post:

        def ask(text):
            body = {"messages": [user(text)], "logprobs": True, "temperature": 2}
            choice = post("/v1/chat/completions", body)["choices"][0]
            chance = math.exp(sum(x["logprob"] for x in choice["logprobs"]["content"]))
            return choice["message"]["content"], chance

        replies, chances = zip(*(ask(x.prompt) for x in lines), strict=True)
        assert {ask(text)[0] for text in NONSENSE[-10:]} == {FALLBACK}
    # The fallback's rate puts a few rows at a tie, which another build may round the other way.
    others = [x.confidence for x, reply in zip(lines, replies, strict=True) if reply != x.reply]
    assert len(others) <= 2 and max(others, default=0) < 0.5
    assert chances == pytest.approx([x.confidence for x in lines], abs=0.05)
    scores = read_result(few.folder).pick.scores
    assert (scores["off_topic_caught"].value, scores["off_topic_caught"].n) == (1, 20)
    teacher = read_result(few.folder).teacher.scores
    assert teacher["answered"].value == scores["answered"].value > 0.6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.path=labels.csv", "fallback.reply=refund"], "one of the task's own answers"),
        (["data.path=faq.jsonl", "fallback.reply=unsure"], "Only a task model has a fallback"),
        (["data.path=labels.csv", "data.eval_path=blank.csv"], "has no answers to score by"),
        (["data.path=tags.csv"], "Write [] where there are none"),
    ],
)
def test_what_cannot_be_had_or_is_unclear_is_refused(search, keys, message):
    root, texts = search.launcher.root, [row["text"] for row in LABELLED[:120]]
    pd.DataFrame({"text": ["one more", "and another"], "label": ""}).to_csv(
        root / "blank.csv", index=False
    )
    tags = ["red;big", "", "big", "", "red;old", ""] * 20
    pd.DataFrame({"text": texts, "labels": tags}).to_csv(root / "tags.csv", index=False)
    code = 2 if "own answers" in message else 1
    assert message in " ".join(search(*keys, code=code).output.split())


def test_a_good_server_teaches_what_the_encoder_could_not_know(search):
    truth = {row["text"]: row["label"] for row in LABELLED}
    truth |= {f"{start}zq xv kj{end}": "refund" for start in OPENINGS for end in ENDINGS}
    (search.launcher.root / "odd.txt").write_text("\n".join(list(truth)[len(LABELLED) :]))
    with standing_in(truth.get) as server:
        keys = "data.unlabelled=odd.txt", f"objective.teacher={server.url}"
        run = search(*LABELS, "pick.accuracy_tolerance=0.2", *keys)
    saved = pd.read_json(run.folder / "teacher_rows.jsonl", lines=True)
    assert len(saved) == len(OPENINGS) * len(ENDINGS) and not run.result["warnings"]
    assert not any("zq" in (line.prompt or "") for line in read_examples(run.folder))
    assert cogexp.ask(run.folder, "hello , zq xv kj please") == "refund"
