"""Training over the processes that torchrun starts. With one process, all of this does nothing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cogexp.models.parts import decoder_layers

T = TypeVar("T")

# The others wait while the first process tokenizes, or waits for the store.
_PATIENCE = timedelta(hours=6)
_alone = ContextVar("alone", default=False)


def join() -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        backend = "gloo"
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
            backend = "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend, timeout=_PATIENCE)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def alone() -> Iterator[None]:
    """For a training that this process does by itself, whatever the others are at."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _alone.get() else 1


def from_first(value: T) -> T:
    """The first process's `value`, in every process."""
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]


def from_each(value: T) -> list[T]:
    """Every process's `value`, in every process."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def total(value: float) -> float:
    return _reduce(value, "SUM")


def largest(value: float) -> float:
    return _reduce(value, "MAX")


def _reduce(value: float, operation: str) -> float:
    tensor = torch.tensor(float(value), dtype=torch.float64)
    if count() > 1:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
    return tensor.item()


def own_share(items: Sequence[T]) -> list[T]:
    return list(items[rank() :: count()])


def wrap(objective: nn.Module, strategy: str, device: torch.device, all_used: bool) -> nn.Module:
    """`objective`, with its gradients averaged over the processes."""
    if count() == 1:
        return objective
    if strategy == "ddp":
        # Each process keeps its own buffers: a model's state follows the examples it has seen.
        return DistributedDataParallel(
            objective, broadcast_buffers=False, find_unused_parameters=not all_used
        )
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device.type, (count(),))
    for module in (*decoder_layers(objective), objective):
        fully_shard(module, mesh=mesh)
    return objective


@contextmanager
def averaging(wrapped: nn.Module, now: bool) -> Iterator[None]:
    """DDP exchanges gradients only in a step's last pass. FSDP always does, to stay sharded."""
    if isinstance(wrapped, DistributedDataParallel) and not now:
        with wrapped.no_sync():
            yield
    else:
        yield


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    """All of a tensor that FSDP may have sharded. Every process must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shaped_like(value: Tensor, weight: Any) -> Tensor:
    """`value`, sharded as `weight` is."""
    if not is_sharded(weight) or value.shape != weight.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)


def reshard(module: nn.Module) -> None:
    """After a forward pass with no backward, FSDP leaves the outermost weights gathered."""
    if hasattr(module, "reshard"):
        module.reshard()  # type: ignore[operator]


@torch.no_grad()
def unshard_for_good(model: nn.Module) -> None:
    """Give a sharded model whole weights on the processor, to be saved. It cannot train again."""
    gathered: dict[int, nn.Parameter] = {}  # tied weights stay tied
    found = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if is_sharded(weight)
    ]
    for module, name, weight in found:
        if id(weight) not in gathered:
            gathered[id(weight)] = nn.Parameter(whole(weight).cpu(), weight.requires_grad)
        module._parameters[name] = gathered[id(weight)]
        module._state_dict_pre_hooks.clear()  # FSDP's hook would put the shards back
    for layer in decoder_layers(model) if found else []:
        for hooks in (layer._state_dict_pre_hooks, layer._forward_pre_hooks, layer._forward_hooks):
            hooks.clear()
    for buffer in model.buffers() if found else []:
        buffer.data = buffer.data.cpu()
