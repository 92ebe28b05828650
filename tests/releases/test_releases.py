"""What each release offered still works, and what it stored still opens. Never edit its folder."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from cogexp.cli import main
from cogexp.core.results import Score, read_examples, read_metrics, read_result
from tests.launch.conftest import Launcher
from tests.releases.surface import surface

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


def holds(opened, stored):
    """Whether all of `stored` is in `opened`, which may have gained fields."""
    if isinstance(stored, dict):
        return all(key in opened and holds(opened[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(opened) == len(stored) and all(map(holds, opened, stored))
    return opened == stored


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_release_is_kept():
    assert RELEASES


def test_every_public_name_is_still_there(release):
    assert set((release / "surface.txt").read_text().splitlines()) - surface() == set()


def test_a_run_folder_opens_whole(release, capsys):
    run = release / "run"
    stored = json.loads((run / "result.json").read_text())
    del stored["schema"]
    for quality in (stored["untrained"], *stored["quants"]):
        # Retired, and empty in these runs. The last test here gives them values.
        retired = [key for key in quality if key.startswith(("tool_", "valid_json"))]
        assert not any(map(quality.pop, retired))
    assert holds(asdict(read_result(run)), stored)
    assert holds([asdict(line) for line in read_examples(run)], lines(run / "examples.jsonl"))
    assert read_metrics(run) == lines(run / "metrics.jsonl")

    assert main(["compare", str(run)]) == 0
    assert f"{stored['quants'][1]['eval_loss']:.4f}" in capsys.readouterr().out
    assert "Q8_0" in (run / "report.html").read_text()


def test_its_command_goes_on_from_its_checkpoint_to_the_same_model(release):
    run = release / "run"
    typed = yaml.safe_load((run / ".hydra" / "overrides.yaml").read_text())
    resume = f"trainer.resume_from={run / 'checkpoints' / 'step-6'}"
    again = Launcher(release, "null")(*typed, "trainer.global_batch_size=8", resume)

    assert again.result["train"]["resumed_from_step"] == 6
    now, then = (load_file(path / "model" / "model.safetensors") for path in (again.folder, run))
    torch.testing.assert_close(now, then, atol=1e-4, rtol=0)
    scores = [[quant.eval_loss for quant in read_result(at).quants] for at in (again.folder, run)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


def test_the_tool_fields_of_the_first_release_open_as_scores(tmp_path):
    run = shutil.copytree(RELEASES[0] / "run", tmp_path / "run")
    stored = json.loads((run / "result.json").read_text())
    step = {"share": 0.9, "interval": [0.6, 1.0], "count": 10}
    stored["untrained"] |= {"tool_accuracy": 0.0, "tool_accuracy_interval": [0.0, 0.2]}
    stored["quants"][0] |= {"tool_accuracy": 0.75, "tool_accuracy_interval": [0.5, 0.9]}
    stored["quants"][0] |= {"tool_cases": 12, "valid_json": 0.9, "tool_steps": {"valid_json": step}}
    (run / "result.json").write_text(json.dumps(stored))
    line = lines(run / "examples.jsonl")[0] | {"correct": False, "correct_lenient": True}
    (run / "examples.jsonl").write_text(json.dumps(line) + "\n")
    result = read_result(run)
    assert result.quants[0].scores == {
        "tool_accuracy": Score(0.75, 0.5, 0.9, 12),
        "valid_json": Score(0.9, 0.6, 1.0, 10),
    }
    assert result.untrained.scores["tool_accuracy"].high == 0.2
    assert read_examples(run)[0].scores == {"tool_accuracy": 0, "tool_accuracy_lenient": 1}
