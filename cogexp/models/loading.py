"""Loading a model's weights, and the stages that make plain weights of 4-bit ones or an adapter."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from cogexp.core import console
from cogexp.core.errors import ModelError, first_line
from cogexp.core.libraries import import_extra
from cogexp.core.store import Store
from cogexp.models.lora import merge_adapter
from cogexp.models.save import save_model
from cogexp.models.source import ModelSource
from cogexp.models.tokenizer import load_tokenizer

VERSION = 2
# Beside an adapter that was trained over NF4 weights, since peft's own files do not say so.
QUANTIZED_BASE = "base_quantization.json"


def read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each kind of bad config has its own exception
        raise ModelError(f"{folder}: cannot read config.json: {first_line(error)}") from error


def load_model(
    folder: Path, dtype: torch.dtype | None, config: Any = None, quantized_on: Any = None
) -> Any:
    """Without a `dtype`, the weights stay as they are stored, in their mapped file.

    `quantized_on` is the device that takes the weights in 4 bits.
    """
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    options = {"config": config or read_config(folder), "dtype": dtype or "auto"}
    options["config"].dtype = dtype  # it may misstate that of the weights
    if quantized_on is not None:
        import_extra("bitsandbytes", "qlora", "QLoRA")
        options["device_map"] = {"": quantized_on}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    with TemporaryDirectory(prefix="cogexp-") as bare:
        for path in folder.iterdir():  # transformers would add an adapter that lies beside them
            if not path.name.startswith("adapter_"):
                Path(bare, path.name).symlink_to(path.absolute())
        try:
            model, found = AutoModelForCausalLM.from_pretrained(
                bare, output_loading_info=True, **options
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            reason = first_line(error).replace(bare, str(folder))
            raise ModelError(
                f"{folder} does not load as a causal language model: {reason}"
            ) from error
    if missing := sorted(found["missing_keys"]):  # transformers fills them with noise
        raise ModelError(
            f"{folder} lacks {len(missing)} of its tensors, such as {missing[0]}. "
            "Check that it is a whole causal language model."
        )
    for module in model.modules():
        # In evaluation, bitsandbytes would repack the weights for a kernel that has no gradient.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def dequantized(source: ModelSource, store: Store) -> ModelSource:
    """The model that QLoRA adapts: plain weights with the values that 4 bits leave of them.

    Loading them in 4 bits gives these values again, so training and merging share one base.
    """

    def make(folder: Path) -> None:
        model = load_model(source.folder, None, quantized_on="cpu")
        turned = [
            name
            for name, module in model.named_modules()
            if getattr(module, "source_cls", object).__name__ == "Conv1D"
        ]
        model.dequantize()
        vars(model).pop("_weight_conversions", None)  # or saving fails in transformers 5.17
        for module in map(model.get_submodule, turned):  # GPT-2 stores them as [inputs, outputs]
            module.weight.data = module.weight.data.T.contiguous()
        save_model(model, None, folder / "model")

    inputs = {"version": VERSION, "files": source.key}
    entry = store.get("dequantized", inputs, make, "the base model's 4-bit values")
    return ModelSource(entry.path / "model", entry.key)


def with_adapter_merged(source: ModelSource, store: Store) -> ModelSource:
    if source.base is None:
        return source
    base = with_adapter_merged(source.base, store)
    published = getattr(read_config(base.folder), "quantization_config", {})
    if (source.folder / QUANTIZED_BASE).exists() or published.get("quant_method") == "bitsandbytes":
        base = dequantized(base, store)

    def make(folder: Path) -> None:
        from peft.utils import load_peft_weights

        console.say(f"Merging the adapter in {source.folder} into its base, {base.folder}.")
        model = load_model(base.folder, None)
        rows = model.get_input_embeddings().num_embeddings
        if not any(source.folder.glob("adapter_model.*")):  # peft would ask the Hub for them
            raise ModelError(f"{source.folder} lacks adapter_model.safetensors. Save it again.")
        for name, weight in load_peft_weights(str(source.folder), device="cpu").items():
            if "embed" in name and "lora" not in name and len(weight) > rows:  # tokens were added
                model.resize_token_embeddings(len(weight))
        tokenizer = load_tokenizer(source.tokenizer_folder)
        with TemporaryDirectory(dir=folder) as scratch:
            merged = merge_adapter(model, source.folder, Path(scratch))
            save_model(merged, tokenizer, folder / "model")

    entry = store.get("merged", {"version": VERSION, "files": source.key}, make, "the merged model")
    return ModelSource(entry.path / "model", entry.key)
