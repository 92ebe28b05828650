"""Proof that llama.cpp reads a file as the model that it was made from.

Scores cannot give this: a fault in the reference file is in every quantized file too.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM

from cogexp import console
from cogexp.data.templates import PINNED_DATE, added_bos, encode
from cogexp.errors import ModelError, first_line
from cogexp.export.chats import end_of_turn
from cogexp.export.checkpoint import Checkpoint
from cogexp.export.failures import Mismatch
from cogexp.export.probes import AWKWARD, Chat, probe_chats, probe_texts
from cogexp.export.readback import Reading, read_logits, read_tokenizer
from cogexp.export.splitting import differs_in_space_only, first_difference, real_ids
from cogexp.export.writer import DTYPES
from cogexp.llama.child import run_in_child
from cogexp.llama.header import read_header
from cogexp.llama.template import render_chat

# Room for rounding: F16 keeps 11 bits of each value, and BF16 keeps 8.
TOLERANCE = {"F16": 0.02, "BF16": 0.10}
_LOGIT_TOKENS = 128
_PROSE = (
    "The old harbour town wakes early. By six the boats are out, and the baker on the corner has "
    "sold her first twenty loaves. Visitors who come by the morning train often ask the way to "
    "the lighthouse, and the answer is always the same: follow the wall until the town ends."
)
_OTHER_WAYS = (
    "The file is not used. gguf_eval.converter chooses between cogexp's writer and llama.cpp's "
    "converter, and gguf_eval=none skips the export."
)


def verify_tokenizer(path: Path, tokenizer: Any, size: int) -> str | None:
    """Token ids, prompts and the end of a turn, for a model with `size` tokens.

    Returns a caveat if the ids differ in the one way that llama.cpp has no setting for.
    """
    texts, chats = probe_texts(tokenizer, size), probe_chats(tokenizer)
    prompts = [chat.prompt for chat in chats]
    reading = run_in_child(read_tokenizer, path, texts, prompts, doing="verifying the tokenizer")
    caveat = _check_ids(reading, tokenizer, texts)
    _check_opening(reading, tokenizer)
    _check_ending(reading, tokenizer)
    for chat, ids in zip(chats, reading.prompt_ids, strict=True):
        _check_prompt(reading, tokenizer, chat, ids)
    return caveat


def _check_ids(reading: Reading, tokenizer: Any, texts: list[str]) -> str | None:
    wanted = real_ids(tokenizer, texts)
    if reading.ids == wanted:
        return None
    difference = first_difference(tokenizer, wanted, reading.ids)
    if not differs_in_space_only(tokenizer, texts, reading.ids):
        raise Mismatch("token ids", difference, _OTHER_WAYS)
    return (
        f"llama.cpp places SentencePiece's opening space in its own way: {difference}. "
        "Nothing else differs, and chat prompts are exact."
    )


def _check_opening(reading: Reading, tokenizer: Any) -> None:
    if reading.added_bos != (bos := added_bos(tokenizer)):
        evidence = (
            f"the tokenizer opens a text with the id {bos}, llama.cpp with {reading.added_bos}"
        )
        raise Mismatch("BOS token", evidence, _OTHER_WAYS)


def _check_ending(reading: Reading, tokenizer: Any) -> None:
    for token in (end_of_turn(tokenizer), tokenizer.eos_token_id):
        if token is not None and token not in reading.end_tokens:
            name = tokenizer.convert_ids_to_tokens(token)
            raise Mismatch("end-of-turn token", f"llama.cpp would not stop at {name}", _OTHER_WAYS)


def _check_prompt(reading: Reading, tokenizer: Any, chat: Chat, ids: list[int]) -> None:
    name = "tool_use" if chat.tools and "tool_use" in reading.templates else "default"
    if name not in reading.templates:
        raise Mismatch("chat template", "the file has none", _OTHER_WAYS)
    prompt = render_chat(
        reading.templates[name],
        chat.messages,
        chat.tools,
        bos_token=reading.bos_text,
        eos_token=reading.eos_text,
        strftime_now=PINNED_DATE.strftime,
    )
    if prompt != chat.prompt:
        pairs = enumerate(zip(prompt, chat.prompt, strict=False))
        at = next((i for i, (a, b) in pairs if a != b), min(len(prompt), len(chat.prompt)))
        near = slice(max(0, at - 20), at + 30)
        evidence = f"the tokenizer writes {chat.prompt[near]!r}, and the file {prompt[near]!r}"
        raise Mismatch("chat template", evidence, _OTHER_WAYS)
    if ids != (wanted := encode(tokenizer, chat.prompt)):
        raise Mismatch("prompt's ids", first_difference(tokenizer, [wanted], [ids]), _OTHER_WAYS)


def verify_logits(path: Path, model: Path, tokenizer: Any, level: str) -> float:
    """The file's logit error against transformers in fp32, if it is within tolerance."""
    header = read_header(path)
    context = header.metadata.get(f"{header.architecture}.context_length", _LOGIT_TOKENS)
    size = len(header.metadata["tokenizer.ggml.tokens"])
    text = "\n".join((_PROSE, *AWKWARD))
    ids = [id for id in tokenizer.encode(text) if id < size][: min(context, _LOGIT_TOKENS)]
    got = run_in_child(read_logits, path, ids, doing="verifying the logits")
    if not np.isfinite(got).all():
        remedy = "If activations overflow F16, gguf_eval.reference=BF16 has room for them."
        raise Mismatch("logits", "some are NaN or infinite", remedy)
    width = got.shape[1]  # llama.cpp's converter drops the padding of some vocabularies
    error = logit_error(reference_logits(model, ids)[:, :width], got)
    if error <= TOLERANCE[level]:
        return error
    # A model that was trained too hard can magnify rounding, which is no fault of the export.
    rest = logit_error(reference_logits(model, ids, DTYPES[level])[:, :width], got)
    if not rest <= TOLERANCE[level]:
        evidence = f"they are off by {error:.1%} of their spread; {TOLERANCE[level]:.0%} is allowed"
        raise Mismatch("logits", evidence, _OTHER_WAYS)
    console.warn(
        f"this model is unusually sensitive: rounding its weights to {level} alone moves its "
        f"logits by {error:.1%}. The export is verified against the rounded weights."
    )
    return rest


