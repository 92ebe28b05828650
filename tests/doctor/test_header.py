import os
import pickle
import struct
import tracemalloc
from dataclasses import replace

import gguf
import pytest

from cogexp.doctor.findings import Finding
from cogexp.doctor.structure import read_structure
from cogexp.runtime.llama.header import Array, HeaderError, Truncated, read_header
from cogexp.runtime.llama.rewrite import write_copy
from tests.doctor.faults import TEMPLATE, mutated


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def plain(metadata):
    return {key: item.read() if isinstance(item, Array) else item for key, item in metadata.items()}


def read_by_gguf(path):
    reader = gguf.GGUFReader(path)
    fields = {key: item.contents() for key, item in reader.fields.items() if "GGUF." not in key}
    return fields, reader.tensors


def test_reads_what_the_gguf_package_reads(talker):
    header, (fields, tensors) = read_header(talker), read_by_gguf(talker)
    assert plain(header.metadata) == fields
    assert [(t.name, t.shape, t.type, t.offset, t.size) for t in header.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type, t.data_offset, t.n_bytes) for t in tensors
    ]
    assert header.parameters == sum(t.n_elements for t in tensors)


ABSURD = {
    "tensors": start(2**62, 0),
    "keys": start(0, 2**40),
    "key's length": start(0, 1) + struct.pack("<Q", 2**63),
    "string's length": start(0, 1) + text(b"a") + struct.pack("<IQ", 8, 2**29),
    "numbers": start(0, 1) + text(b"a") + struct.pack("<IIQ", 9, 4, 2**28),
    "strings": start(0, 1) + text(b"a") + struct.pack("<IIQ", 9, 8, 2**26),
    "a string among strings": start(0, 1) + text(b"a") + struct.pack("<IIQQ", 9, 8, 9, 2**64 - 1),
    "arrays in arrays": start(0, 1) + text(b"a") + struct.pack("<IIQ", 9, 9, 1),
    "rank": start(1, 0) + text(b"t") + struct.pack("<I", 2**31),
    "shape": start(1, 0) + text(b"t") + struct.pack("<IQQ", 2, 2**40, 2**40),
    "alignment": start(0, 1) + text(b"general.alignment") + struct.pack("<II", 4, 0),
}


@pytest.mark.parametrize("claim", ABSURD)
def test_absurd_claims_are_refused_in_little_memory(claim, broken):
    broken.write_bytes(ABSURD[claim])
    os.truncate(broken, 1 << 30)  # sparse, and large enough to make most of the claims good
    tracemalloc.start()
    finding = read_structure(broken)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert finding.cause == "not_gguf" and "header is damaged" in finding.evidence
    assert peak < 1_000_000


def test_every_cut_of_a_header_is_called_truncated(talker, broken):
    data = talker.read_bytes()
    for length in range(4, read_header(talker).table[1], 37):
        broken.write_bytes(data[:length])
        with pytest.raises(Truncated, match="ends inside its header"):
            read_header(broken)


def test_mutated_headers_are_read_or_refused(talker, broken):
    outcomes = set()
    for seed in range(400):
        broken.write_bytes(mutated(talker, seed))
        found = read_structure(broken)
        outcomes.add(found.cause if isinstance(found, Finding) else "read")
        if not isinstance(found, Finding):
            plain(found[0].metadata)
    assert outcomes >= {"read", "not_gguf", "truncated", "unsupported", "bad_tensors"}


def test_an_error_survives_the_way_from_a_child_process(broken):
    error = HeaderError(broken, "it is odd")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_copy_differs_in_its_changes_alone(talker, broken):
    tokens = read_header(talker).metadata["tokenizer.ggml.tokens"]
    changes = {"general.name": "é" * 99, "a.flag": True, "a.below": -3, "a.part": 0.5}
    write_copy([read_header(talker)], changes | {TEMPLATE: None, "a.list": tokens}, broken)
    (before, old), (after, new) = read_by_gguf(talker), read_by_gguf(broken)
    del before[TEMPLATE]
    assert after == before | changes | {"a.list": before["tokenizer.ggml.tokens"]}
    assert [(t.name, t.data.tobytes()) for t in new] == [(t.name, t.data.tobytes()) for t in old]


def test_shards_are_joined_into_the_file_that_they_came_from(talker, broken):
    whole = read_header(talker)
    halves = [replace(whole, tensors=part) for part in (whole.tensors[:7], whole.tensors[7:])]
    write_copy(halves, {}, broken)
    assert broken.read_bytes() == talker.read_bytes()
