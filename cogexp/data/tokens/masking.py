"""Chats and preference pairs as rows of tokens, with the assistant's turns trained.

No markers in the template are needed: a turn is what the template adds to the turn's own prompt.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from cogexp.core.errors import ModelError
from cogexp.core.sequences import common_length
from cogexp.data.examples import Record
from cogexp.data.read.rows import BadRow
from cogexp.data.tokens.encoder import Encoder
from cogexp.runtime.chat.probe import ANSWER, ASKED, say
from cogexp.runtime.chat.renderer import Renderer, TemplateRefusal, Tools, split_thoughts
from cogexp.runtime.chat.special_text import SpecialText

UNLIMITED = 2**31


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: str  # what the model is given at inference
    answer: str  # what it should then write, up to and including its end-of-turn token
    cuts: Sequence[int] = ()  # places in `answer` that no token may span
    complete: bool = True  # false where the template left out the turn's thoughts
    untrained: Sequence[tuple[int, int]] = ()  # stretches of `answer`


class TurnFinder:
    def __init__(self, tokenizer: Any) -> None:
        self._render, self._special = Renderer(tokenizer), SpecialText(tokenizer)
        chat = [say("user", ASKED), say("assistant", ANSWER)]
        try:
            _, found, ending = self._render(chat, None, prompt=False).rpartition(ANSWER)
        except TemplateRefusal as error:
            raise ModelError(f"With one question and one answer, {error}.") from error
        if not found:
            raise ModelError("The model's chat template leaves out the assistant's answers.")
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        markers = sorted((text for text in added if text.strip() and text in ending), key=len)
        end = re.search("|".join(map(re.escape, reversed(markers))), ending) if markers else None
        self.end_of_turn = end[0] if end else None
        # A server stops at the end-of-turn token, so the model never writes what follows it.
        self._trailer = ending[end.end() :] if end else ending
        if end and end[0] != tokenizer.eos_token:  # Cohere closes the reply, and then the turn
            self._trailer = self._trailer.removeprefix(tokenizer.eos_token or "")
        # Where the template has no such token, only the end of the text can stop a reply.
        self._missing_end = "" if end else tokenizer.eos_token or ""

    def turns(self, record: Record, backwards: bool = False) -> Iterator[Turn]:
        messages, tools = record["messages"], record.get("tools")
        for index in range(len(messages))[:: -1 if backwards else 1]:
            message = messages[index]
            if message["role"] == "assistant" and message.get("weight") != 0:
                prompt, answer = self._split(messages[:index], message, tools)
                answer = answer.removesuffix(self._trailer) + self._missing_end
                answer, cuts = self._special.unescaped(answer)
                thoughts, content = _thoughts_and_content(message)
                if not _holds(answer, content):
                    raise TemplateRefusal("the model's chat template leaves out an answer's text")
                _check_asked(messages[:index], prompt)
                untrained = _untrained(message, answer)
                yield Turn(prompt, answer, cuts, _holds(answer, thoughts), untrained)

    def _split(self, before: Sequence[Record], message: Record, tools: Tools) -> tuple[str, str]:
        whole = self._render([*before, message], tools, prompt=False)
        if not before:  # a greeting, which no prompt asks for
            prompt = self._lead_in(before, tools)
            if whole.startswith(prompt):
                return prompt, whole[len(prompt) :]
        prompt = self._render(before, tools, prompt=True)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        answer = self._after_last_words(before, message, tools)
        return prompt, answer or self._answer_to(prompt, before, message, tools)

    def _after_last_words(self, before: Sequence[Record], turn: Record, tools: Tools) -> str | None:
        """For templates that move earlier text, as Mistral's moves the system prompt to the end."""
        if not before or before[-1]["role"] == "assistant":
            return None
        marked = [*before[:-1], before[-1] | {"content": ASKED}]
        _, found, opening = self._render(marked, tools, prompt=True).rpartition(ASKED)
        rest = self._render([*marked, turn], tools, prompt=False).rpartition(ASKED)[2]
        return rest.removeprefix(opening) if found and rest.startswith(opening) else None

    def _answer_to(self, prompt: str, before: Sequence[Record], turn: Record, tools: Tools) -> str:
        """For templates whose prompt opens or closes the thinking unlike their finished turns."""
        thinking, content = map(self._special.escaped, _thoughts_and_content(turn))
        plain = {key: value for key, value in turn.items() if key != "reasoning_content"}
        whole = self._render([*before, plain | {"content": content}], tools, prompt=False)
        for lead_in in (prompt, self._lead_in(before, tools)):
            if whole.startswith(lead_in):
                answer = whole[len(lead_in) :]
                if prompt.rstrip().endswith("<think>") and "</think>" not in answer:
                    return f"{thinking}\n</think>\n\n{answer}"
                return answer
        raise TemplateRefusal("the model's chat template does not write this turn after its prompt")

    def _lead_in(self, before: Sequence[Record], tools: Tools) -> str:
        whole = self._render([*before, say("assistant", ANSWER)], tools, prompt=False)
        return whole.rpartition(ANSWER)[0]


def _thoughts_and_content(message: Record) -> tuple[str, str]:
    thoughts, content = split_thoughts(message["content"], "tool_calls" in message)
    thoughts = (message.get("reasoning_content") or thoughts).strip()
    return thoughts, content if content == message["content"] else content.lstrip("\n")


def has_thoughts(message: Record) -> bool:
    return bool(_thoughts_and_content(message)[0])


def _holds(written: str, text: str) -> bool:
    """Templates tidy white space."""
    return text.strip() in written or "".join(text.split()) in "".join(written.split())


