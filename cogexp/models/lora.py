"""LoRA adapters, through peft."""

import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from cogexp.core.config.training import ModelConfig
from cogexp.core.errors import ModelError, first_line
from cogexp.models.parts import fp32_logits, logit_error

# SmolLM2's turn tokens have a cosine of 0.9998 with unused ones, and of 0.993 in its chat model.
_FAINT, _ALIKE = 0.1, 0.999
_ROWS_AT_ONCE = 4096
_MERGE_TOLERANCE = 0.01
_MAMBA = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def add_adapter(model: Any, cfg: ModelConfig, new_tokens: Sequence[int] = ()) -> Any:
    """Freeze the model and add an adapter, which peft keeps in fp32.

    The rows of `new_tokens` in the embedding and the head are trained too.
    """
    from peft import LoraConfig, get_peft_model

    if not hasattr(model, "get_output_embeddings"):
        raise ModelError("LoRA needs a transformers model. Pass model.lora_rank=0.")
    options: dict[str, Any] = {}
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for end in ends for name, part in model.named_modules() if part is end]
    tied = ends[0].weight is ends[1].weight
    # peft has no way to train single rows of a layer that has an adapter.
    adapts_an_end = any(name.endswith(tuple(cfg.lora_targets)) for name in names)
    if cfg.trains_embeddings or (new_tokens and adapts_an_end):
        options |= {"modules_to_save": names, "ensure_weight_tying": tied}
    elif new_tokens:
        options["trainable_token_indices"] = {x: list(new_tokens) for x in names[: 2 - tied]}
    if not cfg.lora_targets and model.config.model_type in _MAMBA:
        options["exclude_modules"] = ["out_proj"]  # Mamba's kernels read its weight directly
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
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings=True")  # the merge unties them
            adapted = get_peft_model(model, config)
    except ValueError as error:
        raise ModelError(f"model.lora_targets: {first_line(error)}") from error
    adapted.peft_config["default"].base_model_name_or_path = cfg.name  # not the cache's folder
    adapted.peft_config["default"].revision = cfg.revision
    return adapted


def untrained_tokens(model: Any, tokens: Collection[int]) -> list[int]:
    """Those of `tokens` that the model never learnt, as a base model's turn markers may be.

    Such a row is next to zero, or the same as that of another token that never came up.
    """
    found = set()
    ids = torch.tensor(sorted(tokens), dtype=torch.long)
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        # In fp32, a part at a time: bf16 would move a cosine by 0.004.
        own, parts = end.weight.detach()[ids].float(), end.weight.detach().split(_ROWS_AT_ONCE)
        norms = torch.cat([part.float().norm(dim=1) for part in parts]).cpu()
        products = torch.cat([own @ part.float().mT for part in parts], 1).cpu()
        alike = products > _ALIKE * norms[ids, None] * norms
        found |= set(ids[(norms[ids] < _FAINT * norms.median()) | (alike.sum(1) > 1)].tolist())
    return sorted(found)


def _widen(model: Any, scratch: Path) -> None:
    """To fp32 a tensor at a time, each in a mapped file that the system can take out of memory."""
    for number, weight in enumerate(model.parameters()):
        path = str(scratch / str(number))
        mapped = torch.from_file(path, shared=True, size=weight.numel(), dtype=torch.float32)
        weight.data = mapped.view(weight.shape).copy_(weight.data)
    model.config.dtype = torch.float32


def merge_adapter(base: Any, adapter: Path, scratch: Path) -> Any:
    """`base` with the adapter added in, in fp32, since 16 bits would round small updates away.

    Its weights lie in the folder `scratch`, which must last until the model is saved.
    """
    from peft import PeftModel

    ids = list(range(2, 18))
    was_tied = base.get_input_embeddings().weight is base.get_output_embeddings().weight
    _widen(base, scratch)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about tied weights, which are seen to below
            warnings.filterwarnings("error", ".*missing adapter keys")
            adapted = PeftModel.from_pretrained(base, adapter, torch_device="cpu")
            before = fp32_logits(adapted, ids)
            _untie(adapted)
            merged = adapted.merge_and_unload()
    except (ValueError, RuntimeError, OSError, TypeError, AttributeError, UserWarning) as error:
        raise ModelError(
            f"The adapter in {adapter} cannot be merged into its base: {first_line(error)[:300]} "
            "Check base_model_name_or_path in its adapter_config.json."
        ) from error
    embedding, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    # Marked as tied, a trained head would be replaced by the embedding on the next load. peft
    # unmarks even one that stayed the same, and the file would then hold it twice.
    merged.config.tie_word_embeddings = was_tied and torch.equal(embedding.weight, head.weight)
    if merged.config.tie_word_embeddings:
        head.weight = embedding.weight
    if not (moved := logit_error(before, fp32_logits(merged, ids))) <= _MERGE_TOLERANCE:
        raise ModelError(
            f"Merging the adapter in {adapter} moves the logits by {moved:.1%}, so the result "
            "would be another model. Train it with other model.lora_targets."
        )
    return merged


def _untie(adapted: Any) -> None:
    """An update that is merged into a tied head must not reach the embedding, nor the reverse."""
    seen = set()
    for module in adapted.modules():
        weight = module._parameters.get("weight")
        if weight is not None and weight.data_ptr() in seen:
            module.weight = torch.nn.Parameter(weight.detach().clone(), weight.requires_grad)
        elif weight is not None:
            seen.add(weight.data_ptr())
