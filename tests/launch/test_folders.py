"""Nothing is overwritten, nothing stale is shipped, and a typed value arrives as it was typed."""

import json
import resource
import shlex
import subprocess
import sys

import pytest

from cogexp.core.errors import ConfigError
from cogexp.core.store import content_hash
from cogexp.launch.overrides import quoted

TRAIN_ONLY = "gguf_eval=none"


def test_a_run_goes_on_from_another_runs_model_but_never_over_it(launch):
    first = launch(TRAIN_ONLY)
    before = content_hash(first.folder), (first.folder / ".hydra/config.yaml").read_text()
    for name in (first.folder / "model", first.folder):
        refused = launch(f"model.name={name}", f"hydra.run.dir={first.folder}", code=2)
        assert "would be overwritten" in refused.output
    assert before == (content_hash(first.folder), (first.folder / ".hydra/config.yaml").read_text())
    second = launch(TRAIN_ONLY, f"model.name={first.folder}")
    ended, began = first.result["train"]["eval_loss"], second.result["train"]["eval_loss_before"]
    assert began == pytest.approx(ended, rel=1e-3)


def test_a_reused_folder_holds_only_the_new_run_and_loses_nothing(launch):
    folder = launch("+experiment=lora", "gguf_eval.quant=Q8_0").folder
    launch(TRAIN_ONLY, f"hydra.run.dir={folder}")
    assert not (folder / "adapter").exists() and not (folder / "gguf").exists()
    assert (folder / ".earlier/1/gguf/Q8_0.gguf").is_file()
    assert "lora_rank: 16" in (folder / ".earlier/1/.hydra/config.yaml").read_text()


def test_a_reused_sweep_folder_ranks_only_its_own_jobs(launch):
    folder = launch("-m", TRAIN_ONLY, "seed=1,2,3").folder
    launch("-m", TRAIN_ONLY, "seed=4,5", f"hydra.sweep.dir={folder}")
    rows = json.loads((folder / "comparison.json").read_text())["rows"]
    assert [row["settings"]["seed"] for row in rows] == [4, 5]
    assert (folder / ".earlier/1/2/model").is_dir()


@pytest.mark.parametrize(
    ("override", "code", "message"),
    [
        ("store=faq.jsonl", 2, "store=faq.jsonl is a file"),
        ("trainer.epochs=inf", 2, "must be a finite number"),
        ("data.path=2024_01", 1, "2024_01: no such file"),
        ("data.path=1.10", 1, "1.10: no such file"),
        ("gguf_eval.target_mb=0.01", 2, "is too small"),
        ("gguf_eval.text=short.txt", 1, "shorter than one chunk"),
    ],
)
def test_what_cannot_work_is_said_before_training(launch, override, code, message):
    (launch.root / "short.txt").write_text("A few words.")
    assert message in launch(override, code=code).output
    assert launch.made("train") == 0


@pytest.mark.parametrize("name", ["faq, v2.csv", "[2024] faq.csv"])
def test_the_quoting_that_is_shown_gives_the_name(name):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    with pytest.raises(ConfigError) as caught:
        quoted(f"data.path={name}")
    (typed,) = shlex.split(str(caught.value).partition("twice: ")[2])
    assert OverridesParser.create().parse_override(quoted(typed)).value() == name


def test_a_limit_on_file_size_is_named(launch):
    done = subprocess.run(
        [sys.executable, "-m", "cogexp.train", *launch.arguments("trainer.max_steps=0")],
        cwd=launch.root,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000)),
    )
    assert done.returncode == 1
    assert "ulimit -f" in done.stderr.splitlines()[-1]
