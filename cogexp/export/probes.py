"""Texts and chats on which tokenizers and templates tend to disagree."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import product
from typing import Any

from cogexp.chat.probe import ANSWER, Message, render, say, tool

AWKWARD = (
    "Hello world",
    " leading space",
    "  two leading, and two trailing  ",
    "Steps:\n\n1. Go\n\n\n2. Stop \n \n",
    "\n",
    "def f(x):\r\n\tif x:\r\n\t\treturn  [x ** 2]\n        # eight spaces\n",
    "It's they'll I'M WE'VE o'clock 'quoted' don’t",
    "1 12 123 1234 12345 3.14159 1,000,000 2024-12-31 x86_64 ½ ² ٣٤٥",
    '{"tool": "move_units", "args": {"unit_ids": [1, 22], "target_x": -305}}',
    "camelCaseWord HTTPServer snake_case a/b/c.txt https://example.org/?q=a&b=c#d",
    "...!!! ??? --- *** $5 + 3 = <b>8</b> ~ ^ | `tick` \\n",
    "naïve café Straße İstanbul Привет, мир! Γειά σου",
    "你好，世界。こんにちは 안녕하세요 สวัสดี नमस्ते مرحبا",
    "😀 👩‍🚀 🇫🇷 ❤️ 𝔘 a\u00a0b\u2003c\u200bd\u3000e",
)
# Splitting rules differ in what they do where one class of character meets another.
_CLASSES = ("a", "The", "7", "2024", " ", "  ", "\n", "\n\n", "\t", ".", '("', "'s", "é", "中")
_TOKENS_SAMPLED = 3000
_ADDED_SAMPLED = 64
# llama.cpp takes some tokens, such as "</s>", for control tokens by their spelling alone.
_LIKE_A_TAG = re.compile(r"[<\[].*[>\]]", re.DOTALL)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None
    prompt: str  # as the real tokenizer renders it


def probe_texts(tokenizer: Any, size: int) -> list[str]:
    """Texts for a model with `size` tokens. All are in NFC, since llama.cpp does not normalize."""
    triples = ["".join(parts) for parts in product(_CLASSES, repeat=3)]
    texts = [*AWKWARD, *_in_lines(triples, "x"), *_in_lines(_own_words(tokenizer, size), "")]
    added = [token.content for id, token in tokenizer.added_tokens_decoder.items() if id < size]
    ends = dict.fromkeys(added[:_ADDED_SAMPLED] + added[-_ADDED_SAMPLED:])
    # In real text SentencePiece's sign for a space is never typed.
    texts += [f"{token}a{token} b {token}\n{token}{token}" for token in ends if "▁▁" not in token]
    return [unicodedata.normalize("NFC", text) for text in texts]


def probe_chats(tokenizer: Any) -> list[Chat]:
    question = say("user", "What is 8 + 9?")
    chats: list[tuple[list[Message], list[Any] | None]] = [
        ([question], None),
        ([say("system", "Be brief."), question], None),
        ([question, say("assistant", ANSWER), say("user", "Steps:\n\n1. Naïve 你好 😀")], None),
        ([question], [tool(purpose="Adds <two> numbers, naïvely & fast.")]),
    ]
    rendered = [(messages, tools, render(tokenizer, messages, tools)) for messages, tools in chats]
    return [Chat(messages, tools, text) for messages, tools, text in rendered if text is not None]


def _own_words(tokenizer: Any, size: int) -> list[str]:
    """The text of tokens from all over the vocabulary, so that rare merges are tried too."""
    count = min(size, tokenizer.vocab_size)
    added = tokenizer.added_tokens_decoder
    ids = [[id] for id in range(0, count, max(1, count // _TOKENS_SAMPLED)) if id not in added]
    words = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return [word for word in words if _is_plain(word) and not _LIKE_A_TAG.search(word)]


def _is_plain(word: str) -> bool:
    """No part of a character, and none that one side's Unicode tables may be too old for."""
    return "\ufffd" not in word and all(
        char in "\n\t" or unicodedata.ucd_3_2_0.category(char)[0] != "C" for char in word
    )


def _in_lines(parts: list[str], between: str) -> list[str]:
    return [between.join(parts[start : start + 50]) for start in range(0, len(parts), 50)]
