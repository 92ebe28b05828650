"""Proof that llama.cpp reads a file as the model that it was made from.

Scores cannot give this: a fault in the reference file is in every quantized file too.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from cogexp.core import console
from cogexp.core.errors import ExportError
from cogexp.making.export.splitting import (
    AWKWARD,
    Chat,
    Reading,
    differs_in_space_only,
    first_difference,
    parting,
    probe_chats,
    probe_texts,
    read_logits,
    read_tokenizer,
    real_ids,
)
from cogexp.making.export.writer import DTYPES, Checkpoint
from cogexp.models.loading import load_model
from cogexp.models.parts import Logits, Witness, fp32_logits, logit_error
from cogexp.runtime.chat.probe import end_of_turn
from cogexp.runtime.chat.renderer import added_bos, encode, render_chat
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.header import read_header

# Room for rounding: F16 keeps 11 bits of each value, and BF16 keeps 8.
TOLERANCE = {"F16": 0.02, "BF16": 0.10}
_ROUNDING_ROOM = 4
_LOGIT_TOKENS, _ADAPTER_TOKENS = 128, 32
_PROSE = (
    "The old harbour town wakes early. By six the boats are out, and the baker on the corner has "
    "sold her first twenty loaves. Visitors who come by the morning train often ask the way to "
    "the lighthouse, and the answer is always the same: follow the wall until the town ends."
)
_OTHER_WAYS = (
    "The file is not used. gguf_eval.converter chooses between cogexp's writer and llama.cpp's "
    "converter, and gguf_eval=none skips the export."
)


class Mismatch(ExportError):
    """llama.cpp reads the file as something other than the model."""

    def __init__(self, check: str, evidence: str, remedy: str) -> None:
        super().__init__(
            f"The GGUF export differs from the model in its {check}: {evidence}. {remedy}"
        )
        self.check = check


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
        f"llama.cpp has its own way with spaces that open a text or touch a token: {difference}. "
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
    )
    if prompt != chat.prompt:
        at = parting(prompt, chat.prompt)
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
    error = logit_error(reference_logits(model, ids), got)
    if error <= TOLERANCE[level]:
        return error
    # A model that was trained too hard can magnify rounding, which is no fault of the export.
    rest = logit_error(reference_logits(model, ids, DTYPES[level]), got)
    if not rest <= TOLERANCE[level]:
        evidence = f"they are off by {error:.1%} of their spread; {TOLERANCE[level]:.0%} is allowed"
        raise Mismatch("logits", evidence, _OTHER_WAYS)
    console.warn(
        f"this model is unusually sensitive: rounding its weights to {level} alone moves its "
        f"logits by {error:.1%}. The export is verified against the rounded weights."
    )
    return rest


def verify_training(path: Path, model: Path, witness: Witness, level: str) -> None:
    """Hold the file to the model as training left it. Saving and merging lie in between."""
    got = run_in_child(read_logits, path, witness.ids, doing="verifying the logits")
    if (error := logit_error(witness.logits, got)) <= TOLERANCE[level]:
        return
    # Rounding explains as much as it is measured to move this very model.
    coarsest = torch.bfloat16 if witness.frozen == "bf16" else DTYPES[level]
    exact, rounded = (reference_logits(model, witness.ids, x) for x in (torch.float32, coarsest))
    if not error <= TOLERANCE[level] + _ROUNDING_ROOM * logit_error(exact, rounded):
        evidence = f"they are off by {error:.1%} from those that training ended with"
        remedy = "The file is not used: saving, or merging the adapter, changed the model."
        raise Mismatch("logits", evidence, remedy)


def verify_adapter(adapter: Path, base: Path, merged: Path, level: str) -> float:
    """The logit error of the base with the adapter loaded, against the merged file."""
    size = len(read_header(base).metadata["tokenizer.ggml.tokens"])
    ids = np.random.RandomState(0).randint(size, size=_ADAPTER_TOKENS).tolist()
    wanted, got, bare = (
        run_in_child(read_logits, path, ids, added, doing="verifying the adapter")
        for path, added in ((merged, None), (base, adapter), (base, None))
    )
    # Merging rounds the sum, so a small adapter's effect can be no larger than the rounding.
    error, effect = logit_error(wanted, got), logit_error(wanted, bare)
    if not error <= max(TOLERANCE[level], effect / 10):
        evidence = f"on its base they are off by {error:.1%} from the merged file's"
        raise Mismatch("adapter's logits", evidence, "The adapter is not used.")
    return error


def reference_logits(
    folder: Path, ids: list[int], rounded_to: torch.dtype = torch.float32
) -> Logits:
    """transformers' logits in fp32. The weights stay in their mapped file."""
    return fp32_logits(load_model(folder, Checkpoint(folder).dtype), ids, rounded_to)
