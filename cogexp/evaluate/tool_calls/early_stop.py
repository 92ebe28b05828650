"""Stopping a lost reply early, where the whole reply must be JSON.

An untrained model rambles, and following it to the end would cost more than all other scoring.
Nothing here changes a strict verdict on a call that is due.
"""

import re
from dataclasses import dataclass

from cogexp.evaluate.tool_calls.calls import ARGUMENT_KEYS, NAME_KEYS, find_calls
from cogexp.runtime.chat.renderer import OPENINGS

PATIENCE = 24  # tokens of text before any JSON
_FIRST_PAIR = re.compile(r'\{\s*"([^"]*)"\s*:\s*(?:"([^"]*)")?')
_OTHER_KEYS = (*ARGUMENT_KEYS, "tool_calls", "type", "id")


@dataclass(frozen=True)
class LostJson:
    def __call__(self, text: str, tokens: int) -> bool:
        return tokens >= PATIENCE // 2 and not text.lstrip().startswith(("{", "[", *OPENINGS))


@dataclass(frozen=True)
class LostCall:
    due: tuple[str, ...]  # the names of the expected calls

    def __call__(self, text: str, tokens: int) -> bool:
        text = text.strip()
        if text.startswith(("{", "[")):
            return self._has_all_calls(text) and self._text_follows(text)
        if not text or any(tag.startswith(text[: len(tag)]) for tag in OPENINGS):
            return False
        # Text has come first, so only the lenient verdict is still open.
        if "{" not in text:
            return tokens >= PATIENCE
        return self._has_all_calls(text) or (bool(self.due) and self._starts_wrong(text))

    def _has_all_calls(self, text: str) -> bool:
        return "}" in text and len(find_calls(text, self.due)) >= max(len(self.due), 1)

    @staticmethod
    def _text_follows(text: str) -> bool:
        return text[text.rindex("}") + 1 :].lstrip()[:1] not in ("", ",", "]", "{")

    def _starts_wrong(self, text: str) -> bool:
        pair = _FIRST_PAIR.search(text)
        if pair is None or pair[1] in _OTHER_KEYS:
            return False
        return pair[1] not in NAME_KEYS or (pair[2] is not None and pair[2] not in self.due)
