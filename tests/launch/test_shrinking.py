"""From a file of labels to a smaller model, and on to its replies."""

import pandas as pd
import pytest
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import cogexp
from cogexp.core.results import read_examples, read_result
from cogexp.making.prune.shapes import shape_of
from tests.core.loggers.offline import read_runs
from tests.launch.conftest import Launcher
from tests.launch.test_tasks import LABELS, ROWS
from tests.making.export.servers import serving_ollama

JOB = (
    *("data.path=notes.csv", "trainer.max_steps=40", "trainer.global_batch_size=8"),
    *("optimizer.lr=1e-3", "gguf_eval.max_examples=null"),
    "shrink.effort=0.02",
)
SEARCH = (
    "+experiment=smallest",
    "shrink.method=prune",
    *JOB,
    "gguf_eval.quant=Q4_0",
    "gguf_eval.tuning_tokens=512",
)
WORDS = "red", "blue", "green", "black", "white", "gold", "grey"
PROMPTS = [{"note": row["note"]} for row in ROWS[::40]]


@pytest.fixture(scope="module")
def launcher(tmp_path_factory, tiny_llama):
    root = tmp_path_factory.mktemp("shrinking")
    pd.DataFrame(ROWS).to_csv(root / "notes.csv", index=False)
    return Launcher(root, tiny_llama)


def test_the_shape_that_is_asked_for_ships_as_an_ordinary_model(launcher):
    keys = "shrink.vocabulary=true", "shrink.layers=1", "shrink.hidden=128", "shrink.mlp=128"
    run = launcher(*JOB, *keys, "gguf_eval.quant=Q8_0")
    model, tokenizer = (
        x.from_pretrained(run.folder / "model") for x in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert (model.config.num_hidden_layers, model.config.hidden_size) == (1, 128)
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "the farm is 3"}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    assert tokenizer.decode(model.generate(**asked, max_new_tokens=5)[0]).endswith("farm<|im_end|>")
    assert cogexp.predict(run.folder, PROMPTS) == list(LABELS)
    assert [(x["shape"], x["eval_loss"]) for x in run.result["quants"]] == [("1x128x128", None)] * 2
    assert "Before shrinking, the model had 100.0%" in " ".join(run.output.split())
    assert (run.folder / "full_model/config.json").exists()


def test_the_search_picks_by_validation_rows_and_reports_others(launcher):
    run = launcher(*SEARCH)
    full, *tried = run.result["quants"]
    (pick,) = (x for x in tried if x["path"] == run.result["pick"]["path"])
    holding = [x for x in tried if x["scores"]["label_accuracy"]["value"] == 1]
    assert (full["level"], full["shape"]) == ("F16", None)
    assert pick["bytes"] == min(x["bytes"] for x in holding) < full["bytes"] / 8
    assert {(x["level"], x["fallback_tensors"]) for x in tried} == {("Q4_0", 0)}
    assert [x for x in (full, *tried) if x["test"]] == [full, pick]
    lines = [x for x in read_examples(run.folder) if x.level == "F16"]
    chose, report = ({x.source for x in lines if x.split == part} for part in ("eval", "test"))
    assert chose and report and not chose & report
    assert cogexp.predict(run.folder, PROMPTS) == list(LABELS)
    page = (run.folder / "report.html").read_text()
    assert "Quality against speed" in page and "good for this task alone" in page
    made = [launcher.made(stage) for stage in ("train", "shrink", "quantize", "replies")]
    assert launcher(*SEARCH).result["pick"] == run.result["pick"]
    assert [launcher.made(stage) for stage in ("train", "shrink", "quantize", "replies")] == made


def test_ollama_serves_the_pick(launcher, tmp_path):
    with serving_ollama(tmp_path) as load:
        run = launcher(*SEARCH)
        post = load((run.folder / run.result["pick"]["path"]).with_suffix(".Modelfile"))
        body = {"model": "tiny", "stream": False, "options": {"num_thread": 1, "num_predict": 20}}
        chats = ([{"role": "user", "content": row["note"]}] for row in PROMPTS)
        replies = [post("/api/chat", body | {"messages": chat}) for chat in chats]
    assert [reply["message"]["content"] for reply in replies] == list(LABELS)


def test_where_nothing_small_holds_the_full_model_ships(launcher):
    run = launcher(*SEARCH, "shrink.effort=0", "gguf_eval.method=plain", "shrink.minutes=1e-6")
    assert [(x["level"], x["shape"]) for x in run.result["quants"]] == [
        (level, None) for level in ("F16", "Q8_0", "Q4_0")
    ]
    said = " ".join(run.output.split())
    assert "No shrunk model stayed within" in said and "shrink.minutes cut the search short" in said


