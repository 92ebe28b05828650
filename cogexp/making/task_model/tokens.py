"""A student's tokenizer. Each fixed text of the frame, with its choice, is a token or two.

A student that only chooses reads lower-case word pieces. One that spells values reads bytes,
merged within words, so that it can copy a value token for token.
"""

import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from cogexp.data.framing import LETTERS, Frame
from cogexp.making.export.vocabulary import SPACE
from cogexp.making.task_model.encoder import Encoder
from cogexp.making.task_model.lexicon import Lexicon
from cogexp.runtime.chat.amend import REQUEST_ALONE
from cogexp.runtime.chat.special_text import BREAK

START, REPLY, END, UNKNOWN = "<|user|>", "<|assistant|>", "<|end|>", "<|unknown|>"
# It ends a prompt of word pieces. llama-server adds it itself, and takes an EOS off the template's
# text, so only a space is left. llama-cpp-python adds nothing, and would stop at the EOS itself.
_SEPARATOR = f" {END}"
_FEWEST_LEARNT, _LATIN, _LATIN_SHARE = 300, 0x250, 0.99
_MERGED = re.compile(rf"{LETTERS}|[^\x00-\x7f]")
_AFTER_A_SPACE, _BYTE_SPACE, _SPACED = re.compile(r"(?<= )(?:[A-Za-z]+|[0-9])"), "Ġ", 0.14
_LONGEST_TOKEN = 32  # bytes
_LONGEST_WORD = 2000  # llama.cpp has no limit, and the export's check joins 50 tokens into one
_FLAG, _MOST_CACHED = 0.3, 500_000


def new_tokenizer(
    frame: Frame, requests: Sequence[str], size: int, encoder: Encoder, fallback: str | None = None
) -> Any:
    """Of about `size` tokens, the frame's and the fallback's among them."""
    texts = [*frame.fixed_texts(), *filter(None, [fallback])]
    fixed = list(dict.fromkeys(x for text in texts for x in _shortened(text)))
    room = max(size - len(fixed), _FEWEST_LEARNT)
    letters = [x for x in "".join(requests[:1000]) if x.isalpha()]
    # In other scripts, llama.cpp's word pieces fold marks away that tell words apart.
    is_latin = sum(ord(x) < _LATIN for x in letters) >= _LATIN_SHARE * len(letters)
    if frame.spells or frame.calls or not is_latin or any(SPACE in text for text in fixed):
        # A copy may begin at any sign of a script without spaces, so those must stay apart.
        words = _MERGED.findall if frame.spells else encoder.words_in
        core, reply, roles = _bytes(requests, fixed, room, words), REPLY, {}
    else:
        core, reply = _word_pieces(requests, fixed, room, encoder), _SEPARATOR
        roles = {"unk_token": UNKNOWN, "sep_token": _SEPARATOR}
    template = (Path(__file__).parent / "template.jinja").read_text(encoding="utf-8")
    for name, text in {"START": START, "REPLY": reply, "END": END, "BREAK": BREAK}.items():
        template = template.replace(f"@{name}@", text)
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=START,
        eos_token=END,
        chat_template=f"{REQUEST_ALONE}\n{template}",
        clean_up_tokenization_spaces=False,
        **roles,
    )


def _bytes(
    requests: Sequence[str], fixed: Sequence[str], room: int, words: Callable[[str], list[str]]
) -> Tokenizer:
    learner, spaced = Tokenizer(models.BPE()), round(_SPACED * room)
    learner.pre_tokenizer = whole = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=room - spaced, initial_alphabet=alphabet, min_frequency=2, show_progress=False
    )
    learner.train_from_iterator(map(words, requests), trainer)
    learnt = json.loads(learner.to_str())["model"]
    vocabulary, merges = (
        sorted(learnt["vocab"], key=learnt["vocab"].get),
        list(map(tuple, learnt["merges"])),
    )
    # The commonest words take in the space before them, which makes rows a quarter shorter.
    after_spaces = Counter(x for request in requests for x in _AFTER_A_SPACE.findall(request))
    common = [x for x, _ in after_spaces.most_common() if x in learnt["vocab"]][:spaced]
    merges += [(_BYTE_SPACE, word) for word in common]
    # No merge leads to a fixed text, so a request that has it is read as any other.
    own = [whole.pre_tokenize_str(text)[0][0] for text in fixed]
    tokens = [START, REPLY, END, *vocabulary, *(_BYTE_SPACE + word for word in common), *own]
    core = Tokenizer(models.BPE(_numbered(tokens), merges))
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    core.add_special_tokens([START, REPLY, END])
    return core


