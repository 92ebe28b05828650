"""What a file is, when it is not the language model in GGUF that it was taken for."""

import re
from pathlib import Path

from cogexp import console
from cogexp.doctor.findings import Cause, Finding, quote
from cogexp.llama.header import Header

_CONVERT = "Convert its folder: python -m cogexp.train +experiment=quantize model.name=FOLDER"
_DOWNLOAD = "Download the file itself, as with `hf download REPO FILE`."

# How a file starts, what that makes it, and what to do. The first match counts.
_SIGNATURES = (
    (
        rb"version https://git-lfs",
        "a Git LFS pointer, which only names the real file",
        "Run `git lfs pull` in its repository, or `hf download REPO FILE`.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        "an HTML page, as a server sends for an error, a login or a file's preview",
        f"{_DOWNLOAD} A Hub link needs /resolve/ in place of /blob/.",
    ),
    (rb'(?s).{4}\0{4}\{\s*"', "a safetensors file", _CONVERT),
    (
        rb"lmgg|fmgg|tjgg|algg|ggml|ggmf|ggjt",
        "in the old GGML format, which GGUF replaced in 2023",
        "Get a GGUF of this model, or convert it with llama.cpp's convert_llama_ggml_to_gguf.py.",
    ),
    (rb"(?s)PK\x03\x04.*data\.pkl|\x80[\x02-\x05]", "a PyTorch checkpoint", _CONVERT),
    (
        rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh",
        "a compressed archive",
        "Unpack it, and examine what is inside.",
    ),
    (rb"MZqFpD", "a llamafile: a program with a GGUF inside", "Take the GGUF out with `unzip`."),
    (rb"\Z", "empty", _DOWNLOAD),
    (rb"\0+\Z", "zeros at its start, like a download that never began", _DOWNLOAD),
    (rb"\s*[{\[]", "JSON, such as a config or a server's error", _DOWNLOAD),
    (rb"[\t\n\r -~]+\Z", "plain text, such as a server's error", _DOWNLOAD),
    (rb"", "in no format that cogexp knows", _DOWNLOAD),
)
_ENCODERS = re.compile(r".*bert.*|t5encoder|.*-embed(ding)?")
_POOLED = range(1, 5)  # mean, first token, last token, rank


def identify(path: Path) -> Finding:
    """For a file that does not start with GGUF's magic bytes."""
    with path.open("rb") as file:
        start = file.read(512)
    what, remedy = next(entry[1:] for entry in _SIGNATURES if re.match(entry[0], start))
    evidence = f"The file is {what}."
    if start:
        size = console.size(path.stat().st_size)
        evidence += f" It has {size}, and starts with {quote(start.decode('latin-1'), 44)}."
    return Finding(Cause.NOT_GGUF, evidence, remedy)


def other_kind(header: Header, tensors: int) -> Finding | None:
    """For a GGUF file that holds something else than a model that writes text."""
    architecture, metadata = header.architecture, header.metadata
    kind = metadata.get("general.type")
    pooling = f"{architecture}.pooling_type"
    embed = "Use it for embeddings (llama-server --embeddings). It cannot write text."
    if kind == "adapter" or "adapter.type" in metadata:
        sign = "general.type" if kind == "adapter" else "adapter.type"
        what, remedy = "a LoRA adapter", "Load the model that it was trained on, with --lora FILE."
    elif kind in ("mmproj", "projector") or architecture == "clip":
        sign = "general.architecture" if architecture == "clip" else "general.type"
        what = "a projector for images or sound"
        remedy = "Load the language model that it belongs to, with --mmproj FILE."
    elif kind == "imatrix":
        sign, what = "general.type", "an importance matrix"
        remedy = "Pass it to llama-quantize with --imatrix."
    elif architecture == "controlvector":
        sign, what = "general.architecture", "a control vector"
        remedy = "Load the model that it was made for, with --control-vector FILE."
    elif _ENCODERS.fullmatch(architecture):
        sign, what, remedy = "general.architecture", "an embedding model", embed
    elif metadata.get(pooling) in _POOLED:
        sign, what, remedy = pooling, "an embedding model", embed
    elif not tensors:
        return Finding(
            Cause.NOT_A_LANGUAGE_MODEL,
            "It holds no tensors: it is a vocabulary, or metadata alone.",
            "Get the file with the weights, or convert the model without --vocab-only.",
        )
    else:
        return None
    evidence = f"It is {what}: {sign} is {quote(str(metadata[sign]))}."
    return Finding(Cause.NOT_A_LANGUAGE_MODEL, evidence, remedy)
