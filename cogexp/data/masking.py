"""Chats as rows of tokens, with every assistant turn trained and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cogexp.data.encoder import Encoder
from cogexp.data.examples import Record
from cogexp.data.turns import Turn, TurnFinder
from cogexp.sequences import common_length


@dataclass(slots=True)
class TokenRow:
    ids: list[int]
    trained: bytearray  # 1 for each token that is trained, else 0


@dataclass(slots=True)
class MaskedChat:
    rows: list[TokenRow] = field(default_factory=list)  # empty if no answer token fits
    needed_length: int = 0  # set where it was cut: at least this length would hold it
    first_prompt: int = 0  # its length
    complete: bool = True  # false where the template left out some of an answer


class ChatMasker:
    """Each answer follows the very ids that its prompt has at inference.

    Turns share a row while each prompt begins with the row so far. A new row starts where it
    does not: a thinking model's template drops earlier thoughts, or a token spans a boundary.
    """

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._finder = TurnFinder(tokenizer)
        self._encoder = Encoder(tokenizer, self._finder.end_of_turn)
        self._max_length = max_length

    def mask(self, record: Record) -> MaskedChat:
        chat = MaskedChat()
        for turn in self._finder.turns(record):
            prompt, given = self._enough_of(turn.prompt, self._encoder.prompt)
            answer, due = self._enough_of(turn.answer, partial(self._encoder.after, turn.prompt))
            chat.complete &= turn.complete
            chat.first_prompt = chat.first_prompt or given
            room = self._max_length - len(prompt)
            if len(answer) > room:
                chat.needed_length = max(chat.needed_length, given + due)
            if room <= 0:
                chat.needed_length = max(chat.needed_length, self._length_of_last(record))
                break
            _add_turn(chat.rows, prompt, answer[:room], self._marks(turn, answer)[:room])
        chat.rows = [row for row in chat.rows if any(row.trained)]
        return chat

    def _length_of_last(self, record: Record) -> int:
        last = next(self._finder.turns(record, backwards=True))
        return self._enough_of(last.prompt + last.answer, self._encoder.prompt)[1] + 1

    def _marks(self, turn: Turn, answer: list[int]) -> bytearray:
        """A token that reaches into a stretch that is not to be trained is not trained."""
        marks = bytearray(b"\1" * len(answer))
        for span in turn.untrained:
            before, through = (self._encoder.after(turn.prompt, turn.answer[:at]) for at in span)
            first, last = (common_length(answer, ids) for ids in (before, through))
            last = min(last + (last < len(through)), len(answer))
            marks[first:last] = bytes(last - first)
        return marks

    def _enough_of(self, text: str, encode: Callable[[str], list[int]]) -> tuple[list[int], int]:
        """The ids of `text`, or of a start of it that is far too long already, and their count.

        Tokenizing takes a hundred times the text's size in memory, so the count may be an estimate.
        """
        size = max(200_000, 8 * self._max_length)
        while len(ids := encode(text[:size])) <= 2 * self._max_length and size < len(text):
            size *= 4
        return ids, len(ids) if size >= len(text) else int(1.1 * len(ids) * len(text) / size)


def _add_turn(rows: list[TokenRow], prompt: list[int], answer: list[int], marks: bytearray) -> None:
    if not rows or prompt[: len(rows[-1].ids)] != rows[-1].ids:
        rows.append(TokenRow([], bytearray()))
    row = rows[-1]
    row.trained += bytes(len(prompt) - len(row.ids)) + marks
    row.ids = prompt + answer
    row.trained[:1] = bytes(len(row.trained[:1]))  # nothing comes before it to predict it from
