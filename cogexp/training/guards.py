"""What can be known to go wrong before the first step."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from cogexp.core import console
from cogexp.core.config.training import TrainerConfig
from cogexp.core.errors import LESS_DISK, TrainingError
from cogexp.models.compute.device import Hardware
from cogexp.models.parts import token_embedding, trainable
from cogexp.training import processes

LESS_MEMORY = (
    "Lower trainer.micro_tokens or data.max_length, pass trainer.gradient_checkpointing=true, "
    "or train an adapter with model.lora_rank=16."
)

_LIBRARIES_BYTES = 0.6e9  # torch and transformers themselves
_STATES_PER_WEIGHT = {"torch.optim.Adafactor": 0, "torch.optim.SGD": 1}  # others: 2, as Adam


def is_out_of_memory(error: BaseException) -> bool:
    said = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and ("allocate memory" in said or "out of memory" in said)
    )


def check_fits_model(model: Any, max_id: int, longest: int) -> None:
    rows = getattr(token_embedding(model), "num_embeddings", None)
    if rows is not None and max_id >= rows:
        raise TrainingError(
            f"The data holds token id {max_id}, but the model's embedding has only {rows} rows. "
            "Use the model's own tokenizer, or, for added tokens, model.resize_embeddings=true "
            "(in Python: model.resize_token_embeddings(len(tokenizer)))."
        )
    config = getattr(model, "config", None)
    limit = getattr(config, "max_position_embeddings", None) or getattr(model, "max_length", None)
    if isinstance(limit, int) and longest > limit:
        raise TrainingError(
            f"An example has {longest} tokens, but the model takes at most {limit}. "
            f"Set data.max_length={limit} (in Python: max_seq_len)."
        )


@dataclass(frozen=True)
class Needs:
    """Bytes. `fixed` is what no batch setting can lower."""

    fixed: float
    activations: float
    disk: float


def estimate_needs(
    model: nn.Module,
    cfg: TrainerConfig,
    hardware: Hardware,
    optimizer: str,
    steps: int,
    longest: int,
    packed: bool,
) -> Needs:
    weights = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    trained = sum(weight.numel() * 4 for weight in trainable(model).values())
    states = trained * _STATES_PER_WEIGHT.get(optimizer, 2)
    shards = processes.count() if cfg.strategy == "fsdp" else 1

    # A pass keeps each linear layer's input and output, or about as much, for every token.
    vocabulary = getattr(token_embedding(model), "num_embeddings", 0)
    # A 4-bit weight is one column of bytes, and its state has the true shape.
    shapes = [getattr(x, "quant_state", x).shape for x in model.parameters()]
    kept: float = sum(sum(shape) for shape in shapes if len(shape) == 2 and vocabulary not in shape)
    kept *= (0.8 if packed else 1.2) * (0.2 if cfg.gradient_checkpointing else 1)
    logits = 0 if packed else 3 * 4 * vocabulary
    budget = cfg.micro_tokens or hardware.micro_tokens
    tokens = min(budget + longest, cfg.global_batch_size * longest)
    activations = tokens * (kept * hardware.dtype.itemsize + logits)

    saves = steps // cfg.save_steps if cfg.save_steps else 0
    checkpoints = min(saves, cfg.keep_checkpoints + 2)  # with the best, and one being written
    # The model in fp32, then about as much again for merging an adapter, or for the GGUF files.
    outputs = 2 * 4 * sum(weight.numel() for weight in model.parameters())
    disk = checkpoints * (trained + states) + outputs
    return Needs((weights + trained + states) / shards, activations, disk)


def check_needs(needs: Needs, hardware: Hardware, folder: Path) -> None:
    """Refuse what cannot work, and warn of what may not. Out of memory, Linux kills unannounced."""
    on_gpu = hardware.device.type == "cuda"
    base = needs.fixed + (0 if on_gpu else _LIBRARIES_BYTES)
    memory = base + needs.activations
    present = _memory_bytes(hardware.device)
    console.say(
        f"Needs about {console.size(memory)} of memory and {console.size(needs.disk)} of disk."
    )
    if base > present:
        raise TrainingError(
            f"The weights, gradients and optimizer need {console.size(base)}, and there is "
            f"{console.size(present)} of memory. Train an adapter with model.lora_rank=16, "
            "or use optimizer=adafactor."
        )
    if memory > present:
        console.warn(f"there is only {console.size(present)} of memory. {LESS_MEMORY}")
    # Checkpoints of an earlier attempt will be replaced, so their space counts as free.
    held = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
    free = shutil.disk_usage(folder).free + held
    if needs.disk > free:
        raise TrainingError(f"Only {console.size(free)} is free in {folder}. {LESS_DISK}")


def _memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    present = psutil.virtual_memory().total
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(present, int(limit)) if limit.isdigit() else present
