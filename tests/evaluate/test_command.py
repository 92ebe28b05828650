import json
import re
import shutil
import subprocess
import sys

import gguf
import pytest
import torch

from cogexp.cli import main
from cogexp.core.config.data import DataConfig
from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.evaluate.side_by_side import read_cases
from cogexp.making.export.stage import export
from tests.conftest import ROOT
from tests.evaluate.pupil import CHATS, ORDERS, calls, chat, write_lines


@pytest.fixture
def evaluate(capsys):
    def run(*arguments, status=0):
        assert main(["evaluate", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out, err

    return run


@pytest.fixture(scope="module")
def stranger(tiny_llama, tmp_path_factory):
    """Another model with the same tokenizer, whose template knows no tools."""
    store = Store(tmp_path_factory.mktemp("stranger"))
    return export(tiny_llama, "stranger", QuantizingConfig(), store).path


def test_perplexity_is_that_of_transformers_on_each_chunk_s_second_half(pupil, story, evaluate):
    arguments = "--text", story, "--context", 64, "--chunks", 5, "--json"
    (q4, f16), said = evaluate(pupil.q4.path, pupil.f16.path, *arguments)
    ids = torch.tensor(pupil.tokenizer.encode(story.read_text())[:320]).view(5, 64)
    loss = pupil.model(ids, labels=ids.where(torch.arange(64) > 32, -100)).loss
    assert f16["perplexity"] == pytest.approx(loss.exp().item(), rel=5e-3)
    assert (f16["level"], f16["kld"], f16["text"]["tokens"]) == ("F16", 0, 5 * 31)
    assert f"measured against {pupil.f16.path}" in said
    assert (q4["level"], q4["path"]) == ("Q4_0", str(pupil.q4.path))
    assert 0 < q4["kld_stderr"] < q4["kld"]
    assert min(q4["memory_gb"], q4["prompt_tokens_per_s"], q4["tokens_per_s"]) > 0


def test_figures_are_those_of_llama_perplexity(pupil, story, evaluate, llama_tool, tmp_path):
    def peer(file, *more):
        command = [llama_tool("llama-perplexity"), "-m", file.path, "-f", story, "-t", "1", *more]
        for _ in range(5):  # on a busy machine it can exit before its log's last lines are out
            done = subprocess.run(command, capture_output=True, text=True, check=True)
            if re.search("Final estimate|Same top p:", log := done.stdout + done.stderr):
                break
        return log

    saved = "--kl-divergence-base", tmp_path / "logits"
    base, compared = peer(pupil.f16, *saved), peer(pupil.q4, *saved, "--kl-divergence")
    (f16, q4), _ = evaluate(pupil.q4.path, "--reference", pupil.f16.path, "--text", story, "--json")
    for result, key, log, pattern, tolerance in [
        (f16, "perplexity", base, r"PPL = (\S+) \+/- (\S+)", 0.005),
        (q4, "kld", compared, r"Mean +KLD: +(\S+) ± +(\S+)", 0.03),
    ]:
        expected = [float(figure) for figure in re.search(pattern, log).groups()]
        assert [result[key], result[f"{key}_stderr"]] == pytest.approx(expected, rel=tolerance)


def test_tool_calls_in_a_table_with_each_reply_kept(pupil, stranger, evaluate, tmp_path):
    cases, replies = write_lines(tmp_path / "cases.jsonl", CHATS[:4]), tmp_path / "replies.jsonl"
    table, said = evaluate(pupil.f16.path, stranger, "--tools", cases, "--replies", replies)
    assert re.search(r"^right arguments +100\.0% \(44-100\) +0\.0% \(0-56\)$", table, re.MULTILINE)
    assert said.count("leaves out tools") == 1
    lines = [json.loads(line) for line in replies.read_text().splitlines()]
    assert [line["path"] for line in lines] == [str(pupil.f16.path)] * 5 + [str(stranger)] * 5
    assert lines[0]["reply"] == '<call>{"name": "move", "args": {"x": 7}}</call>'
    assert lines[5]["expected"].startswith("<tool_call>\n")
    assert lines[5]["reason"].startswith("it makes no call")


def test_rows_that_are_too_long_are_counted_and_named(pupil, evaluate, tmp_path):
    long = chat("go " * 300, calls(("move", {"x": 7})))
    cases = write_lines(tmp_path / "cases.jsonl", [CHATS[0], long])
    table, said = evaluate(pupil.f16.path, "--data", cases, "--context", 256)
    assert re.search(r"^right arguments +50\.0%.*^failures: too_long +1$", table, re.M | re.S)
    assert re.search(r"1 of 2 rows .* wrong \(first: cases.jsonl, line 2: .* holds 256\)", said)


def test_sampling_options_reach_the_model(pupil, evaluate, tmp_path):
    cases = write_lines(tmp_path / "cases.jsonl", CHATS[:1])
    common = pupil.f16.path, "--tools", cases, "--json", "--temperature", 50
    assert evaluate(*common)[0][0]["scores"]["tool_accuracy"]["value"] == 0
    assert evaluate(*common, "--top-k", 1)[0][0]["scores"]["tool_accuracy"]["value"] == 1


def test_different_models_are_compared_only_on_request(pupil, stranger, story, evaluate):
    common = "--text", story, "--chunks", 1, "--json"
    unasked, _ = evaluate(pupil.f16.path, stranger, *common)
    assert [(x["kld"], x["perplexity"] > 1) for x in unasked] == [(None, True)] * 2
    asked, _ = evaluate(stranger, "--reference", pupil.f16.path, *common)
    assert asked[1]["kld"] > 0.5


def test_a_split_file_is_one_model(pupil, story, evaluate, tmp_path):
    reader = gguf.GGUFReader(pupil.f16.path)
    writer = gguf.GGUFWriter(tmp_path / "split.gguf", "llama", split_max_tensors=8)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    parts = sorted(tmp_path.glob("split-*.gguf"), reverse=True)
    (whole, split), _ = evaluate(pupil.f16.path, *parts, "--text", story, "--chunks", 1, "--json")
    assert (len(parts), split["kld"], split["perplexity"]) == (3, 0, whole["perplexity"])
    assert split["bytes"] == sum(part.stat().st_size for part in parts)
    parts[1].unlink()
    assert parts[1].name in evaluate(parts[0], status=1)[1]


def test_a_broken_file_does_not_cost_the_others_their_scores(
    pupil, collapsed, story, evaluate, tmp_path
):
    cut = tmp_path / "cut.gguf"
    shutil.copyfile(pupil.f16.path, cut)
    with cut.open("r+b") as file:
        file.truncate(cut.stat().st_size - 1000)
    files = cut, pupil.q4.path, collapsed.path
    table, said = evaluate(*files, "--text", story, "--chunks", 1, status=1)
    assert re.search(r"^status +failed +- +-$", table, re.MULTILINE)
    assert re.search(r"^perplexity +- +[\d.]+ ± [\d.]+ +not a number$", table, re.MULTILINE)
    assert f"cannot load {cut}" in said


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["absent.gguf"], 1, "absent.gguf: there is no such file"),
        (["--grammar"], 2, "--grammar needs --tools"),
        (["--top-k", 3], 2, "--top-k needs --tools"),
        (["--context", 5000], 2, "beyond the 4096 tokens"),
        (["--text", "absent.txt"], 1, "no such text file"),
    ],
)
def test_a_wrong_call_gets_one_line(pupil, evaluate, arguments, status, message):
    _, said = evaluate(pupil.f16.path, *arguments, status=status)
    assert message in said
    assert said.count("\n") == 1


