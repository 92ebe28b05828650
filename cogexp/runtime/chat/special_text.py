"""Text that spells a special token, kept from being read as that token.

llama-server looks for special tokens in the whole rendered prompt. So the template puts a
zero-width space into such text. An answer is trained without that space, in ordinary tokens that
part where it stood, and so comes back as it was written.
"""

import re
from collections import Counter
from itertools import accumulate, chain
from typing import Any

from cogexp.runtime.chat.renderer import THINKING_TAGS, split_thoughts

BREAK = "\u200b"
_NUMBER_ON = re.compile(r"(?<=\D{3})\d.*")
_MANY = 8


class SpecialText:
    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder.values()
        texts = {token.content for token in added if token.special}
        # Other added tokens, such as <tool_call>, read back as text. Thinking tags hide theirs.
        known = "".join(token.content for token in added) + str(tokenizer.chat_template)
        self.tags = [pair for pair in THINKING_TAGS.items() if pair[1] in known]
        texts.update(*self.tags)
        # One beginning stands for all the numbered tokens that a vocabulary keeps in reserve.
        stems = Counter(_NUMBER_ON.sub("", text) for text in texts)
        texts = {stem if stems[stem := _NUMBER_ON.sub("", x)] >= _MANY else x for x in texts}
        # A plain word may be a role's name, or a key that the template reads.
        marks = (x for x in sorted(texts) if len(x.strip()) > 1 and not x.strip().isidentifier())
        self.halves = [(text[0], text[1:]) for text in marks]
        self._whole, self._broken = self._places(""), self._places(BREAK)

    def _places(self, between: str) -> re.Pattern[str]:
        places = (f"(?<={re.escape(a)}){between}(?={re.escape(b)})" for a, b in self.halves)
        return re.compile("|".join(places) or "(?!)")

    def escaped(self, text: str, answer: bool = False) -> str:
        """As the template writes it. The thoughts that open an `answer` keep their tags."""
        escaped = self._whole.sub(BREAK, text)
        if answer and (thinking := text.removesuffix(split_thoughts(text)[1])):
            for tag in filter(thinking.__contains__, chain(*self.tags)):
                escaped = escaped.replace(self.escaped(tag), tag, 1)
        return escaped

    def unescaped(self, text: str) -> tuple[str, list[int]]:
        """The text as it was written, and the places that no token may span."""
        pieces = self._broken.split(text) if BREAK in text else [text]
        return "".join(pieces), list(accumulate(map(len, pieces[:-1])))
