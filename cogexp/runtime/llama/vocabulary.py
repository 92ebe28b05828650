"""A GGUF file's tokenizer, metadata and chat template, as llama.cpp reads them. Child only."""

import ctypes
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from cogexp.runtime.chat.renderer import TemplateError, render_chat
from cogexp.runtime.llama.child import LoadError
from cogexp.runtime.llama.library import lib, new_error

Overrides = Mapping[str, str | int | float | bool]


class Vocabulary:
    """Loads no tensors. `overrides` replaces values of the file's metadata."""

    def __init__(self, path: Path, overrides: Overrides | None = None) -> None:
        self.path = Path(path)
        params = self._load_params()
        if overrides:
            params.kv_overrides = _override_array(overrides)
        self.handle = lib.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            raise self._load_error("load")
        self.vocab = lib.llama_model_get_vocab(self.handle)
        self.size: int = lib.llama_vocab_n_tokens(self.vocab)
        self.bos = _token_or_none(lib.llama_vocab_bos(self.vocab))
        self.eos = _token_or_none(lib.llama_vocab_eos(self.vocab))
        self.eot = _token_or_none(lib.llama_vocab_eot(self.vocab))
        self.adds_bos = bool(lib.llama_vocab_get_add_bos(self.vocab))

    def _load_params(self) -> Any:
        params = lib.llama_model_default_params()
        params.vocab_only = True
        return params

    def _load_error(self, action: str) -> LoadError:
        reason = new_error() or "it gave no reason"
        error = LoadError(f"llama.cpp cannot {action} {self.path}: {reason}")
        error.reason = reason
        return error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.handle:
            lib.llama_model_free(self.handle)
            self.handle = None

    def tokenize(
        self, text: str, add_special: bool = False, parse_special: bool = True
    ) -> list[int]:
        data = text.encode(errors="replace")
        room = len(data) + 8
        while True:
            ids = (ctypes.c_int32 * room)()
            count = lib.llama_tokenize(
                self.vocab, data, len(data), ids, room, add_special, parse_special
            )
            if count >= 0:
                return ids[:count]
            room = -count

    def encode_prompt(self, text: str) -> list[int]:
        """A rendered prompt's ids, with one BOS where the vocabulary or the template has it."""
        ids = self.tokenize(text)
        if self.adds_bos and self.bos is not None and ids[:1] != [self.bos]:
            return [self.bos, *ids]
        return ids

    def piece(self, token: int, special: bool = True) -> bytes:
        return _filled(
            lambda into, room: lib.llama_token_to_piece(self.vocab, token, into, room, 0, special)
        )

    def detokenize(self, ids: Iterable[int], special: bool = True) -> str:
        """The tokens' pieces, joined as a server streams them."""
        return b"".join(self.piece(int(token), special) for token in ids).decode(errors="replace")

    def is_end(self, token: int) -> bool:
        """Whether generation stops at this token."""
        return bool(lib.llama_vocab_is_eog(self.vocab, int(token)))

    @cached_property
    def end_tokens(self) -> list[int]:
        return [token for token in range(self.size) if self.is_end(token)]

    @cached_property
    def metadata(self) -> dict[str, str]:
        """Every value but the arrays, as text."""

        def text(read: Any, index: int) -> str:
            # These count as snprintf does: the whole length, however much of it was written.
            room = read(self.handle, index, ctypes.create_string_buffer(1), 1) + 1
            buffer = ctypes.create_string_buffer(room)
            read(self.handle, index, buffer, room)
            return buffer.value.decode(errors="replace")

        key, value = lib.llama_model_meta_key_by_index, lib.llama_model_meta_val_str_by_index
        count = lib.llama_model_meta_count(self.handle)
        return {text(key, index): text(value, index) for index in range(count)}

    def chat_template(self, name: str | None = None) -> str | None:
        return self.metadata.get("tokenizer.chat_template" + (f".{name}" if name else ""))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        template: str | None = None,
        **variables: Any,
    ) -> str:
        """The prompt from the file's template, or from `template`."""
        template = template or (self.chat_template("tool_use") if tools else None)
        template = template or self.chat_template()
        if not template:
            raise TemplateError(f"{self.path} has no chat template.")
        for name, token in (("bos_token", self.bos), ("eos_token", self.eos)):
            variables.setdefault(name, "" if token is None else self.detokenize([token]))
        return render_chat(template, messages, tools, add_generation_prompt, **variables)


def _token_or_none(token: int) -> int | None:
    return None if token < 0 else token


def _filled(write: Callable[[Any, int], int]) -> bytes:
    """The output of a C function that answers a short buffer with minus the size it needs."""
    buffer = ctypes.create_string_buffer(64)
    count = write(buffer, len(buffer))
    if count < 0:
        buffer = ctypes.create_string_buffer(-count)
        count = write(buffer, len(buffer))
    return buffer.raw[:count]


def _override_array(overrides: Overrides) -> Any:
    array = (lib.llama_model_kv_override * (len(overrides) + 1))()  # an empty key ends it
    for item, (key, value) in zip(array, overrides.items(), strict=False):
        item.key = key.encode()
        if isinstance(value, bool):
            item.tag, item.value.val_bool = lib.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
        elif isinstance(value, int):
            item.tag, item.value.val_i64 = lib.LLAMA_KV_OVERRIDE_TYPE_INT, value
        elif isinstance(value, float):
            item.tag, item.value.val_f64 = lib.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
        else:
            item.tag, item.value.val_str = lib.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
    return array
