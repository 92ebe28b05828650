"""From a saved model to a GGUF file, with one tensor in memory at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM

from cogexp.core import console
from cogexp.core.errors import ExportError, ModelError, NeedsConverter, Unsupported, first_line
from cogexp.core.files import read_json
from cogexp.making.export.vocabulary import Vocabulary
from cogexp.models.families import Family, family_of
from cogexp.runtime.chat.amend import REQUEST_ALONE
from cogexp.runtime.llama.header import FALLBACK_KEY

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
SAMPLING = "general.sampling."
_HEAD = "lm_head.weight"
_NOT_MULTIPLIED = ("position_embd.weight", "shortconv.conv.weight")


def sampling(chat_template: object) -> dict[str, float]:
    """What a server takes for a request that sets nothing. Replies are scored greedily.

    llama.cpp's quantizer copies these keys, so every level has them.
    """
    greedy = {f"{SAMPLING}temp": 0.0, f"{SAMPLING}penalty_repeat": 1.0}
    return greedy if chat_template else {}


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


@dataclass(frozen=True)
class Planned:
    """A tensor as the file's header lists it, and the means to get its values later."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    def type_in(self, level: str) -> str:
        # llama.cpp multiplies by matrices in any type, but adds and scales only in F32.
        return level if len(self.shape) == 2 and not self.name.endswith(_NOT_MULTIPLIED) else "F32"


def start_file(config: Any) -> tuple[Family, gguf.GGUFWriter]:
    """The model's family, and a writer that holds its sizes. Nothing is on disk yet."""
    if (family := family_of(config)) is None:
        raise NeedsConverter(f"its architecture is {config.model_type}")
    for option, assumed in family.assumes.items():
        if (value := getattr(config, option)) not in assumed:
            raise Unsupported(f"it has {option}={value}, where llama.cpp assumes {assumed[0]}")
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[family.gguf_arch])
    family.describe(writer, config)
    return family, writer


def write_gguf(model: Path, config: Any, vocabulary: Vocabulary, level: str, target: Path) -> None:
    family, writer = start_file(config)
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{level}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    vocabulary.add_to(writer)
    for key, value in sampling(vocabulary.chat_template).items():
        writer.add_float32(key, value)
    if REQUEST_ALONE in (vocabulary.chat_template or ""):
        # A client that was written for a hosted model sends its temperature, and cannot send this.
        writer.add_sampling_top_k(1)
    if fallback := getattr(config, "fallback_reply", None):
        writer.add_string(FALLBACK_KEY, fallback)
    write_tensors(writer, list(_plan(Checkpoint(model), config, family)), level, target)


def write_tensors(
    writer: gguf.GGUFWriter, tensors: list[Planned], level: str, target: Path
) -> None:
    for tensor in tensors:
        kind = tensor.type_in(level)
        size = DTYPES[kind].itemsize * int(np.prod(tensor.shape))
        raw_type = gguf.GGMLQuantizationType[kind]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, raw_type)
    with closing(writer), console.progress(f"Writing {level}", len(tensors), "tensor") as bar:
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(_bytes_of(tensor, tensor.type_in(level)))
            bar.update()


def _plan(checkpoint: Checkpoint, config: Any, family: Family) -> Iterator[Planned]:
    """The tensors that the model needs. Leftovers, such as GPT-2's saved masks, stay out."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    needed = skeleton.state_dict()

    def read(name: str) -> Tensor:
        # Older checkpoints were saved without the head, and so without the body's prefix.
        saved = name if name in checkpoint else name.removeprefix(f"{skeleton.base_model_prefix}.")
        if saved not in checkpoint:
            raise ModelError(f"{checkpoint.folder}: the weights lack the tensor {name}.")
        return _checked(checkpoint.read(saved), needed[name], f"{checkpoint.folder}: {saved}")

    def adapted(name: str, gguf_name: str) -> Tensor:
        return family.in_gguf(name, read(name), config)[gguf_name]

    for name, tensor in family.derive(config).items():
        yield Planned(name, tuple(tensor.shape), tensor.clone)
    embeddings = next(iter(needed))
    for name, empty in needed.items():
        # llama.cpp ties a missing head itself. A head that was trained apart stays apart.
        tied = name == _HEAD and config.tie_word_embeddings
        if tied and (name not in checkpoint or torch.equal(read(name), read(embeddings))):
            continue
        if not (pieces := family.in_gguf(name, empty, config)):
            raise ExportError(f"GGUF has no name for the model's tensor {name}.")
        for gguf_name, piece in pieces.items():
            yield Planned(gguf_name, tuple(piece.shape), partial(adapted, name, gguf_name))


def _checked(tensor: Tensor, like: Tensor, where: str) -> Tensor:
    if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
        raise ModelError(f"{where} is already quantized. Start from the model's 16-bit release.")
    if tensor.shape != like.shape:
        raise ModelError(
            f"{where} has the shape {list(tensor.shape)}, but config.json implies "
            f"{list(like.shape)}. Save the model again with save_pretrained()."
        )
    return tensor


def _bytes_of(planned: Planned, kind: str) -> np.ndarray:
    source = planned.read()
    values = source.to(DTYPES[kind]).contiguous()
    if not _is_finite(values):
        if _is_finite(source):
            raise ExportError(
                f"{planned.name} holds values too large for {kind}. Pass gguf_eval.reference=BF16."
            )
        raise ExportError(
            f"{planned.name} holds NaN or infinite values, so the model is broken. "
            "If it was just trained, lower optimizer.lr."
        )
    return values.view(torch.uint8).numpy()


def _is_finite(tensor: Tensor) -> bool:
    # The extremes show any NaN too, with no mask of the tensor's size.
    return all(extreme.isfinite() for extreme in torch.aminmax(tensor))
