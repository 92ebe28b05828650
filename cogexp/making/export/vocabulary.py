"""A tokenizer as GGUF states it: tokens, their kinds, merges, and the chat template."""

import json
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from cogexp.core.errors import NeedsConverter, Unsupported
from cogexp.runtime.chat.probe import end_of_turn
from cogexp.runtime.chat.renderer import added_bos

SPACE = "▁"  # SentencePiece's sign for a space
MODEL = "tokenizer.ggml.model"  # "gpt2" merges by a list, "llama" by scores
WORD_PIECES = "bert"  # and this takes the longest piece that fits, in lower case

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")

# The keys that tell llama.cpp how to cut text before it merges.
Splitting = dict[str, str | bool]


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    kinds: list[int]
    merges: list[tuple[str, str]]
    byte_level: bool  # otherwise in SentencePiece's manner, with bytes as a fallback
    whole_words_first: bool  # a word that is a token skips the merges
    roles: dict[str, int]  # "bos", "eos", "eot", ... -> id
    adds_bos: bool
    chat_template: str | dict[str, str] | None
    splitting: Splitting = field(default_factory=dict)  # empty until a trial finds it

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        has_pieces = self.splitting.get(MODEL) == WORD_PIECES
        for key, value in self.splitting.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.kinds)
        if self.splitting.get(MODEL) == "llama":
            writer.add_token_scores(self._scores())
        elif not has_pieces:
            # llama.cpp refuses a file with no merges, so bytes alone get one that never applies.
            writer.add_token_merges([" ".join(pair) for pair in self.merges] or ["\t \t"])
        for role, token in self.roles.items():
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
        writer.add_add_bos_token(self.adds_bos)
        # It would end every prompt. Word pieces get their separator instead, and this tells a
        # server to take the template's own away.
        writer.add_add_eos_token(has_pieces)
        writer.add_bool("tokenizer.ggml.clean_spaces", False)  # or "a ." reads back as "a."
        if isinstance(self.chat_template, dict):
            named = self.chat_template.items()
            writer.add_chat_template([{"name": name, "template": text} for name, text in named])
        elif self.chat_template:
            writer.add_chat_template(self.chat_template)

    def write_alone(self, path: Path) -> None:
        """A file without a model, enough for llama.cpp to tokenize with."""
        with closing(gguf.GGUFWriter(path, "llama")) as writer:
            self.add_to(writer)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()

    def _scores(self) -> list[float]:
        """The merge whose result scores highest goes first, so scores restate the merges' order."""
        rank_of: dict[str, int] = {}
        for left, right in self.merges:
            rank_of.setdefault(left + right, len(rank_of))
        return [-float(rank_of.get(token, len(rank_of))) for token in self.tokens]


def read_vocabulary(tokenizer: Any, config: Any, size: int) -> Vocabulary:
    """The tokenizer's first `size` ids. Ids that it leaves free become unused tokens."""
    spec = tokenizer_spec(tokenizer)
    # As a task model has them: llama.cpp marks where a word begins, and not where it goes on.
    has_pieces = (
        spec["model"]["type"] == "WordPiece" and not spec["model"]["continuing_subword_prefix"]
    )
    byte_level = not has_pieces and _is_byte_level(spec)
    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [int(TokenType.UNUSED)] * size
    for index, token, kind in _entries(spec, byte_level):
        if index < size:
            tokens[index], kinds[index] = token, int(kind)
    merges = [
        pair.split(" ") if isinstance(pair, str) else pair
        for pair in spec["model"].get("merges", ())
    ]
    bos = added_bos(tokenizer)
    return Vocabulary(
        tokens=tokens,
        kinds=kinds,
        merges=[(left, right) for left, right in merges],
        byte_level=byte_level,
        whole_words_first=bool(spec["model"].get("ignore_merges")),
        roles={
            role: id for role, id in _roles(tokenizer, config, bos, has_pieces).items() if id < size
        },
        adds_bos=bos is not None,
        chat_template=tokenizer.chat_template,
        splitting={MODEL: WORD_PIECES} if has_pieces else {},
    )


def tokenizer_spec(tokenizer: Any) -> dict[str, Any]:
    """What tokenizer.json would hold, less the settings that the last call left behind."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise NeedsConverter("its tokenizer has no tokenizer.json")
    return json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}


def _is_byte_level(spec: dict[str, Any]) -> bool:
    model = spec["model"]
    if model["type"] == "BPE":
        if '"ByteLevel"' in json.dumps(spec["pre_tokenizer"]):
            return True
        if all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256)):
            return False
    kind = "BPE with no tokens for bytes" if model["type"] == "BPE" else model["type"]
    raise NeedsConverter(
        f"its tokenizer is {kind}, and cogexp writes byte-level BPE and "
        "SentencePiece BPE with byte fallback"
    )


def _entries(spec: dict[str, Any], byte_level: bool) -> Iterable[tuple[int, str, TokenType]]:
    """A later entry replaces an earlier one with the same id."""
    vocab = spec["model"]["vocab"]
    for token, index in vocab.items():
        is_byte = not byte_level and _BYTE.fullmatch(token)
        yield index, token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in spec["added_tokens"]:
        index, token = added["id"], added["content"]
        if not byte_level and token == spec["model"].get("unk_token"):
            yield index, token, TokenType.UNKNOWN
        elif added["special"]:
            yield index, token, TokenType.CONTROL
        elif byte_level or token not in vocab or not (SPACE in token or _BYTE.fullmatch(token)):
            yield index, token, TokenType.USER_DEFINED
        elif added["normalized"] and SPACE in token:
            # llama.cpp looks for added tokens before it swaps spaces for their sign.
            yield index, token.replace(SPACE, " "), TokenType.USER_DEFINED
        # The rest, such as Gemma's runs of spaces, come from merges in real text and stay normal.


def _roles(tokenizer: Any, config: Any, added: int | None, has_pieces: bool) -> dict[str, int]:
    turn_end = end_of_turn(tokenizer)
    # A config's ids may be defaults that name ordinary tokens of this tokenizer.
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    config_ends = [id for id in _listed(getattr(config, "eos_token_id", None)) if id in special]
    config_bos = [id for id in _listed(getattr(config, "bos_token_id", None)) if id in special]
    eos = _first(tokenizer.eos_token_id, turn_end, *config_ends)
    if eos is None:
        raise Unsupported("its tokenizer has no eos_token, so no reply would ever stop")
    other_ends = [id for id in dict.fromkeys([turn_end, *config_ends]) if id not in (None, eos)]
    roles = {
        # Where none is named, llama.cpp would take the ordinary token with id 11.
        "bos": _first(added, tokenizer.bos_token_id, *config_bos, eos),
        "eos": eos,
        **dict(zip(("eot", "eom"), other_ends, strict=False)),
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
        "seperator": tokenizer.sep_token_id if has_pieces else None,  # in llama.cpp's spelling
    }
    return {role: id for role, id in roles.items() if id is not None}


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or [])


def _first(*ids: int | None) -> int | None:
    return next((id for id in ids if id is not None), None)