def test_where_no_shape_holds_the_vocabulary_alone_is_trimmed(launcher):
    shape = "shrink.layers=1", "shrink.hidden=128", "shrink.mlp=128"  # the ladder's last
    least = launcher(*JOB, *shape, "gguf_eval.quant=Q8_0")
    run = launcher(*SEARCH, f"model.name={least.folder}", "shrink.common_tokens=0")
    trimmed = run.result["quants"][-1]
    whole, small = (
        AutoConfig.from_pretrained(run.folder / name) for name in ("full_model", "model")
    )
    assert run.result["pick"]["path"] == trimmed["path"]
    assert shape_of(small) == shape_of(whole) and small.vocab_size < whole.vocab_size
    assert cogexp.predict(run.folder, PROMPTS) == list(LABELS)


def test_a_budget_says_what_it_cuts_and_no_more(launcher):
    keys = "shrink.effort=1e6", "shrink.minutes=1e-6", "gguf_eval.method=plain"
    named = launcher(*SEARCH, *keys).result
    (warning,) = named["warnings"]
    assert "each smaller model gets 0% of its training" in warning and "full model" not in warning
    assert named["train"]["steps"] == 40
    cut = launcher(*SEARCH, *keys, "trainer.max_steps=null", code=1).result
    # The rows make 11 steps an epoch.
    assert "the full model gets 1 of 110 steps" in cut["warnings"][0] and cut["train"]["steps"] == 1


def test_a_search_whose_full_model_cannot_do_the_task_has_no_pick(launcher):
    shrunk = launcher.made("shrink")
    run = launcher(*SEARCH, "trainer.max_steps=1", code=1)
    assert (run.result["pick"], launcher.made("shrink")) == (None, shrunk)
    assert "No file does the task: the best, F16, has a label accuracy of 0.0%" in run.output
    assert "confirms" not in run.output + (run.folder / "report.html").read_text()


def test_with_few_rows_the_pick_has_learnt_those_that_were_held_back(launcher):
    """Each code names a label of its own, which only its own row can teach."""
    codes = [{"note": f"{a} {b} code", "y": LABELS[(i + j * j) % 3]}
             for i, a in enumerate(WORDS) for j, b in enumerate(WORDS)]  # fmt: skip
    pd.DataFrame(ROWS + codes).to_csv(launcher.root / "codes.csv", index=False)
    keys = "data.path=codes.csv", "trainer.max_steps=400", "shrink.minutes=1e-6"
    run = launcher(*SEARCH, *keys)
    twin = read_result(run.folder)
    assert twin.pick.of_twin and twin.picked.scores["label_accuracy"].value < 0.95
    assert "before it was trained on those too" in (run.folder / "README.md").read_text()
    asked = [{"note": row["note"]} for row in codes]
    assert cogexp.predict(run.folder, asked) == [row["y"] for row in codes]


def test_all_that_shows_the_pick_gives_its_figure_on_the_test_rows(launcher):
    wrong = [row | {"y": "move"} for row in ROWS[:3]]  # so that 12 of 15 are right
    rows = [row | {"note": row["note"] + "99"} for row in (*wrong, *ROWS[5::10])]
    pd.DataFrame(rows).to_csv(launcher.root / "test.csv", index=False)
    keys = "data.test_path=test.csv", "gguf_eval.quant=[Q8_0,Q4_0]", "logger=wandb"
    optuna = "+sweeper=optuna", "hydra.sweeper.n_trials=1"
    sweep = launcher(*SEARCH, *keys, *optuna, "gguf_eval.training_tokens=500")
    folder = sweep.folder / "0"
    result = read_result(folder)
    pick, last = result.pick, result.quants[-1]
    assert (pick.split, pick.of_twin, pick.scores["label_accuracy"].value) == ("test", False, 0.8)
    # The last phase made it, and on the validation rows it has another figure.
    assert (last.path, last.method, last.scores["label_accuracy"].value) == (
        pick.path,
        "trained",
        1,
    )
    assert "label accuracy 80.0% on the test rows" in " ".join(sweep.output.split())
    assert "<b>80.0%</b>label accuracy on the test rows" in (folder / "report.html").read_text()
    assert "label accuracy of 80.0%" in (folder / "README.md").read_text()
    (logged,) = read_runs(folder)
    assert logged.summary["pick/label_accuracy"] == logged.summary["gguf/label_accuracy"] == 0.8
    assert logged.notes.endswith("label accuracy 80.0% on the test rows")
    curve = logged.curve(f"distill/{last.shape}")
    assert curve and [step for step, _ in curve] == list(range(1, len(curve) + 1))
    assert logged.curve("distill/student")
    found = yaml.safe_load((sweep.folder / "optimization_results.yaml").read_text())
    assert found["best_value"] == pytest.approx(0.2)
    kept = {f"gguf/{path.name}" for path in folder.glob("gguf/*.gguf")}
    assert {"gguf/F16.gguf", pick.path} <= kept == {x.path for x in result.quants} - {""}
    assert all(x.shape in (None, last.shape) for x in result.quants if x.path)
    assert any(not x.path for x in result.quants)


def test_a_search_needs_a_metric_of_replies(launcher):
    run = launcher(*SEARCH, "pick.metric=eval_loss", "seed=1", code=2)
    assert "cannot be compared across vocabularies" in run.output and "Training" not in run.output
