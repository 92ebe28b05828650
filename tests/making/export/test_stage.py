from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.store import Store
from cogexp.making.export.stage import export
from cogexp.models.tokenizer import load_tokenizer
from cogexp.runtime.llama.header import read_header


def test_a_file_is_reused_until_its_model_or_template_changes(tiny_llama, tmp_path, capsys):
    def run(key="model", tokenizer=None, **keys):
        return export(tiny_llama, key, QuantizingConfig(**keys), Store(tmp_path), tokenizer)

    first = run()
    assert "Verified" in capsys.readouterr().err
    tokenizer = load_tokenizer(tiny_llama)
    tokenizer("leaves its settings behind", truncation=True, max_length=2)
    assert run(tokenizer=tokenizer, quant="Q2_K", method="imatrix") == first
    assert "Reusing the F16 file" in capsys.readouterr().err

    assert run("retrained").key != first.key
    tokenizer.chat_template = {"default": "A: {{ messages[0].content }}", "tool_use": "{{ tools }}"}
    metadata = read_header(run(tokenizer=tokenizer).path).metadata
    assert metadata["tokenizer.chat_template"] == "A: {{ messages[0].content }}"
    assert metadata["tokenizer.chat_template.tool_use"] == "{{ tools }}"
