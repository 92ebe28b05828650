"""What scripts/setup decides. It runs in a copy, where Python only notes its calls."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import ROOT


@pytest.fixture
def setup(tmp_path):
    """Runs it with programs replaced by a line of shell each. Gives its end and pip's installs."""
    for name in ("scripts/setup", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    calls, programs = tmp_path / "calls", tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)

    def run(lines=None, **env):
        usual = {"python": f'echo "$* with $CMAKE_ARGS" >>"{calls}"', "c++": "true"}
        for name, line in (usual | {"uname": "echo Linux"} | (lines or {})).items():
            (programs / name).write_text(f"#!/bin/sh\n{line}\n")
            (programs / name).chmod(0o755)
        calls.write_text("")
        env["PATH"] = f"{programs}:{os.environ['PATH']}"
        done = subprocess.run(tmp_path / "scripts/setup", env=env, capture_output=True, text=True)
        return done, [line for line in calls.read_text().splitlines() if "pip install" in line]

    return run


@pytest.mark.parametrize(
    ("machine", "version", "works"),
    [("x86_64", "15.1", False), ("arm64", "13.6.1", False), ("arm64", "14.0", True)],
)
def test_a_mac_that_torch_lacks_is_told_before_any_installing(setup, machine, version, works):
    uname = f'[ "$1" = -s ] && echo Darwin || echo {machine}'
    done, installs = setup({"uname": uname, "sw_vers": f"echo {version}"})
    assert (done.returncode == 0, bool(installs)) == (works, works)
    assert ("Apple silicon and macOS 14" in done.stderr) != works


def test_a_cluster_replaces_a_native_build_by_a_portable_one_once(setup):
    (native,) = setup(PORTABLE="0")[1]
    assert "GGML_NATIVE" not in native
    llama, _ = setup({"sbatch": "true"})[1]
    assert "--no-cache-dir llama-cpp-python" in llama and "-DGGML_CPU_ALL_VARIANTS=ON" in llama
    assert setup()[1] == setup(PORTABLE="0")[1] == []


def test_an_old_compiler_gets_one_portable_library(setup):
    llama, _ = setup({"c++": '[ "$1" = --version ]'}, PORTABLE="1")[1]
    assert "-DGGML_NATIVE=OFF" in llama and "ALL_VARIANTS" not in llama


def pip_that(tmp_path, prints, status):
    (tmp_path / "printed").write_text("\n".join(prints) + "\n")
    return {"python": f'[ "$3" != install ] || {{ cat "{tmp_path}/printed"; exit {status}; }}'}


@pytest.mark.parametrize(
    "steps",
    [[f"[{x}/200] c++" for x in (1, 50, 51, 200)], [f"[{x:3}%] c++" for x in (0, 25, 26, 100)]],
)
def test_each_phase_and_the_share_of_the_build_are_shown(setup, tmp_path, steps):
    prints = [
        "  Downloading tqdm-4.67.1-py3-none-any.whl (78 kB)",
        "  Downloading torch-2.13.0-cp311-cp311-linux_x86_64.whl (899.7 MB)",
        "  Installing collected packages: pathspec, scikit-build-core",
        "  Running command Building wheel for llama-cpp-python (pyproject.toml)",
        *(f"  {step}" for step in steps),
        "Installing collected packages: torch, cogexp",
    ]
    done, _ = setup(pip_that(tmp_path, prints, 0) | {"nvidia-smi": "false"}, PORTABLE="0")
    assert [line.split(maxsplit=1)[1] for line in done.stderr.splitlines()[1:]] == [
        "Finding and downloading packages.",
        "torch, 899.7 MB",
        "Compiling llama.cpp for this processor.",
        "25%",
        "100%",
        "Installing.",
        "Set up.",
    ]


def test_a_failed_build_shows_the_compilers_error_and_is_tried_again(setup, tmp_path):
    cause = "c++: fatal error: Killed signal terminated program cc1plus"
    prints = [cause, *["a warning"] * 100, "ERROR: Failed building wheel"]
    done, _ = setup(pip_that(tmp_path, prints, 1), PORTABLE="0")
    assert done.returncode == 1 and cause in done.stderr and prints[-1] in done.stderr
    assert setup(PORTABLE="0")[1]


def test_the_build_is_of_the_libraries_that_are_loaded(llama_source, tmp_path):
    bindings = Path(llama_source).parents[1]
    if not ((bindings / "llama_cpp").is_dir() and shutil.which("cmake") and shutil.which("ninja")):
        pytest.skip("needs cmake, ninja and the source of llama-cpp-python around llama.cpp's")
    trimmed = f"-DCMAKE_PROJECT_llama_cpp_INCLUDE={ROOT / 'scripts/llama.cmake'}"
    subprocess.run(["cmake", "-GNinja", "-S", bindings, "-B", tmp_path, trimmed], check=True)
    planned = subprocess.check_output(["ninja", "-C", tmp_path, "-n"], text=True)
    targets = set(re.findall(r"CMakeFiles/([\w-]+)\.dir", planned))
    assert {x for x in targets if not x.startswith("ggml")} == {"llama"}
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    assert sum("-O1" in x["command"].split() for x in commands) == 4
