"""Telling a real reply from a broken one, without asking that it be true or even English.

A model that answers everything with one tool call is sound, and so is one that talks at length.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from cogexp.doctor.findings import quote
from cogexp.doctor.samples import MARKER, QUESTIONS
from cogexp.runtime.llama.jobs import Reply
from cogexp.runtime.llama.probe import NO_ROOM

EMPTY = "is empty"
_HEADING = re.compile(r"^(?:### \w+:|[A-Z]{4,9}:)", re.MULTILINE)
_NOISE = re.compile(r"[\x00-\x08\x0e-\x1f\ufffd]")
_RUN = 3  # tokens in a row that count as a repeat
_LEAST_NEW_RUNS = 0.65


def defect(reply: Reply, prompt: str = "", question: str = "") -> str | None:
    """What is wrong with a reply, as words that follow it."""
    text = reply.text.strip()
    if reply.stop == NO_ROOM:
        return None
    if reply.stop == "invalid":
        return "breaks off, since the logits are not numbers"
    if not text:
        return EMPTY
    if question and text.startswith(question[:-1]):
        return "repeats the question"
    if any(mark in text for mark in MARKER.findall(prompt) + _HEADING.findall(prompt)):
        return "writes the prompt's own markers"
    if len(_NOISE.findall(text)) > 1 + len(text) // 10:  # one may be a character cut in two
        return "is not text"
    runs = list(zip(*(reply.tokens[at:] for at in range(_RUN)), strict=False))
    if reply.stop == "length" and len(runs) > 8 and len(set(runs)) < _LEAST_NEW_RUNS * len(runs):
        return "goes round in a loop"
    return None


@dataclass(frozen=True)
class Talk:
    """The replies to QUESTIONS in one format."""

    prompts: Sequence[str]
    replies: Sequence[Reply]

    @property
    def defects(self) -> list[str | None]:
        return list(map(defect, self.replies, self.prompts, QUESTIONS))

    @property
    def _real(self) -> list[tuple[Reply, tuple[str, ...]]]:
        rows = zip(self.replies, QUESTIONS.values(), self.defects, strict=True)
        return [(reply, signs) for reply, signs, wrong in rows if not wrong]

    @property
    def real(self) -> int:
        return len(self._real)

    @property
    def ended(self) -> int:
        """Real replies that stop by themselves."""
        return sum(reply.stop == "end" for reply, _ in self._real)

    @property
    def on_subject(self) -> int:
        return sum(any(sign in reply.text.lower() for sign in signs) for reply, signs in self._real)

    @property
    def structured(self) -> int:
        return sum(_is_json(reply.text) for reply, _ in self._real)

    @property
    def convinces(self) -> bool:
        """Whether only a model that understands the format could have written these."""
        return self.real >= len(QUESTIONS) - 1 and self.on_subject + self.structured >= 2

    def summary(self) -> str:
        return f"{self.real} of {len(QUESTIONS)} replies are real"

    def best(self) -> str:
        """A real reply with its question: one that ends, if any does."""
        rows = zip(QUESTIONS, self.replies, self.defects, strict=True)
        question, reply, _ = min(rows, key=lambda row: (bool(row[2]), row[1].stop != "end"))
        return f"{quote(question)} gets {quote(reply.text.strip())}"

    def worst(self) -> str:
        rows = zip(QUESTIONS, self.replies, self.defects, strict=True)
        question, reply, wrong = min(rows, key=lambda row: not row[2])
        return f"{quote(question)} gets {quote(reply.text)}" + (f", which {wrong}" if wrong else "")


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(re.sub(r"</?tool_call>", "", text)), dict | list)
    except ValueError:
        return False
