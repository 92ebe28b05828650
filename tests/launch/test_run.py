import json
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from cogexp.core.results import read_examples, read_metrics
from cogexp.launch.start import CONF
from tests.core.loggers.offline import read_runs
from tests.tiny import tiny_tokenizer
from tests.training.helpers import random_model

TRAIN_ONLY = "gguf_eval=none"


def test_the_main_job_leaves_a_folder_that_stands_alone(launch):
    run = launch("+experiment=instruct", "data.path=rts", "logger=wandb", "trainer.eval_examples=3")
    shutil.rmtree(launch.store)
    result, train = run.result, run.result["train"]

    assert (result["schema"], result["status"], result["error"]) == (1, "ok", None)
    assert (train["steps"], train["examples"], train["reused"]) == (3, 12, False)
    assert train["eval_loss"] < train["eval_loss_before"]
    assert [quant["level"] for quant in result["quants"]] == ["F16", "Q8_0", "Q4_K_M", "Q4_0"]
    for quant in result["quants"]:
        assert (run.folder / quant["path"]).stat().st_size == quant["bytes"]
        assert quant["level"] in run.output
    # torch and llama.cpp measure the same examples, each in its own way.
    assert result["quants"][0]["eval_loss"] == pytest.approx(train["eval_loss"], rel=1e-3)
    assert result["untrained"]["eval_loss"] == pytest.approx(train["eval_loss_before"], rel=1e-3)
    assert result["untrained"]["scores"]["tool_accuracy"]["value"] == 0
    assert len(read_examples(run.folder)) == 3 * 5
    assert (run.folder / "report.html").is_file()
    assert AutoTokenizer.from_pretrained(run.folder / "model").chat_template
    model = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    assert model.num_parameters() == train["parameters"]

    (logged,) = read_runs(run.folder)
    losses = [line["train/loss"] for line in read_metrics(run.folder)[1:]]
    assert [row["train/loss"] for row in logged.history if "train/loss" in row] == losses
    assert logged.config["optimizer"]["lr"] == 2e-4
    assert "wandb sync" in run.output
    assert len(run.output.splitlines()) < 50


def test_only_what_matters_trains_again(launch):
    def trains(*overrides):
        run = launch(TRAIN_ONLY, *overrides)
        reused = run.result["train"]["reused"]
        assert ("Reusing the trained model" in run.output) == reused
        assert [line["step"] for line in read_metrics(run.folder)] == [0, 1, 2, 3]
        return not reused

    assert trains()
    copy = shutil.copytree(launch.model, launch.root / "copy")
    steering = "trainer.micro_tokens=7", "trainer.save_steps=1", "gguf_eval.quant=Q2_K"
    assert not trains(*steering, "logger=wandb", f"model.name={copy}")
    assert trains("seed=1")
    assert trains("fresh=true")

    weights = load_file(copy / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] + 0.01
    save_file(weights, copy / "changed")
    (copy / "changed").replace(copy / "model.safetensors")
    assert trains(f"model.name={copy}")
    data = launch.root / "faq.jsonl"
    data.write_text(data.read_text().replace("It is 2.", "It is two."))
    assert trains()


OWN_CODE = """
import pathlib, torch

class Bigram(torch.nn.Module):
    def __init__(self, vocab_size, width):
        super().__init__()
        self.table = torch.nn.Embedding(vocab_size, width)
        self.head = torch.nn.Linear(width, vocab_size)

    def forward(self, input_ids):
        return self.head(self.table(input_ids))

class Note:
    def __init__(self, name):
        self.name = name

    def on_step_end(self, args, state, control, model=None, **kwargs):
        pathlib.Path(self.name).write_text(f"{state.global_step} {type(model).__name__}")
"""
OWN_EXPERIMENT = """# @package _global_
model: {_target_: mine.Bigram, width: 8}
callbacks:
  note: {_target_: mine.Note, name: note.txt}
"""


def test_a_users_own_experiment_model_and_callback(launch):
    (launch.root / "mine.py").write_text(OWN_CODE)
    (launch.root / "own" / "experiment").mkdir(parents=True)
    (launch.root / "own" / "experiment" / "mine.yaml").write_text(OWN_EXPERIMENT)
    mine = "--config-dir=own", "+experiment=mine"

    refused = launch(*mine, code=1)
    assert "gguf_eval=none" in refused.output
    assert launch.made("train") == 0
    assert "Did you mean model.width?" in launch(*mine, "+model.widht=3", code=2).output

    run = launch(*mine, TRAIN_ONLY)
    assert (launch.root / "note.txt").read_text() == "3 Bigram"
    assert load_file(run.folder / "model" / "model.safetensors")["table.weight"].shape[1] == 8
    (launch.root / "mine.py").write_text(OWN_CODE.replace("self.head(", "2 * self.head("))
    assert not launch(*mine, TRAIN_ONLY).result["train"]["reused"]

    (launch.root / "own" / "experiment" / "lora.yaml").write_text(OWN_EXPERIMENT)
    assert "Rename yours" in launch(*mine, code=2).output


