import re

import pytest

from cogexp.core.config.shipping import LEVELS, NEED_IMATRIX, QuantizingConfig
from cogexp.core.errors import ConfigError, LlamaError
from cogexp.making.quantize.stage import METHODS
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.files import weigh
from cogexp.runtime.llama.quantizer import quantize_file
from tests.making.quantize.in_child import refusals


def test_the_lists_are_llama_cpps(reference, tmp_path):
    outcome = run_in_child(refusals, reference.path, tmp_path)

    made = {level for level, reason in outcome.items() if reason is None}
    asking = {level for level, reason in outcome.items() if reason and "imatrix" in reason}
    assert asking == set(NEED_IMATRIX)
    assert made | asking == set(LEVELS)
    assert outcome.keys() - set(LEVELS) == {"NVFP4"}  # it runs such files, but cannot make them
    assert {level: weigh(tmp_path / level).level for level in made} == {m: m for m in made}


def test_every_method_that_the_config_takes_exists():
    assert QuantizingConfig.__dataclass_fields__["method"].metadata["choices"] == tuple(METHODS)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quant": "Q4_KM"}, "Did you mean Q4_K_M?"),
        ({"quant": ["Q8_0", "iq2_xs"]}, "IQ2_XS needs an importance matrix"),
        ({"calibration_tokens": 0}, "must be at least 1"),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        QuantizingConfig(**keys)


def test_each_level_is_made_once_and_the_reference_is_not_made_again():
    cfg = QuantizingConfig(quant=["q4_0", "F16", "Q4_0", "IQ2_XS"], method="imatrix")
    assert (cfg.levels, cfg.calibrates) == (["Q4_0", "IQ2_XS"], True)
    cfg = QuantizingConfig(quant=["F16", "BF16"], reference="BF16", method="imatrix")
    assert (cfg.levels, cfg.calibrates) == (["F16"], False)


def test_a_refusal_gives_llama_cpps_reason(tmp_path):
    (tmp_path / "text.gguf").write_text("not a model")
    with pytest.raises(LlamaError, match=r"cannot quantize .*text\.gguf to Q8_0: .*magic"):
        run_in_child(quantize_file, tmp_path / "text.gguf", tmp_path / "out.gguf", "Q8_0")
