"""A saved model's config and tensors, read one at a time."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig

from cogexp.errors import ModelError, first_line
from cogexp.files import read_json


def read_config(folder: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each kind of bad config has its own exception
        raise ModelError(f"{folder}: cannot read config.json: {first_line(error)}") from error


class Checkpoint:
    """Safetensors or PyTorch files, whole or in shards."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file_of: dict[str, Path] = {}
        dtypes = set()
        for path in _weight_files(folder):
            try:
                found = _dtypes_in(path)
            except Exception as error:  # likewise for each kind of damage
                raise ModelError(
                    f"{path} cannot be read: {first_line(error)}. Download or save it again."
                ) from error
            self._file_of |= dict.fromkeys(found, path)
            dtypes |= {dtype for dtype in found.values() if dtype.is_floating_point}
        # The narrowest type that holds every weight exactly. config.json may name another.
        self.dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def read(self, name: str) -> Tensor:
        # Opened anew for each tensor, since pages of a mapped file stay in memory until it closes.
        path = self._file_of[name]
        if path.suffix != ".safetensors":
            return _map_pickle(path)[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)


def _weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            try:
                return [
                    folder / shard for shard in sorted({*read_json(index)["weight_map"].values()})
                ]
            except (ValueError, KeyError) as error:
                raise ModelError(f"{index} is damaged. Download or save it again.") from error
    raise ModelError(f"{folder} holds no model.safetensors. Save the model with save_pretrained().")


def _dtypes_in(path: Path) -> dict[str, torch.dtype]:
    mapped = load_file(path) if path.suffix == ".safetensors" else _map_pickle(path)
    return {name: tensor.dtype for name, tensor in mapped.items()}


def _map_pickle(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
