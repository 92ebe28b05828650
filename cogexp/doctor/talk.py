"""What the doctor says to a model, all of it model-written, and how it tells a real reply.

A reply need not be true, or even English. A model that answers everything with one tool call is
sound, and so is one that talks at length.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from cogexp.doctor.findings import quote
from cogexp.runtime.llama.jobs import Reply
from cogexp.runtime.llama.probe import NO_ROOM

# Plain prose that any model of English predicts well, and that none has seen. The limits on the
# loss and the divergence were measured on this text: change it, and they need measuring again.
TEXT = """\
The town library opens at nine in the morning, and by ten most of the seats near the windows are \
taken. Students come to prepare for their exams, parents bring young children to hear a story, and \
older people read the newspapers that they no longer buy for themselves. The building used to be a \
school. When the school moved to the other side of the river, the council decided to keep it, \
although the roof was in poor condition and the repairs took more than two years.

Last winter, the staff asked visitors what they would like to change. Most of the answers were \
simple. People wanted longer opening hours, more places to charge a phone, and a quiet room where \
they could work without being disturbed. The library now stays open until eight on Mondays and \
Thursdays, and the number of visitors has risen by about 15 percent.

"We thought that nobody would come in the evening," the manager said. "We were wrong. If you make \
it easy for people to use a place, they will use it."
"""
OPENINGS = ("The sun rises in the east and sets in the", "Once upon a time, there was a")

# Each with words of which a reply that is on the subject holds one.
QUESTIONS = {
    "What is the capital of France?": ("paris",),
    "How many days are in a week?": ("seven", "7"),
    "Name the animal that barks. Answer in one sentence.": ("dog",),
    "Which colour is a ripe banana?": ("yellow",),
    "Translate the Spanish word gato into English.": ("cat",),
}
# Orders in the bundled game, each with the tool and the arguments that it calls for.
ORDERS = {
    "What is going on in the game?": ("get_game_state", {}),
    "Move unit 4 to x=10, y=25.": ("move_units", {"unit_ids": [4], "target_x": 10, "target_y": 25}),
    "Attack enemy 9 with units 2 and 3.": ("attack_unit", {"attacker_ids": [2, 3], "target_id": 9}),
}

# What looks like a special token: <|im_start|>, <start_of_turn>, </s>, [INST], <｜User｜>
MARKER = re.compile(r"<[|｜][^\s<>]{1,40}[|｜]>|<\w+_of_\w+>|</?s>|<[be]os>|\[/?[A-Z_]{4,20}\]")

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