def _check_asked(before: Sequence[Record], prompt: str) -> None:
    """By one word of each turn since the last answer, as templates quote and trim such turns."""
    for message in takewhile(lambda x: x["role"] != "assistant", reversed(before)):
        if max(re.findall(r"\w+", message["content"][:200]), key=len, default="") not in prompt:
            raise TemplateRefusal(f"the model's chat template leaves out a {message['role']} turn")


def _untrained(message: Record, answer: str) -> list[tuple[int, int]]:
    if "untrained" not in message:
        return []
    content = message["content"]
    if (found := answer.rfind(content.strip())) < 0:
        raise TemplateRefusal("the chat template rewrites a turn of which only a part is trained")
    shift = found - (len(content) - len(content.lstrip()))
    # An answer that ends in a part that is not trained does not teach where to stop either.
    ends_untrained = "tool_calls" not in message
    return [
        (
            max(start + shift, 0),
            len(answer) if end >= len(content) and ends_untrained else end + shift,
        )
        for start, end in message["untrained"]
    ]


@dataclass(slots=True)
class TokenRow:
    ids: list[int]
    trained: bytearray  # 1 for each token that is trained, else 0


@dataclass(slots=True)
class MaskedChat:
    rows: list[TokenRow] = field(default_factory=list)  # empty if no answer fits
    needed_length: int = 0  # set where a turn is left out: at least this length would hold it
    first_length: int = 0  # of its first turn, with the prompt
    complete: bool = True  # false where the template left out thoughts


class ChatMasker:
    def __init__(self, tokenizer: Any, max_length: int = UNLIMITED) -> None:
        self._finder = TurnFinder(tokenizer)
        self._encoder = Encoder(tokenizer, self._finder.end_of_turn)
        self._max_length = max_length

    def mask(self, record: Record) -> MaskedChat:
        how = self._encoder, self._max_length
        chat = mask_turns(self._finder.turns(record), *how)
        if chat.needed_length:
            last = mask_turns([next(self._finder.turns(record, backwards=True))], *how)
            chat.needed_length = max(chat.needed_length, last.needed_length)
        return chat


def mask_turns(turns: Iterable[Turn], encoder: Encoder, max_length: int) -> MaskedChat:
    """Each answer follows the very ids that its prompt has at inference.

    Turns share a row while each prompt begins with the row so far. A new row starts where it
    does not: a thinking model's template drops earlier thoughts, or a token spans a boundary.
    A turn that does not fit is left out, since an answer without its end teaches never to stop.
    """
    chat = MaskedChat()
    for turn in turns:
        after = partial(encoder.after, turn.prompt, cuts=turn.cuts)
        prompt, given = _enough_of(turn.prompt, encoder.prompt, max_length)
        answer, due = _enough_of(turn.answer, after, max_length)
        chat.complete &= turn.complete
        chat.first_length = chat.first_length or given + due
        if given + due <= max_length:
            _add_turn(chat.rows, prompt, answer, _marks(turn, answer, after))
            continue
        chat.needed_length = max(chat.needed_length, given + due)
        if given >= max_length:
            break
    chat.rows = [row for row in chat.rows if any(row.trained)]
    return chat


def _marks(turn: Turn, answer: list[int], encode: Callable[[str], list[int]]) -> bytearray:
    """A token that reaches into a stretch that is not to be trained is not trained."""
    marks = bytearray(b"\1" * len(answer))
    for span in turn.untrained:
        before, through = (encode(turn.answer[:at]) for at in span)
        first, last = (common_length(answer, ids) for ids in (before, through))
        last = min(last + (last < len(through)), len(answer))
        marks[first:last] = bytes(last - first)
    return marks


def _enough_of(
    text: str, encode: Callable[[str], list[int]], max_length: int
) -> tuple[list[int], int]:
    """The ids of `text`, or of a start of it that is far too long already, and their count.

    Tokenizing takes a hundred times the text's size in memory, so the count may be an estimate.
    """
    size = max(200_000, 8 * max_length)
    while len(ids := encode(text[:size])) <= 2 * max_length and size < len(text):
        size *= 4
    return ids, len(ids) if size >= len(text) else int(1.1 * len(ids) * len(text) / size)


def _add_turn(rows: list[TokenRow], prompt: list[int], answer: list[int], marks: bytearray) -> None:
    if not rows or prompt[: len(rows[-1].ids)] != rows[-1].ids:
        rows.append(TokenRow([], bytearray()))
    row = rows[-1]
    row.trained += bytes(len(prompt) - len(row.ids)) + marks
    row.ids = prompt + answer
    row.trained[:1] = bytes(len(row.trained[:1]))  # nothing comes before it to predict it from


def mask_rejected(masker: ChatMasker, record: Record, chosen: MaskedChat) -> MaskedChat:
    if not (ending := record.get("rejected")):
        raise BadRow(
            "objective=dpo needs a rejected answer, and the row has none",
            "Add one, name its column with +data.columns.rejected=COLUMN",
        )
    if ending[0]["role"] != "assistant":
        raise BadRow(
            "the chosen and the rejected chat ask different things", "Give them one prompt"
        )
    messages = record["messages"]
    start = next(
        at for at, x in enumerate(messages) if x["role"] == "assistant" and x.get("weight") != 0
    )
    rejected = masker.mask(record | {"messages": [*messages[:start], *ending]})
    if max(len(chosen.rows), len(rejected.rows)) > 1:
        raise BadRow(
            "the chat template rewrites earlier turns, so an answer of several cannot be one row",
            "Let the chats differ in their last turn alone",
        )
    return rejected
