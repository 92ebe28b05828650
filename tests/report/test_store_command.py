import json
import os
import subprocess
import sys
import time

import pytest

from cogexp.cli import main
from cogexp.core.files import share
from cogexp.core.store import DAY, Store, prunable, prune, take_inventory

HOLD = "import sys, filelock; l = filelock.FileLock(sys.argv[1]); l.acquire(); print(); input()"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def put(store, stage, name, size=1000, days_ago=0):
    entry = store.get(stage, {"n": name}, lambda out: (out / "f").write_bytes(bytes(size)), name)
    for path in entry.path.iterdir():
        os.utime(path, (time.time() - days_ago * DAY,) * 2)
    return entry.path


def half_trained(store):
    folder = store.work_folder("train", {"n": "half"})
    (folder / "checkpoint").write_bytes(b"weights")
    return folder


def command(store, capsys, *arguments):
    assert main(["store", "--store", str(store.root), *arguments]) == 0
    return capsys.readouterr().out


def test_it_lists_outputs_and_what_run_folders_share(store, tmp_path, capsys):
    share(put(store, "export", "the F16 file", 9_000_000) / "f", tmp_path / "run" / "F16.gguf")
    half_trained(store)
    export, train = json.loads(command(store, capsys, "--json"))
    assert (export["label"], export["state"]) == ("the F16 file", "finished")
    assert export["bytes"] - export["own_bytes"] == 9_000_000
    assert (train["stage"], train["state"]) == ("train", "unfinished")
    assert "export finished 1 9.0 MB" in " ".join(command(store, capsys).split())
    assert "the F16 file" in command(store, capsys, "--long")


def test_plain_pruning_keeps_run_folders_checkpoints_and_strangers(store, tmp_path, capsys):
    output, work = put(store, "export", "a", 9_000_000), half_trained(store)
    share(output / "f", tmp_path / "run" / "F16.gguf")
    leftover, stranger = work.with_suffix(".tmp"), store.root / "export" / "my notes"
    leftover.mkdir()
    stranger.mkdir()
    assert "Would remove 2 of 3" in command(store, capsys, "--prune", "--dry-run")
    assert output.exists()
    assert "--unfinished" in command(store, capsys, "--prune")
    assert [p.exists() for p in (output, leftover, work, stranger)] == [False, False, True, True]
    assert (tmp_path / "run" / "F16.gguf").stat().st_size == 9_000_000
    command(store, capsys, "--prune", "--unfinished")
    assert "is empty" in command(store, capsys)


def test_age_goes_by_last_use(store, capsys):
    old, reused = (put(store, "score", name, days_ago=40) for name in "ab")
    assert store.get("score", {"n": "b"}, None, "b").reused
    command(store, capsys, "--prune", "--older-than", "30")
    assert (old.exists(), reused.exists()) == (False, True)


def test_what_is_used_between_listing_and_removal_stays(store):
    output = put(store, "score", "a", days_ago=40)
    doomed = prunable(take_inventory(store.root))
    store.get("score", {"n": "a"}, None, "a")
    assert (len(doomed), prune(doomed), output.exists()) == (1, [], True)


def test_a_live_process_keeps_its_work_and_its_inputs_and_a_dead_one_does_not(store, capsys):
    work, recent = half_trained(store), put(store, "tokens", "recent")
    old = put(store, "tokens", "old", days_ago=3)
    arguments = [sys.executable, "-u", "-c", HOLD, work.with_suffix(".lock")]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        said = command(store, capsys, "--prune", "--unfinished")
        holder.kill()
    assert "A run is at work" in said
    assert [path.exists() for path in (work, recent, old)] == [True, True, False]
    command(store, capsys, "--prune", "--unfinished")
    assert take_inventory(store.root) == []


@pytest.mark.parametrize(
    "arguments", [["--store", "missing"], ["--unfinished"], ["--prune", "--older-than", "-1"]]
)
def test_a_wrong_call_is_refused(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    assert main(["store", *arguments]) == 2
