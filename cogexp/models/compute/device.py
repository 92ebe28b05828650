"""Where torch runs, and in which precision."""

import os
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from cogexp.core import console
from cogexp.core.errors import ConfigError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_INSTRUCTIONS = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("amx_fp16", "fp16_arith"),
}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def micro_tokens(self) -> int:
        """Tokens in a pass: enough to spread its fixed costs, since more only takes memory."""
        return 4096 if self.device.type == "cuda" else 2560 // self.dtype.itemsize

    def autocast(self) -> AbstractContextManager[Any]:
        mixed = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def peak_memory_gb(self) -> float:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 1e9
        if sys.platform == "win32":
            import psutil

            return psutil.Process().memory_info().peak_wset / 1e9
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def choose_hardware(device: str, precision: str) -> Hardware:
    chosen = _choose_device(device)
    if precision == "auto":
        precision = _fastest(chosen)
    elif not _is_native(chosen, precision):
        if chosen.type != "cpu":
            raise ConfigError(
                f"precision={precision} cannot run on this {chosen.type} device. "
                f"Use precision={_fastest(chosen)}."
            )
        console.warn(
            f"this processor has no {precision} instructions, so they are emulated, slowly. "
            "precision=auto is faster."
        )
    return Hardware(chosen, precision)


def _choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, found in present.items() if found)
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    device = torch.device(name)
    if not present[device.type] or (device.index or 0) >= max(torch.cuda.device_count(), 1):
        raise ConfigError(
            f"trainer.device: torch {torch.__version__} finds no {name} device here. "
            "Use trainer.device=cpu, or check the driver and torch's build."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _is_native(device: torch.device, precision: str) -> bool:
    if precision == "fp32":
        return True
    if device.type == "cuda":
        return precision == "fp16" or torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return precision == "fp16" or torch.backends.mps.is_macos_or_newer(14, 0)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in _CPU_INSTRUCTIONS[precision])


def _fastest(device: torch.device) -> str:
    # Apple's processors multiply fp32 in a matrix unit that torch's 16-bit kernels do not reach.
    if device.type == "mps" or (device.type == "cpu" and sys.platform == "darwin"):
        return "fp32"
    if _is_native(device, "bf16"):
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"
