import multiprocessing
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from cogexp.core.errors import DataError
from cogexp.runtime.llama.child import Crash, DecodeError, LoadError, TimedOut, run_in_child
from cogexp.runtime.llama.jobs import default_threads
from tests.runtime import in_child


def test_result_progress_and_log_come_back_without_torch_or_noise(capfd):
    steps, log = [], []
    assert run_in_child(in_child.chatter, on_progress=steps.append, log=log) == []
    assert steps == [0, 1, 2]
    assert sorted(log) == ["a stray print", "from the log \ufffd"]
    assert capfd.readouterr() == ("", "")


def test_our_errors_pass_through_and_bugs_keep_their_traceback():
    with pytest.raises(DataError, match=r"^faq\.csv is empty\.$"):
        run_in_child(in_child.refuse)
    with pytest.raises(RuntimeError, match=r"(?s)have_a_bug.*ZeroDivisionError"):
        run_in_child(in_child.have_a_bug)


def test_a_failed_assertion_in_llama_cpp_is_a_short_error(lively):
    with pytest.raises(Crash) as caught:
        run_in_child(in_child.share_with_no_sequence, lively[1], doing="scoring F16")
    assert caught.value.signal == "SIGABRT"
    assert str(caught.value).startswith(
        "llama.cpp crashed (SIGABRT) while scoring F16: GGML_ASSERT("
    )
    assert "\n" not in str(caught.value)
    assert "llama_model_loader" in caught.value.log


def test_a_killed_child_is_put_down_to_memory():
    with pytest.raises(Crash, match=r"SIGKILL.*memory"):
        run_in_child(in_child.die_of, signal.SIGKILL, timeout=600)


def test_time_limit():
    with pytest.raises(TimedOut, match=r"after 0\.3 s while waiting"):
        run_in_child(time.sleep, 600, doing="waiting", timeout=0.3)


def test_a_file_that_will_not_load_gives_llama_cpp_s_reason(tmp_path):
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    with pytest.raises(LoadError, match=r"page\.gguf: invalid magic"):
        run_in_child(in_child.logits, tmp_path / "page.gguf", [1])


@pytest.mark.parametrize(
    ("tokens", "code", "reason"), [([99999], -1, "invalid token"), ([5] * 300, 1, "is full")]
)
def test_decode_errors_have_their_code_and_reason(lively, tokens, code, reason):
    with pytest.raises(DecodeError, match=reason) as caught:
        run_in_child(in_child.decode, lively[1], tokens, context=256)
    assert caught.value.code == code


def test_ctrl_c_leaves_no_child():
    pids = []

    def interrupt(pid):
        pids.append(pid)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        in_child.wait_in_child(interrupt)
    assert not psutil.pid_exists(pids[0])


def test_the_child_ends_when_its_parent_is_killed():
    code = "from tests.runtime.in_child import wait_in_child; wait_in_child()"
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=root) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    for _ in range(600):
        try:
            if child.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.1)
    child.kill()
    pytest.fail("the child outlived its parent")


def test_a_daemonic_worker_can_start_a_child():
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    worker = context.Process(target=in_child.add_in_child, args=(queue,), daemon=True)
    worker.start()
    assert queue.get(timeout=120) == 3
    worker.join()


def test_threads_follow_the_environment_then_affinity_and_physical_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "3,1")
    assert default_threads() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "")
    assert default_threads() == 6
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 4)
    assert default_threads() == 4