def test_lora_saves_its_adapter_and_ships_the_merged_model(launch):
    from peft import PeftModel

    run = launch("+experiment=lora", "gguf_eval.quant=Q8_0", "optimizer.lr=0.01", "precision=bf16")
    assert "padded rows" not in run.output
    base = AutoModelForCausalLM.from_pretrained(launch.model)
    ids = torch.arange(20)[None]
    before = base(ids).logits
    adapted = PeftModel.from_pretrained(base, run.folder / "adapter")(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(run.folder / "model")(ids).logits
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(merged, before, atol=0.01)
    assert run.result["quants"][0]["eval_loss"] < run.result["untrained"]["eval_loss"]


def test_pretraining_makes_a_tokenizer_and_goes_through_export(launch):
    text = launch.root / "a play (é).txt"
    text.write_text("".join(f"KING {n}:\nWho goes there, at {n * n}?\n\n" for n in range(300)))
    run = launch(
        "+experiment=pretrain",
        *("model.name=null", f"data.path={text}", "data.max_length=32"),
        *("model.config.num_hidden_layers=1", "gguf_eval.quant=Q4_K_M", "callbacks=samples"),
    )
    assert AutoTokenizer.from_pretrained(run.folder / "model").tokenize("KING") == ["KING"]
    assert run.result["quants"][1]["eval_loss"] < run.result["untrained"]["eval_loss"]
    assert run.result["quants"][1]["fallback_tensors"] == 0
    assert (run.folder / "samples" / "step-3.html").is_file()


def test_the_cognitive_experiment_logs_its_memory(launch):
    run = launch(
        "+experiment=cognitive", "model.name=null", "callbacks.cognitive_state.log_every=2"
    )
    assert read_metrics(run.folder)[2]["cognitive/memory/values/change"] > 0
    assert "never joined" in run.output
    assert "memory.values" in load_file(run.folder / "model" / "model.safetensors")


def test_quantizing_without_training_with_an_imatrix_and_a_test_set(launch):
    (launch.root / "test.jsonl").write_text('{"instruction": "What is 9?", "output": "It is 9."}')
    run = launch(
        "+experiment=quantize",
        *("trainer.max_steps=0", "gguf_eval.method=imatrix", "gguf_eval.quant=IQ4_XS"),
        *("data.test_path=test.jsonl", "gguf_eval.calibration=faq.jsonl"),
    )
    original, shipped = (
        (folder / "model.safetensors").read_bytes()
        for folder in (launch.model, run.folder / "model")
    )
    assert shipped == original
    assert run.result["train"]["steps"] == 0
    assert run.result["quants"][1]["method"] == "imatrix"
    assert run.result["quants"][1]["test"]["eval_loss"] > 0
    assert (run.folder / "gguf" / "imatrix.gguf").is_file()
    assert "held-out rows out of the calibration data" in run.output


def test_a_run_without_gguf_ends_with_its_loss_and_its_model(launch):
    run = launch(TRAIN_ONLY)
    assert f"before training, {run.result['train']['eval_loss']:.3f} after" in run.output
    assert f"Model: {run.folder.name}/model" in run.output


def test_small_data_gets_enough_steps_and_a_warning_is_kept(launch):
    by_epochs = "trainer.max_steps=null", "trainer.global_batch_size=16", TRAIN_ONLY
    usual, one = launch(*by_epochs).result, launch(*by_epochs, "trainer.epochs=1").result
    assert (usual["train"]["steps"], usual["warnings"]) == (40, [])  # 27 rows are 2 steps
    assert one["train"]["steps"] == 2 and "trainer.epochs=15" in one["warnings"][0]


def test_ollama_is_given_room_for_the_longest_row(launch):
    with (launch.root / "faq.jsonl").open("a") as file:
        print(json.dumps({"instruction": "é " * 1500, "output": "It is 1."}), file=file)
    long = "+model.config.max_position_embeddings=8192", "data.eval_fraction=0"
    run = launch(*long, "trainer.max_steps=0", "gguf_eval.quant=[]")
    asked = (run.folder / "gguf/F16.Modelfile").read_text().partition("num_ctx ")[2]
    assert int(asked.split()[0]) > 4500


def test_a_key_that_nothing_reads_is_refused(launch):
    assert "objective.beta has no effect" in launch("objective.beta=0.5", code=2).output


def test_the_suggested_command_tunes_without_training_again(launch):
    data = f"data.path={(launch.root / 'faq.jsonl').rename(launch.root / 'Café FAQ.jsonl')}"
    first = launch("gguf_eval.quant=[Q8_0,Q4_0]", "pick.metric=eval_loss", data)
    _, _, module, *suggested = shlex.split(first.output.splitlines()[-1])
    assert data in suggested
    run = launch(*suggested, "gguf_eval.tuning_tokens=512", "gguf_eval.target_mb=0.7")
    _, tuned, sized = run.result["quants"]

    assert (module, launch.made("train")) == ("cogexp.train", 1)
    assert (tuned["level"], tuned["method"]) == ("Q4_0", "tuned")
    assert tuned["kld"] < tuned["imatrix_kld"]
    assert "the KL divergence of its imatrix file" in run.output
    assert (sized["path"], sized["method"]) == ("gguf/0.7MB.gguf", "tuned")
    assert sized["bytes"] <= 700_000
    assert "tune it" not in run.output


def test_the_tools_experiment_ships_a_template_that_keeps_the_tools(launch):
    schema = {"type": "object", "properties": {"height": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "climb", "parameters": schema}}]
    with (launch.root / "tools.jsonl").open("w") as file:
        for n in range(10):
            call = {"type": "function", "function": {"name": "climb", "arguments": {"height": n}}}
            turns = [
                {"role": "user", "content": f"Go up {n}"},
                {"role": "assistant", "tool_calls": [call]},
            ]
            print(json.dumps({"messages": turns, "tools": tools}), file=file)
    run = launch("+experiment=tools", "data.path=tools.jsonl", "gguf_eval.quant=Q8_0")
    assert run.result["quants"][1]["scores"]["tool_accuracy"]["value"] == 0
    assert b"<tool_call>" in (run.folder / "gguf" / "Q8_0.gguf").read_bytes()


