"""A GGUF file on its way through the stages."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class GgufFile:
    path: Path
    key: str  # stands for the file's content among the inputs of later stages
    level: str  # "F16", "Q4_K_M", ...
    method: str | None = None  # how it was quantized; None for a reference
    companions: tuple[Path, ...] = ()  # files that belong beside it, such as an importance matrix
