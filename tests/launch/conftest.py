"""Runs the real entry point in a process of its own, without paying for imports each time."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["tests.launch.preload"])
_PATIENCE = 600


def _main(arguments, folder, log, environment):
    from cogexp.train import main

    os.setsid()
    # A shell's background job inherits an ignored Ctrl-C, and these tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(folder)
    os.environ.update(environment)
    sys.path.insert(0, str(folder))  # as `python -m` does
    with open(log, "w") as file:  # noqa: PTH123
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["train.py", *arguments]
    sys.exit(main())


@dataclass
class Launch:
    process: multiprocessing.Process
    folder: Path
    log: Path

    def wait(self, code=0):
        self.process.join(_PATIENCE)
        if self.process.is_alive():
            self.process.kill()
        assert self.process.exitcode == code, self.output
        assert "Traceback" not in self.output
        return self

    def wait_for(self, condition):
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            assert self.process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.001)

    @property
    def output(self):
        return self.log.read_text()

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())


class Launcher:
    """Launches share one store, and get a run folder each."""

    def __init__(self, root, model):
        self.root = root
        self.store = root / "outputs" / "store"
        self.model = model
        self.count = 0

    def arguments(self, *overrides):
        tiny = {
            "model.name": self.model,
            "data.path": self.root / "faq.jsonl",
            "trainer.max_steps": 3,
            "trainer.global_batch_size": 4,
            "gguf_eval.max_examples": 3,
            "gguf_eval.max_reply_tokens": 4,
            "precision": "fp32",
            "logger": "none",
        }
        given = {override.partition("=")[0]: override for override in overrides}
        given |= {key: f"{key}={tiny[key]}" for key in tiny if key not in given}
        return sorted(given.values(), key=lambda word: word[0] != "-")  # options go first

    def start(self, *overrides, **environment):
        self.count += 1
        folder, log = self.root / f"run{self.count}", self.root / f"run{self.count}.log"
        places = [f"hydra.run.dir={folder}", f"hydra.sweep.dir={folder}"]
        arguments = self.arguments(*places, *overrides)
        process = _PROCESSES.Process(target=_main, args=(arguments, self.root, log, environment))
        log.touch()
        process.start()
        return Launch(process, folder, log)

    def __call__(self, *overrides, code=0, **environment):
        return self.start(*overrides, **environment).wait(code)

    def command(self, program, *overrides, **environment):
        """A launch in a new interpreter, for those that start workers. Gives its folder."""
        done = subprocess.run(
            [sys.executable, *program, "-m", "cogexp.train", *self.arguments(*overrides)],
            cwd=self.root,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_PATIENCE,
        )
        assert done.returncode == 0, done.stderr
        (folder,) = self.root.glob("outputs/20*/*")
        return SimpleNamespace(folder=folder, output=done.stderr + done.stdout)

    def made(self, stage):
        return len(list(self.store.glob(f"{stage}/*/entry.json")))


def write_faq(path, rows=30):
    lines = (
        json.dumps({"instruction": f"What is {n} and {n % 7}?", "output": f"It is {n + n % 7}."})
        for n in range(rows)
    )
    path.write_text("\n".join(lines) + "\n")


@pytest.fixture
def launch(tmp_path, tiny_llama):
    write_faq(tmp_path / "faq.jsonl")
    return Launcher(tmp_path, tiny_llama)
