import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from cogexp.doctor.examine import Settings, examine
from cogexp.doctor.findings import Cause
from cogexp.doctor.talk import TEXT
from cogexp.runtime.llama.header import read_header
from tests.doctor import faults
from tests.doctor.faults import ADD_BOS, EOS, FAULTS, TEMPLATE, edit, token


def first(*arguments, **options):
    diagnosis = examine(*arguments, **options)
    assert not diagnosis.healthy
    return diagnosis.findings[0]


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named_first(name, talker, broken):
    fault = FAULTS[name]
    fault.make(talker, broken)
    finding = first(broken, talker if fault.reference else None)
    assert finding.cause == fault.cause, finding
    assert fault.evidence in finding.evidence
    assert bool(finding.repair) == fault.fixable
    if name == "three values a weight":
        assert re.search(r"to Q\d_K\w*: it is the lowest level", finding.remedy)


def test_every_cause_has_a_test():
    elsewhere = {"timeout", "empty_output", "weak_model"}
    assert {fault.cause for fault in FAULTS.values()} | elsewhere == set(Cause)


def test_a_sound_file_is_healthy_against_its_original_model(talker, broken):
    faults.quantized("Q4_K_M")(talker, broken)
    # A default that another converter spells out is no difference.
    spelt_out = edit(broken, broken.with_name("other.gguf"), {"llama.expert_count": 0})
    diagnosis = examine(spelt_out, talker.parent / "model")
    assert diagnosis.healthy
    assert 0 < float(diagnosis.observations["KL divergence"]) < 0.5
    [note] = diagnosis.findings
    assert note.cause == "weak_model" and "1 of 3" in note.evidence
    assert all(word in note.remedy for word in ("temperature of", "context of", "grammar gives"))


def test_a_small_base_model_is_not_broken(talker, broken):
    """It has no template, knows little English, and has never seen the tokens of a chat."""
    edit(talker, broken, {TEMPLATE: None})
    broken.write_bytes(broken.read_bytes().replace(b"<|im_start|>", b"<|reserved|>"))
    diagnosis = examine(broken)
    assert diagnosis.findings == []
    assert "base model" in diagnosis.observations["chat"]


def test_a_step_that_outlasts_its_limit(talker):
    finding = first(talker, settings=Settings(timeout=0.01))
    assert finding.cause == "timeout" and "0.01 s while loading" in finding.evidence


def test_a_request_that_overflows_the_users_context(talker):
    finding = first(talker, settings=Settings(prompt=TEXT, context=256))
    assert finding.cause == "decode_error" and "memory slot" in finding.evidence
    assert "runs with a context of 1024" in finding.remedy


def test_empty_replies_with_no_cause(talker, broken):
    """With no final norm all logits are equal, and the first token is an end token."""
    shutil.copyfile(talker, broken)
    norm = next(t for t in read_header(broken).tensors if t.name == "output_norm.weight")
    np.memmap(broken, np.float32, "r+", norm.offset, norm.shape)[:] = -0.0
    finding = first(broken)
    assert finding.cause == "empty_output" and "<|endoftext|>" in finding.evidence


def test_damage_is_only_likely_without_a_reference(talker, broken):
    scrambled = broken.with_name("scrambled.gguf")
    FAULTS["scrambled weights"].make(talker, scrambled)
    faults.quantized("TQ2_0")(scrambled, broken)
    finding = first(broken)
    assert (finding.cause, finding.likely) == ("quantization_damage", True)
    assert f"{read_header(broken).bits_per_weight:.2f} bits a weight" in finding.evidence


def test_the_reference_supplies_what_keeps_a_file_from_loading(talker, broken):
    finding = first(edit(talker, broken, {"llama.block_count": 3}), talker)
    assert (finding.cause, finding.repair) == ("metadata_mismatch", {"llama.block_count": 2})


def test_lost_merges_show_in_the_text_that_they_would_have_joined(talker, broken):
    merges = read_header(talker).metadata["tokenizer.ggml.merges"]
    end = merges.end - 8 - len(merges.read()[-1].encode())
    edit(talker, broken, {"tokenizer.ggml.merges": replace(merges, count=len(merges) - 1, end=end)})
    finding = first(broken, talker)
    assert finding.cause == "tokenizer_mismatch" and "tokenizer.ggml.merges" in finding.repair


def test_what_llama_cpp_makes_good_by_itself_is_only_a_note(talker, broken):
    """Llama 3 ships with a spare BOS, and Gemma with an EOS that does not end its turns."""
    template = "{{ bos_token }}" + read_header(talker).metadata[TEMPLATE]
    edit(talker, broken, {TEMPLATE: template, ADD_BOS: True, EOS: token(talker, "<|endoftext|>")})
    diagnosis = examine(broken)
    assert diagnosis.healthy
    assert [finding.cause for finding in diagnosis.findings[:2]] == ["double_bos", "wrong_eos"]


def test_mutated_files_give_a_diagnosis(talker, broken):
    """Only the first few that get past the header: scripts/check_doctor.py runs more."""
    reached = 0
    for seed in range(100):
        broken.write_bytes(faults.mutated(talker, seed))
        diagnosis = examine(broken)
        assert diagnosis.findings and diagnosis.findings[0].cause != "timeout"
        reached += bool(diagnosis.log)
        if reached == 3:
            return
    pytest.fail("no mutation reached llama.cpp")


def test_an_end_token_beyond_the_vocabulary_is_a_fault_with_its_repair(talker, broken):
    finding = first(edit(talker, broken, {EOS: 9_999_999}))
    assert (finding.cause, finding.repair) == ("wrong_eos", {EOS: token(talker, "<|im_end|>")})