def _word_pieces(
    requests: Sequence[str], fixed: Sequence[str], room: int, encoder: Encoder
) -> Tokenizer:
    """The commonest of the encoder's own pieces, in the form that llama.cpp has for them."""
    normalizer, splitter = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    words, pieces = Counter[str](), Counter[str]()
    for text, count in Counter(x for request in requests for x in request.split()).items():
        for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text)):
            words[word] += count
    for (word, count), own in zip(words.items(), encoder.split(list(words)), strict=True):
        for start, end in own.offsets:  # they count the space before the word
            pieces[(SPACE + word)[start * (start > 1) : end]] += count
    known = [
        x for x, _ in pieces.most_common() if x.strip(SPACE) and all(map(_is_safe, x.strip(SPACE)))
    ]
    # A word that the encoder does not know is one piece, however long.
    known = [x for x in known if len(x.encode()) <= _LONGEST_TOKEN]
    basic = [SPACE + x for x in string.punctuation]
    basic += [start + x for x in string.ascii_lowercase + string.digits for start in (SPACE, "")]
    tokens = [
        START,
        _SEPARATOR,
        END,
        UNKNOWN,
        *list(dict.fromkeys([*basic, *known]))[:room],
        *fixed,
    ]
    model = models.WordPiece(
        _numbered(tokens),
        unk_token=UNKNOWN,
        continuing_subword_prefix="",
        max_input_chars_per_word=_LONGEST_WORD,
    )
    core = Tokenizer(model)
    core.normalizer, core.decoder = normalizer, decoders.Metaspace()
    core.pre_tokenizer = pre_tokenizers.Sequence([splitter, pre_tokenizers.Metaspace(split=False)])
    core.post_processor = processors.TemplateProcessing(
        single=[START, "$A", _SEPARATOR], special_tokens=[(START, 0), (_SEPARATOR, 1)]
    )
    core.add_special_tokens([START, _SEPARATOR, END, UNKNOWN])
    return core


def opens_like_an_answer(fallback: str, frame: Frame) -> bool:
    """Then no token would be the fallback's alone."""
    first = _shortened(fallback)[0]
    return any(first in _shortened(text) for text in frame.fixed_texts())


def _shortened(text: str) -> list[str]:
    """In parts that each make a token. llama-cpp-python leaves a longer one out of its reply."""
    parts = [""]
    for char in text:
        if len((parts[-1] + char).encode()) > _LONGEST_TOKEN:
            parts.append("")
        parts[-1] += char
    return parts


def _is_safe(char: str) -> bool:
    return ord(char) < _LATIN or unicodedata.category(char) in ("Sc", "Pi", "Pf", "Pd")


def _numbered(tokens: Sequence[str]) -> dict[str, int]:
    return {token: at for at, token in enumerate(dict.fromkeys(tokens))}


class Speller:
    """A student's tokens for many short texts, a word at a time from a cache."""

    def __init__(self, tokenizer: Any, frame: Frame, fallback: str | None = None) -> None:
        self.core = tokenizer.backend_tokenizer
        self.has_bytes = tokenizer.unk_token is None
        self.start, self.end = tokenizer.bos_token_id, tokenizer.eos_token_id
        self.reply = self.core.token_to_id(REPLY) if self.has_bytes else tokenizer.sep_token_id
        whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

        def token(text: str) -> int:
            return self.core.token_to_id(
                whole.pre_tokenize_str(text)[0][0] if self.has_bytes else text
            )

        self.fixed = {text: list(map(token, _shortened(text))) for text in frame.fixed_texts()}
        self.fallback = list(map(token, _shortened(fallback))) if fallback else []
        self.fixed_ids = {x for ids in (*self.fixed.values(), self.fallback) for x in ids}
        self.space = self.core.token_to_id(_BYTE_SPACE)
        self._known: dict[str, list[int]] = {}

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = []
        for word in text.replace(" ", "\0 ").split("\0") if "\0" not in text else [text]:
            if (own := self._known.get(word)) is None:
                own = self._encoded(word)
                if len(self._known) < _MOST_CACHED:
                    self._known[word] = own
            ids += own
        return ids

    def parts(self, parts: Sequence[str]) -> list[list[int]]:
        """Of one text. A space at the end of a part goes with the word that opens the next."""
        spelt, space = [], ""
        for part in parts[:-1]:
            text = space + part
            space = " " * text.endswith(" ")
            spelt.append(self(text.removesuffix(" ")))
        return [*spelt, self(space + parts[-1])]

    def text(self, ids: Sequence[int]) -> str:
        return self.core.decode(ids, skip_special_tokens=False)

    def twins(self) -> Tensor:
        """For each token, the one that is the same but for a space before it, or itself."""
        ids = self.core.get_vocab()
        bare = {at: ids.get(x.removeprefix(_BYTE_SPACE), at) for x, at in ids.items()}
        return torch.tensor([bare[at] for at in range(len(bare))])

    def _encoded(self, word: str) -> list[int]:
        return self.core.encode(word.replace("<|", f"<{BREAK}|"), add_special_tokens=False).ids

    def features(self, encoder: Encoder, lexicon: Lexicon) -> Tensor:
        """[tokens, features]: what the encoder knows of each token, and how it is written."""
        size, fixed = self.core.get_vocab_size(), self.fixed_ids
        tokens = [self.core.id_to_token(at) for at in range(size)]
        texts = [self.core.decode([at]).strip() for at in range(size)]
        words = [re.sub(r"[\W_]+", " ", x).strip() or x for x in texts]
        vectors = encoder.vectors(words)
        if not self.has_bytes:  # an ending is not the word that is spelt alike
            own = encoder.tokenizer.get_vocab()
            ends = [at for at, x in enumerate(tokens) if f"##{x}" in own and at not in fixed]
            vectors[ends] = encoder.vectors_of([[own[f"##{tokens[at]}"]] for at in ends])
        flags = [
            [
                x[:1].isupper(),
                x[1:].isupper(),
                x.isdigit(),
                x.isalpha(),
                len(x) < 3,
                at in fixed,
                token[0] in (SPACE, _BYTE_SPACE),
                True,
            ]
            for at, (token, x) in enumerate(zip(tokens, texts, strict=True))
        ]
        return torch.cat([lexicon.with_senses(vectors, words), _FLAG * torch.tensor(flags)], 1)
