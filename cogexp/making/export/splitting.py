"""What llama.cpp makes of a file's tokens, and the settings under which it cuts text rightly.

GGUF cannot hold a splitting rule, only the name of one that is built into llama.cpp. So each
is tried on awkward text, which needs no table of known models.
"""

import json
import operator
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, normalizers

from cogexp.core.errors import Unsupported
from cogexp.making.export.vocabulary import MODEL, SPACE, Splitting, Vocabulary, tokenizer_spec
from cogexp.runtime.chat.probe import ANSWER, Message, render, say, tool
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.jobs import Runtime

Ids = list[list[int]]

_ONE_BY_ONE = 4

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

# One name for each rule. The common ones lead: older builds of llama.cpp know them too.
_WHOLE_WORDS_FIRST = ("llama-bpe", "tekken", "glm4", "inkling2", "minicpm5", "youtu")
_MERGES_ONLY = (
    *("gpt-2", "smollm", "qwen2", "dbrx", "gpt-4o", "qwen35", "default", "falcon"),
    *("deepseek-llm", "deepseek-coder", "deepseek-v3", "bloom", "viking", "chatglm-bpe"),
    *("seed-coder", "bailingmoe", "superbpe", "tiny_aya", "exaone-moe", "jais-2", "afmoe"),
)
_PHI_3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
_PRE = "tokenizer.ggml.pre"
_SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"
PREPEND_SCHEME = "tokenizer.ggml.metaspace.prepend_scheme"
_SENTENCEPIECE: list[list[Splitting]] = [
    [{MODEL: "llama", _PRE: "default", _SPACE_PREFIX: prefix} for prefix in (True, False)],
    # A space before the text but none after special tokens. Only recent builds load this form,
    # so it is for the tokenizers whose prompts the usual form would change.
    [{MODEL: "gpt2", _PRE: "domyn-small", PREPEND_SCHEME: "first"}],
]


@dataclass(frozen=True)
class Reading:
    size: int
    ids: Ids  # of each text, with no BOS
    prompt_ids: Ids  # of each prompt, as llama-server would feed it
    added_bos: int | None
    bos_text: str
    eos_text: str
    end_tokens: set[int]
    templates: dict[str, str]  # by name; the usual one is "default"


def try_splittings(
    path: Path, splittings: list[dict[str, Any]], texts: list[str], wanted: Ids
) -> list[Ids]:
    """The texts' ids under each of the settings in turn, up to the first that gives `wanted`."""
    from cogexp.runtime.llama.vocabulary import Vocabulary

    results = []
    for splitting in splittings:
        with Vocabulary(path, overrides=splitting) as vocabulary:
            results.append([vocabulary.tokenize(text) for text in texts])
        if results[-1] == wanted:
            break
    return results


def read_tokenizer(path: Path, texts: list[str], prompts: list[str]) -> Reading:
    from cogexp.runtime.llama.vocabulary import Vocabulary

    key = "tokenizer.chat_template"
    with Vocabulary(path) as vocabulary:

        def text_of(token: int | None) -> str:
            return "" if token is None else vocabulary.piece(token).decode(errors="replace")

        return Reading(
            size=vocabulary.size,
            ids=[vocabulary.tokenize(text) for text in texts],
            prompt_ids=[vocabulary.encode_prompt(prompt) for prompt in prompts],
            added_bos=vocabulary.bos if vocabulary.adds_bos else None,
            bos_text=text_of(vocabulary.bos),
            eos_text=text_of(vocabulary.eos),
            end_tokens=set(vocabulary.end_tokens),
            templates={
                name.removeprefix(key).removeprefix(".") or "default": text
                for name, text in vocabulary.metadata.items()
                if name == key or name.startswith(f"{key}.")
            },
        )


def read_logits(path: Path, ids: list[int], adapter: Path | None = None) -> NDArray[np.float32]:
    from cogexp.runtime.llama.model import Entry, Model

    def cache_in_f32(params: Any) -> None:
        params.type_k = params.type_v = 0

    # llama.cpp at its most exact, so that what differs is the file's doing.
    runtime = Runtime(context=len(ids), gpu_layers=0, flash_attention=False)
    with Model(path, runtime, adjust=cache_in_f32) as model:
        if adapter:
            model.add_adapter(adapter)
        # A prompt and a reply take different arithmetic, so the last tokens go in one by one.
        prompt = max(1, len(ids) - _ONE_BY_ONE)
        rows = [model.logits(ids[:prompt])]
        for at in range(prompt, len(ids)):
            rows.append(model.decode([Entry(ids[at], at, wants_logits=True)]).copy())
    return np.concatenate(rows)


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


