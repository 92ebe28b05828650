"""Runs one of llama.cpp's converters, as `python -P converter_main.py SCRIPT VOCABULARY OPTIONS…`.

The converter knows tokenizers by a table of hashes, and refuses any other. So where cogexp has
written a VOCABULARY file, its keys take the place of the converter's own.
"""

import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def main() -> None:
    script, vocabulary, *options = sys.argv[1:]
    root = Path(script).parent
    sys.path[:0] = [str(root), str(root / "gguf-py")]
    gguf, conversion = import_module("gguf"), import_module("conversion")
    find, start = conversion.get_model_class, conversion.ModelBase.__init__

    def with_old_names(model: Any, *arguments: Any, **options: Any) -> None:
        """The converter asks for some settings by names that transformers has dropped."""
        start(model, *arguments, **options)
        config = model.hparams
        if config.get("model_type") == "gpt_neox":
            config["rotary_pct"] = config["rope_parameters"]["partial_rotary_factor"]
        if config.get("model_type") == "granitemoehybrid":
            old = {"full_attention": "attention", "linear_attention": "mamba"}
            config["layer_types"] = [old.get(kind, kind) for kind in config["layer_types"]]

    def set_vocab(model: Any) -> None:
        for key, field in gguf.GGUFReader(vocabulary).fields.items():
            if key.startswith("tokenizer.") or key == "general.name":
                model.gguf_writer.add_key_value(key, field.contents(), *field.types)

    def amended(name: str, **kind: Any) -> Any:
        found = find(name, **kind)
        if vocabulary:
            found.set_vocab = set_vocab
        # transformers drops the layers that predict further tokens, but not their count.
        found.no_mtp = found.supports_mtp_export
        return found

    vars(conversion)["get_model_class"] = amended
    conversion.ModelBase.__init__ = with_old_names
    sys.argv = [script, *options]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
