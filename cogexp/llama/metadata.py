"""Values that no sound file has, and that llama.cpp loads without complaint."""

from pathlib import Path

from cogexp.llama.header import Header, HeaderError, read_shards

TOKEN_KEYS = tuple(f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom", "bos"))
_NOT_SET = 2**32 - 1  # how some converters write -1


def impossible_values(header: Header) -> dict[str, str]:
    """By key, what is wrong with its value."""
    found = {}
    size = len(header.metadata.get("tokenizer.ggml.tokens") or ())
    for key in TOKEN_KEYS:
        token = header.metadata.get(key)
        if isinstance(token, int) and size and size <= token != _NOT_SET:
            found[key] = f"{key} is {token}, but the vocabulary has only {size:,} tokens"
    key = f"{header.architecture}.context_length"
    if isinstance(length := header.metadata.get(key), int) and length <= 0:
        found[key] = f"{key} is {length}, so it has room for no token"
    return found


def check_metadata(path: Path) -> None:
    if wrong := impossible_values(read_shards(path)[0]):
        raise HeaderError(path, "; ".join(wrong.values()))
