"""Bad surroundings end in the right result or a clear message, and lose nothing."""

import os
import shutil
import signal
import subprocess
import time
import uuid
from contextlib import suppress

import psutil
import pytest

from tests.launch.conftest import Launcher, write_faq

EVERY_STAGE = "gguf_eval.quant=Q4_0", "gguf_eval.method=tuned", "gguf_eval.tuning_tokens=512"


def shipped(run):
    return {path.name: path.read_bytes() for path in (run.folder / "gguf").glob("*.gguf")}


@pytest.fixture
def disk(tmp_path):
    """Gives a folder that is a file system of its own, and a way to change its options."""
    folder = tmp_path / "disk"
    folder.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here; that takes root on Linux")
    yield folder, lambda how: subprocess.run(["mount", "-o", f"remount,{how}", folder], check=True)
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.slow
def test_a_disk_that_fills_up_in_any_stage_is_named_and_the_same_command_goes_on(launch, disk):
    folder, remount = disk
    job = f"store={folder}", "gguf_eval.quant=F32"
    megabytes = (launch.model / "model.safetensors").stat().st_size / 2**20

    def with_free(size, code):
        remount(f"size={shutil.disk_usage(folder).used + int(size * 2**20)}")
        return launch(*job, code=code)

    assert "The disk is full" in with_free(0.001, code=1).output
    assert "is free in" in with_free(0.5, code=1).output  # before it trains
    # Room for the model and both F16 files, but not for what llama.cpp writes next.
    in_llama = with_free(2.5 * megabytes, code=1)
    assert "The disk is full" in in_llama.result["error"]
    assert "The model is safe" in in_llama.result["error"]
    shutil.rmtree(folder / "export")
    assert "The disk is full" in with_free(0.2 * megabytes, code=1).result["error"]

    last = with_free(5 * megabytes, code=0)
    assert last.result["train"]["reused"]
    assert shipped(last) == shipped(launch(job[1]))


@pytest.mark.parametrize("key", ["store", "hydra.run.dir", "hydra.sweep.dir"])
def test_a_read_only_folder_is_named_with_the_key_to_change(launch, disk, key):
    folder, remount = disk
    remount("ro")
    sweep = ["-m"] if "sweep" in key else []
    output = launch(*sweep, f"{key}={folder}/out", code=1).output
    assert output.startswith(f"Error: {folder}/out")
    assert "Read-only" in output
    assert key in output


def survivors(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):  # it has ended, or is another user's
            if process.environ().get("STRESS_MARK") == mark:
                found.append(process.cmdline())
    return found


@pytest.mark.slow
def test_ctrl_c_in_every_stage_leaves_no_process_and_costs_no_result(launch):
    mark, job = uuid.uuid4().hex, (*EVERY_STAGE, "logger=wandb")
    stages = "records tokens train export replies imatrix quantize general_text sensitivity"
    for stage in stages.split():
        run = launch.start(*job, STRESS_MARK=mark)
        if stage != "records":  # the run before may have got as far as this stage
            run.wait_for(lambda run=run: "rows read" in run.output)
        run.wait_for(lambda stage=stage: any(launch.store.glob(f"{stage}/*")))
        time.sleep(0.1 * (stage not in ("records", "tokens")))  # until its child has started
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.wait(130).result["error"].startswith("Interrupted."), stage
        deadline = time.monotonic() + 60
        while left := survivors(mark):
            assert time.monotonic() < deadline, (stage, left)
            time.sleep(0.1)
        assert not list(launch.store.glob("*/*.tmp")), stage
    assert shipped(launch(*job)) == shipped(launch(*EVERY_STAGE, "store=unbroken"))


def test_paths_with_spaces_and_accents_and_an_output_that_lacks_them(tmp_path, tiny_llama):
    root = tmp_path / "mes expériences (1) [ñ]"
    model = shutil.copytree(tiny_llama, root / "modèle 日本")
    write_faq(root / "faq.jsonl")
    job = "-m", "gguf_eval.quant=Q4_0", "gguf_eval.method=imatrix", "logger=wandb"
    place = f"hydra.sweep.dir={root}/outputs/2030-01-01/été à 2"
    sweep = Launcher(root, model).command([], *job, place, PYTHONIOENCODING="ascii")
    assert (sweep.folder / "0" / "gguf" / "Q4_0.gguf").is_file()
    assert (sweep.folder / "report.html").is_file()
    assert r"\xe9t\xe9 \xe0 2" in sweep.output
    assert "Warning" not in sweep.output
