"""scripts/check_doctor.py has the whole matrix of real files, which takes too long for a test."""

from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.doctor.examine import examine
from cogexp.making.export.stage import export
from tests.doctor.faults import LLAMA_2, TEMPLATE, edit


def test_smollm2_with_llama_2s_template(hub_model, tmp_path, broken):
    exported = export(hub_model(), "smollm2", QuantizingConfig(), Store(tmp_path))
    [finding] = examine(edit(exported.path, broken, {TEMPLATE: LLAMA_2})).findings
    assert finding.cause == "wrong_chat_template" and "which is empty" in finding.evidence
    assert finding.remedy.startswith("With the ChatML format, 5 of 5 replies are real")