def logit_error(wanted: NDArray[np.float32], got: NDArray[np.float32]) -> float:
    """RMS error over RMS spread, with each position's mean removed, since softmax ignores it."""
    error = (got - wanted).var(axis=1).mean(dtype=np.float64)
    return float(np.sqrt(error / max(wanted.var(axis=1).mean(dtype=np.float64), 1e-12)))


class _AsFloat32(torch.nn.Module):
    def __init__(self, through: torch.dtype) -> None:
        super().__init__()
        self.through = through

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.through).float()


def reference_logits(
    folder: Path, ids: list[int], rounded_to: torch.dtype = torch.float32
) -> NDArray[np.float32]:
    """transformers' logits in fp32. Weights stay in their mapped file, and widen on each use.

    `rounded_to` is a type that the matrices pass through, as they do in a file.
    """
    dtype = Checkpoint(folder).dtype
    try:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # transformers has no common class for what it cannot load
        raise ModelError(
            f"{folder}: transformers cannot load the model to verify it: {first_line(error)}"
        ) from error
    for path, module in list(model.named_modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            rounded = weight.dim() > 1 and not path.endswith(".wpe")  # positions stay in F32
            widen = _AsFloat32(rounded_to if rounded else torch.float32)
            parametrize.register_parametrization(module, name, widen, unsafe=True)
        if hasattr(module, "scalar_embed_scale"):  # Gemma rounds it to the weights' type
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