def test_every_shipped_experiment_has_a_test_here():
    tests = "".join(path.read_text() for path in (CONF.parent / "tests/launch").glob("test_*.py"))
    for path in (CONF / "experiment").glob("*.yaml"):
        assert f'"+experiment={path.stem}"' in tests


@pytest.mark.parametrize(
    ("override", "code", "message"),
    [
        ("data.path=absent.jsonl", 1, "absent.jsonl: no such file"),
        ("model.name=./no/such/model", 1, "no such folder"),
        ("+optimizer.typo=1", 2, "optimizer.typo is not a config key"),
        ("trainer.resume_from=nowhere", 2, "is not a checkpoint"),
        ("hub.push=true", 2, "hub.repo_id"),
    ],
)
def test_bad_input_gives_a_short_message_and_a_result(launch, override, code, message):
    run = launch(override, code=code)
    assert message in run.output.splitlines()[-1]
    assert run.result["status"] == "failed"
    assert message in run.result["error"]


def test_added_tokens_are_refused_until_the_embedding_is_resized(launch):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["It is"])
    tokenizer.save_pretrained(launch.root / "larger")
    assert "resize_embeddings=true" in launch(TRAIN_ONLY, "model.tokenizer=larger", code=1).output
    run = launch(TRAIN_ONLY, "model.tokenizer=larger", "model.resize_embeddings=true")
    assert AutoModelForCausalLM.from_pretrained(run.folder / "model").config.vocab_size == len(
        tokenizer
    )


def test_a_model_that_llama_cpp_cannot_load_is_told_before_training(launch, llama_source):
    # Its Phi-2 has no shared key heads.
    random_model("phi", vocab_size=512).save_pretrained(launch.root / "phi")
    tiny_tokenizer().save_pretrained(launch.root / "phi")
    assert "attn_k.weight' has wrong shape" in launch("model.name=phi", code=1).output
    assert launch.made("train") == 0
    launch("model.name=phi", TRAIN_ONLY)
    refused = launch("model.name=phi", "gguf_eval.target_mb=1", code=2)
    assert "no family that can be tuned" in refused.output


def test_calibration_data_does_not_change_the_model_that_ships(launch):
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "No."}]
    tools = [{"type": "function", "function": {"name": "climb", "parameters": {}}}]
    (launch.root / "tools.jsonl").write_text(json.dumps({"messages": turns, "tools": tools}))
    launch(TRAIN_ONLY)
    keys = "gguf_eval.method=imatrix", "gguf_eval.quant=Q8_0", "gguf_eval.calibration=tools.jsonl"
    assert launch(*keys).result["train"]["reused"]


def test_the_model_survives_a_crash_inside_llama_cpp(launch):
    # Python runs sitecustomize in each new process: here, llama.cpp's children.
    (launch.root / "sitecustomize.py").write_text(
        "import os, pathlib\nif list(pathlib.Path.cwd().glob('run1/model')): os.abort()\n"
    )
    run = launch(code=1, PYTHONPATH=str(launch.root))
    assert "SIGABRT" in run.result["error"]
    assert str(run.folder / "model") in run.output
    assert run.result["train"]["steps"] == 3
    AutoModelForCausalLM.from_pretrained(run.folder / "model")


@pytest.mark.parametrize("argument", ["--help", "+optimizer.typo=1"])
def test_help_and_config_errors_do_not_load_torch(tmp_path, argument):
    command = [sys.executable, "-X", "importtime", "-m", "cogexp.train", argument]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported
    assert not imported & {"torch", "transformers", "wandb", "datasets"}