def find_splitting(tokenizer: Any, vocabulary: Vocabulary) -> Splitting:
    prompts = [chat.prompt for chat in probe_chats(tokenizer)]
    texts = probe_texts(tokenizer, len(vocabulary.tokens))
    wanted, count = real_ids(tokenizer, texts + prompts), len(texts)
    misses = []
    for candidates in _candidates(vocabulary):
        results = _try(vocabulary, candidates, texts + prompts, wanted)
        if results[-1] == wanted:
            return candidates[len(results) - 1]
        for candidate, ids in zip(candidates, results, strict=True):
            same_prompts = ids[count:] == wanted[count:]
            if same_prompts and differs_in_space_only(tokenizer, texts, ids[:count]):
                return candidate
        misses += results
    nearest = max(misses, key=lambda ids: sum(map(operator.eq, ids, wanted)))
    raise Unsupported(
        "none of llama.cpp's pre-tokenizers splits text as its tokenizer does. With the nearest, "
        + first_difference(tokenizer, wanted, nearest)
    )


def _candidates(vocabulary: Vocabulary) -> list[list[Splitting]]:
    """In groups that one file can serve."""
    if not vocabulary.byte_level:
        # By this name llama.cpp drops the white space after special tokens, as Phi-3 does.
        phi = [[own | {"general.name": "phi3"}] for own in _SENTENCEPIECE[0]]
        return phi + _SENTENCEPIECE if set(vocabulary.tokens) >= _PHI_3_TOKENS else _SENTENCEPIECE
    names: tuple[str, ...] = _MERGES_ONLY + _WHOLE_WORDS_FIRST
    if vocabulary.whole_words_first:
        names = _WHOLE_WORDS_FIRST + _MERGES_ONLY
    return [[{MODEL: "gpt2", _PRE: name} for name in names]]


def _try(
    vocabulary: Vocabulary, candidates: list[Splitting], texts: list[str], wanted: Ids
) -> list[Ids]:
    with TemporaryDirectory(prefix="cogexp-") as folder:
        path = Path(folder) / "vocabulary.gguf"
        replace(vocabulary, splitting=candidates[0]).write_alone(path)
        return run_in_child(
            try_splittings, path, candidates, texts, wanted, doing="trying pre-tokenizers"
        )


def real_ids(tokenizer: Any, texts: list[str]) -> Ids:
    return tokenizer(texts, add_special_tokens=False)["input_ids"]


def differs_in_space_only(tokenizer: Any, texts: list[str], ids: Ids) -> bool:
    """Whether `ids` are the tokenizer's, but for spaces at the edge of a stretch of text.

    llama.cpp puts SentencePiece's opening space before every stretch or before none, and lets few
    added tokens swallow the white space beside them. tokenizer.json has more ways.
    """
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        return False
    return any(
        ids == [found.ids for found in variant.encode_batch(texts, add_special_tokens=False)]
        for variant in _with_plain_spacing(tokenizer_spec(tokenizer))
    )


def _with_plain_spacing(spec: dict[str, Any]) -> Iterator[Tokenizer]:
    if any(token["lstrip"] or token["rstrip"] for token in spec["added_tokens"]):
        kept = [token | {"lstrip": False, "rstrip": False} for token in spec["added_tokens"]]
        yield Tokenizer.from_str(json.dumps(spec | {"added_tokens": kept}))
    splitter = spec["pre_tokenizer"] or {}
    if splitter.get("type") != "Metaspace" or splitter.get("split") or spec["normalizer"]:
        return
    # Normalized added tokens would take the opening space in.
    added = [token | {"normalized": False} for token in spec["added_tokens"]]
    for opening in ([normalizers.Prepend(SPACE)], []):
        variant = Tokenizer.from_str(
            json.dumps(spec | {"pre_tokenizer": None, "added_tokens": added})
        )
        variant.normalizer = normalizers.Sequence([*opening, normalizers.Replace(" ", SPACE)])
        yield variant


def parting(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The first place at which they differ, or at which the shorter ends."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


def first_difference(tokenizer: Any, wanted: Ids, got: Ids) -> str:
    """The first place at which llama.cpp's tokens part from the real ones, in words."""
    real, ours = next(pair for pair in zip(wanted, got, strict=True) if pair[0] != pair[1])
    at = parting(real, ours)
    near = slice(max(0, at - 1), at + 3)
    return (
        f"{tokenizer.decode(real[near])!r} is {tokenizer.convert_ids_to_tokens(real[near])} in "
        f"the tokenizer and {tokenizer.convert_ids_to_tokens(ours[near])} in llama.cpp"
    )
