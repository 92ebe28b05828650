"""A LoRA adapter as a GGUF file, for llama.cpp to add to the base model's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
from safetensors.torch import load_file
from torch import Tensor

from cogexp.core import console
from cogexp.core.config.shipping import QuantizingConfig
from cogexp.core.files import read_json
from cogexp.core.store import Store
from cogexp.making.export.converter import Converter
from cogexp.making.export.verify import verify_adapter
from cogexp.making.export.writer import Planned, write_tensors
from cogexp.models.families import Family, family_of
from cogexp.models.loading import read_config
from cogexp.models.source import ADAPTER_CONFIG
from cogexp.runtime.llama.files import GgufFile

VERSION = 1
ADAPTER_FILE, BASE_FILE = "adapter.gguf", "adapter-base.gguf"
_WEIGHTS, _DOWN, _UP = "adapter_model.safetensors", ".lora_A.weight", ".lora_B.weight"


def export_adapter(
    adapter: Path,
    base_model: Path,
    base: GgufFile,
    merged: GgufFile,
    cfg: QuantizingConfig,
    store: Store,
) -> Path | None:
    """None for an adapter that is more than low-rank updates of the layers' matrices."""
    weights = load_file(adapter / _WEIGHTS)
    if not all(name.endswith((_DOWN, _UP)) and "lm_head" not in name for name in weights):
        console.say("The adapter trains embeddings or the head, so it ships only merged.")
        return None

    def make(folder: Path) -> None:
        config, path = read_config(base_model), folder / ADAPTER_FILE
        if family := family_of(config):
            writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[family.gguf_arch])
            writer.add_type(gguf.GGUFType.ADAPTER)
            writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
            alpha = read_json(adapter / ADAPTER_CONFIG)["lora_alpha"]
            writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
            write_tensors(writer, list(_plan(weights, family, config)), "F32", path)
        else:
            Converter(cfg.converter).convert_adapter(adapter, base_model, path)
        error = verify_adapter(path, base.path, merged.path, merged.level)
        console.say(
            f"Exported the adapter ({console.size(path.stat().st_size)}). Verified in llama.cpp: "
            f"on its base, it is within {error:.2%} of the merged file."
        )

    inputs = {"version": VERSION, "base": base.key, "merged": merged.key}
    return store.get("adapter", inputs, make, "the GGUF adapter").path / ADAPTER_FILE


def _plan(weights: dict[str, Tensor], family: Family, config: Any) -> Iterator[Planned]:
    for name in sorted(name.removesuffix(_UP) for name in weights if name.endswith(_UP)):
        down, up = weights[name + _DOWN], weights[name + _UP]
        own = name.removeprefix("base_model.model.") + ".weight"
        for target, rows in family.file_rows(own, len(up), config).items():
            for suffix, tensor in (("lora_a", down), ("lora_b", up[rows])):
                yield Planned(f"{target}.{suffix}", tuple(tensor.shape), tensor.clone)
