import re

import numpy as np
import pytest
import torch

from cogexp.runtime.chat.renderer import TemplateError, render_chat
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.files import weigh
from cogexp.runtime.llama.quantizer import quantize_file
from tests.runtime import in_child
from tests.tiny import tiny_tokenizer


def test_the_vocabulary_reads_text_as_the_real_tokenizer_does(lively):
    text, tokenizer = "<|im_start|>Grüße, 世界!\n\n  12\x00", tiny_tokenizer()
    found = run_in_child(in_child.read_vocabulary, lively[1], text)
    assert found["ids"] == tokenizer.encode(text)
    assert found["plain_ids"] == tokenizer.encode(text, split_special_tokens=True)
    assert found["text"] == text
    assert tokenizer.eos_token_id in found["end_tokens"]
    assert found["architecture"] == "llama"
    chat = [{"role": "user", "content": text}]
    expected = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert found["prompt"] == expected
    assert found["with_bos"] == [[tokenizer.bos_token_id, *tokenizer.encode("a")]] * 2


def test_logits_over_several_batches_are_those_of_transformers(lively):
    model, path = lively
    ids = list(range(10, 90))
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    np.testing.assert_allclose(run_in_child(in_child.logits, path, ids), expected, atol=0.1)


def test_a_gpu_gives_the_logits_of_the_processor(lively):
    if not run_in_child(in_child.has_gpu):
        pytest.skip("llama.cpp was built without a GPU")
    ids = list(range(10, 90))
    on_cpu, on_gpu = (run_in_child(in_child.logits, lively[1], ids, x) for x in (0, "auto"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.2)


@pytest.mark.parametrize("level", ["Q4_K_M", "Q2_K", "Q4_0", "Q8_0"])
def test_weights_are_counted_as_llama_cpp_counts_them(lively, tmp_path, level):
    lines, target = [], tmp_path / "file.gguf"
    run_in_child(quantize_file, lively[1], target, level, log=lines)
    log, weights = "\n".join(lines), weigh(target)
    fallbacks = re.search(r"(\d+) of \d+ tensor\(s\) required fallback", log)
    assert weights.fallback_tensors == (int(fallbacks[1]) if fallbacks else 0)
    assert (weights.fallback_tensors > 0) == (level != "Q8_0")
    bits = float(re.search(r"quant size.*\(([\d.]+) BPW", log)[1])
    assert weights.bits_per_weight == pytest.approx(bits, abs=0.01)
    assert (weights.level, weights.bytes) == (level, target.stat().st_size)


def test_templates_render_as_in_transformers():
    template = """{{ bos_token }}{% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% generation %}{{ message.content }}{% endgeneration %}
    {% endfor %}{{ tools | tojson(indent=1) }}{{ tools | tojson }}{{ add_generation_prompt }}"""
    chat = [{"role": "user", "content": text} for text in ("a", "b", "c")]
    tools = [{"name": "é<b>", "description": "'"}]
    expected = tiny_tokenizer().apply_chat_template(
        chat, tools, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    assert render_chat(template, chat, tools, bos_token="<|endoftext|>") == expected


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system turn') }}", "no system turn"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_bad_template_is_a_short_error(template, reason):
    with pytest.raises(TemplateError, match=reason):
        render_chat(template, [])
