"""What scripts/setup decides. It runs in a copy, where Python only notes its calls."""

import os
import shutil
import subprocess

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
