"""Pushing with the real client, to a stand-in server."""

import pytest
from huggingface_hub import ModelCard, constants

from cogexp.core.config.publishing import HubConfig
from cogexp.core.errors import CogexpError, ConfigError
from cogexp.report.hub import check_hub, push_model, push_run
from tests.report.hub_server import running_hub
from tests.report.made_up import calls, write_run

PUSH = HubConfig(push=True, repo_id="me/orders")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # the stand-in speaks LFS
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", "hf_writer")
        yield server


@pytest.fixture
def run(tmp_path):
    levels = {"F16": calls(0), "Q4_K_M": calls(32)}
    folder = tmp_path / "run"
    write_run(folder, levels, {"data.path": "/home/me/a|b.jsonl"}, untrained=calls(128))
    (folder / "model" / "checkpoints").mkdir(parents=True)
    for name in ("config.json", "model.safetensors", "metrics.jsonl", "checkpoints/1.safetensors"):
        (folder / "model" / name).write_text(f"content of {name}")
    (folder / "adapter").mkdir()
    (folder / "adapter" / "adapter_model.safetensors").write_text("LoRA")
    return folder


def test_a_run_goes_up_privately_in_one_commit_with_its_measured_table(hub, run):
    check_hub(PUSH)
    assert hub.repos == {}
    assert push_run(run, PUSH) == f"{hub.url}/me/orders"
    repo = hub.repos["me/orders"]
    assert (repo["private"], repo["commits"]) == (True, 1)
    card = ModelCard(repo["files"].pop("README.md").decode())
    assert repo["files"] == {
        "config.json": b"content of config.json",
        "model.safetensors": b"content of model.safetensors",
        "adapter/adapter_model.safetensors": b"LoRA",
        "F16.gguf": b"GGUF",
        "Q4_K_M.gguf": b"GGUF",
    }
    assert (card.data.base_model, card.data.tags) == ("org/tiny", ["cogexp", "gguf"])
    [row] = [line for line in card.text.split("\n") if line.startswith("| Q4_K_M")]
    assert row.startswith("| Q4_K_M | 105.0 MB | 6.20 |")
    assert row.endswith("| 75.0% |")
    assert "| data | a\\|b.jsonl |" in card.text
    assert "/home/me" not in card.text


def test_a_bare_model_folder_keeps_its_own_readme(hub, run):
    (run / "model" / "README.md").write_text("Mine.")
    push_model(run / "model", HubConfig(push=True, repo_id="bare", private=False))
    repo = hub.repos["me/bare"]
    assert (repo["private"], repo["files"]["README.md"]) == (False, b"Mine.")
    assert sorted(repo["files"]) == ["README.md", "config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("token", "words"), [("", "needs a token"), ("hf_old", "refused"), ("hf_reader", "only read")]
)
def test_a_token_that_cannot_push_is_reported_beforehand(hub, monkeypatch, token, words):
    monkeypatch.setenv("HF_TOKEN", token)
    check_hub(HubConfig())
    with pytest.raises(ConfigError, match=words):
        check_hub(PUSH)


@pytest.mark.parametrize("name", [None, "a/b/c", "two words"])
def test_a_wrong_name_is_refused(hub, name):
    with pytest.raises(ConfigError, match=r"hub\.repo_id"):
        check_hub(HubConfig(push=True, repo_id=name))


def test_a_private_push_never_lands_in_a_public_repository(hub, run):
    hub.repos["me/orders"] = {"private": False, "files": {}, "commits": 0}
    for attempt in (lambda: check_hub(PUSH), lambda: push_run(run, PUSH)):
        with pytest.raises(ConfigError, match="is public"):
            attempt()
    assert hub.repos["me/orders"]["files"] == {}


def test_weights_left_from_an_earlier_push_are_named(hub, run, capsys):
    hub.repos["me/orders"] = {"private": True, "files": {"Q2_K.gguf": b"old"}, "commits": 1}
    push_run(run, PUSH)
    assert "still has Q2_K.gguf" in capsys.readouterr().err


def test_a_refused_push_says_where_the_model_is(hub, run):
    hub.refuse_commits = True
    with pytest.raises(CogexpError, match=f"403.*safe in {run}"):
        push_run(run, PUSH)


def test_a_hub_that_is_down_does_not_stop_training(hub, capsys):
    hub.shutdown()
    hub.server_close()
    check_hub(PUSH)
    assert "push may fail" in capsys.readouterr().err


def test_a_folder_without_a_model_is_refused(hub, tmp_path):
    with pytest.raises(CogexpError, match="no saved model"):
        push_model(tmp_path, PUSH)
