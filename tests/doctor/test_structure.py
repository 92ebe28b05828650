import os
import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save

from cogexp.doctor.examine import examine
from cogexp.runtime.llama.header import read_header
from cogexp.runtime.llama.rewrite import write_copy
from tests.doctor.faults import edit


def only_finding(path):
    diagnosis = examine(path)
    assert not diagnosis.healthy and not diagnosis.log
    [finding] = diagnosis.findings
    return finding


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (save({"w": np.zeros(3, np.float32)}), "safetensors"),
        (struct.pack("<II", 0x67676A74, 3), "old GGML"),
        (b"PK\x03\x04" + bytes(26) + b"model/data.pkl", "PyTorch"),
        (b'{"error": "Invalid credentials"}', "JSON"),
        (b"Entry not found", "Entry not found"),
        (b"", "empty"),
        (bytes(4096), "zeros"),
        (b"\x1b[2J\xff", "no format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_says_what_the_file_is_instead(content, words, broken):
    broken.write_bytes(content)
    finding = only_finding(broken)
    assert finding.cause == "not_gguf" and words in finding.evidence


def test_paths_that_are_no_files(tmp_path):
    (tmp_path / "model-Q8_0.gguf").touch()
    (tmp_path / "link.gguf").symlink_to(tmp_path / "gone")
    os.mkfifo(tmp_path / "pipe")
    assert "model-Q8_0.gguf?" in only_finding(tmp_path / "model-q8_0.gguf").remedy
    assert "model-Q8_0.gguf" in only_finding(tmp_path).remedy
    assert "is a link" in only_finding(tmp_path / "link.gguf").evidence
    assert "pipe" in only_finding(tmp_path / "pipe").evidence
    assert only_finding(tmp_path / ("x" * 300)).cause == "missing_file"


@pytest.mark.parametrize(("version", "words"), [(1, "version 1"), (3 << 24, "big-endian")])
def test_other_versions(version, words, broken):
    broken.write_bytes(b"GGUF" + struct.pack("<IQQ", version, 0, 0))
    finding = only_finding(broken)
    assert finding.cause == "unsupported" and words in finding.evidence


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"general.architecture": "clip"}, "projector"),
        ({"general.architecture": "nomic-bert"}, "embedding model"),
        ({"llama.pooling_type": 3}, "embedding model"),
        ({"general.type": "imatrix"}, "importance matrix"),
    ],
)
def test_other_kinds_of_gguf(changes, words, talker, broken):
    finding = only_finding(edit(talker, broken, changes))
    assert finding.cause == "not_a_language_model" and words in finding.evidence


def test_a_vocabulary_alone(talker, broken):
    write_copy([read_header(talker)], {}, broken, weights=False)
    assert "no tensors" in only_finding(broken).evidence


def test_missing_swapped_and_cut_shards(talker, tmp_path):
    whole = read_header(talker)
    paths = [tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    for number, path in enumerate(paths):
        part = replace(whole, tensors=whole.tensors[number::3])
        write_copy([part], {"split.count": 3, "split.no": number}, path)
    os.truncate(paths[2], paths[2].stat().st_size - 64)
    assert f"{paths[2].name} is 64 bytes short" in only_finding(paths[0]).evidence
    paths[2].replace(paths[1])
    finding = only_finding(paths[0])
    assert finding.cause == "missing_shard" and paths[2].name in finding.evidence
    paths[2].touch()
    assert "does not hold shard 2" in only_finding(paths[0]).evidence


def test_a_model_split_by_llama_cpp_is_sound(talker, tmp_path, llama_tool):
    command = [llama_tool("llama-gguf-split"), "--split-max-tensors", "12", talker, tmp_path / "m"]
    subprocess.run(command, check=True, capture_output=True)
    diagnosis = examine(tmp_path / "m-00002-of-00002.gguf")
    assert diagnosis.healthy
    assert diagnosis.observations["weights"].startswith(f"{read_header(talker).parameters:,}")