def test_a_text_shorter_than_a_chunk(pupil, evaluate, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    _, said = evaluate(pupil.f16.path, "--text", tmp_path / "short.txt", status=1)
    assert "shorter than one chunk of 512 tokens" in said


def test_llama_server_reaches_the_same_verdicts(pupil, llama_tool, tmp_path):
    llama_tool("llama-server")
    wrong = chat("go 7", calls(("move", {"x": 8})))
    cases = write_lines(tmp_path / "cases.jsonl", [*CHATS[:4], *ORDERS, wrong])
    command = [sys.executable, ROOT / "scripts" / "check_server.py", pupil.f16.path, cases]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == [
        "Of 8 cases, 7 are right in cogexp and 7 in llama-server.",
        "It returned parsed tool_calls for 4. 8 verdicts agree.",
    ], done.stdout + done.stderr


def test_a_file_with_an_impossible_context_is_a_failure(pupil, evaluate, tmp_path):
    from tests.doctor.faults import edit

    path = edit(pupil.f16.path, tmp_path / "zero.gguf", {"llama.context_length": 0})
    assert "llama.context_length is 0" in evaluate(path, status=1)[1]


@pytest.mark.parametrize(("parts", "asked"), [(["train", "dev", "test"], 2), (["train", "dev"], 1)])
def test_the_training_rows_of_a_file_with_splits_are_not_scored(parts, asked, tmp_path):
    rows = [{"question": f"q{n}", "answer": "a", "split": part} for n, part in enumerate(parts)]
    _, cases = read_cases(DataConfig(str(write_lines(tmp_path / "rows.jsonl", rows))), None)
    assert [case.messages[-1]["content"] for case in cases] == [f"q{asked}"]
