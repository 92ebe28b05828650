"""Writing the GGUF file, with one tensor in memory at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from cogexp import console
from cogexp.errors import ExportError, ModelError, NeedsConverter, Unsupported
from cogexp.export.checkpoint import Checkpoint
from cogexp.export.vocabulary import Vocabulary
from cogexp.models.families import Family, family_of

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_HEAD = "lm_head.weight"
_NOT_MULTIPLIED = ("position_embd.weight", "shortconv.conv.weight")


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
