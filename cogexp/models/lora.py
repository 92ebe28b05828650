"""LoRA adapters, through peft."""

from pathlib import Path
from typing import Any

import torch

from cogexp.config.model import ModelConfig
from cogexp.errors import ModelError, first_line


def add_adapter(model: Any, cfg: ModelConfig) -> Any:
    """Freeze the model and add an adapter, which peft keeps in fp32."""
    from peft import LoraConfig, get_peft_model

    if not hasattr(model, "get_output_embeddings"):
        raise ModelError("LoRA needs a transformers model. Pass model.lora_rank=0.")
    options: dict[str, Any] = {}
    if cfg.lora_embeddings or cfg.resize_embeddings:  # new tokens' rows must be learnt
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        options["modules_to_save"] = [name for name, part in model.named_modules() if part in ends]
        options["ensure_weight_tying"] = ends[0].weight is ends[1].weight
    config = LoraConfig(
        r=cfg.lora_rank,
        lora_alpha=cfg.lora_alpha or 2 * cfg.lora_rank,
        lora_dropout=cfg.lora_dropout,
        target_modules=cfg.lora_targets or "all-linear",
        fan_in_fan_out=any(type(part).__name__ == "Conv1D" for part in model.modules()),
        task_type="CAUSAL_LM",
        **options,
    )
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        raise ModelError(f"model.lora_targets: {first_line(error)}") from error
    adapted.peft_config["default"].base_model_name_or_path = cfg.name  # not the cache's folder
    return adapted


def merge_adapter(base: Any, adapter: Path) -> Any:
    """`base` with the adapter added in. Give it in fp32, or small updates are rounded away."""
    from peft import PeftModel

    merged = PeftModel.from_pretrained(base, adapter, torch_device="cpu").merge_and_unload()
    embedding, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    if head is not None and not torch.equal(embedding.weight, head.weight):
        # Marked as tied, a trained head would be replaced by the embedding on the next load.
        merged.config.tie_word_embeddings = False
    return merged
