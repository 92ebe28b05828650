"""Plain text joined and cut into full-length rows, with every token trained once."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from cogexp.data.tokens.encoder import Encoder
from cogexp.data.tokens.masking import TokenRow

# Text is tokenized in blocks of about this size, since that takes a hundred times its memory.
_BLOCK_CHARACTERS = 200_000


@dataclass(frozen=True, slots=True)
class Passage:
    text: str
    record: int
    source: str
    continues: bool


def pack(
    passages: Iterable[Passage], encoder: Encoder, max_length: int
) -> Iterator[tuple[TokenRow, Passage]]:
    """Each row, with the passage in which it starts. An end-of-text token ends each document.

    A row's first token is never trained. So it is BOS where the model expects one, and otherwise
    the last token of the row before.
    """
    row: list[int] = [] if encoder.bos is None else [encoder.bos]
    origin = None
    for ids, passage in _tokens(passages, encoder):
        position = 0
        while position < len(ids):
            origin = origin or passage
            if len(row) == 1 and ids[position] == row[0] == encoder.bos != encoder.eos:
                position += 1  # a document that starts a row has its BOS already
            taken = ids[position : position + max_length - len(row)]
            row, position = row + taken, position + len(taken)
            if len(row) == max_length:
                yield all_trained(row), origin
                row, origin = [row[-1] if encoder.bos is None else encoder.bos], None
    if len(row) > 1 and origin:
        yield all_trained(row), origin


def all_trained(ids: list[int]) -> TokenRow:
    return TokenRow(ids, bytearray(b"\0" + b"\1" * (len(ids) - 1)))


def _tokens(passages: Iterable[Passage], encoder: Encoder) -> Iterator[tuple[list[int], Passage]]:
    end = [] if encoder.eos is None else [encoder.eos]
    start = [] if encoder.bos is None or encoder.bos == encoder.eos else [encoder.bos]
    blocks = _blocks(passages)
    block = next(blocks, None)
    while block:
        following = next(blocks, None)
        opens, closes = not block[0].continues, not (following and following[0].continues)
        # A text that brings its own markers must not get them twice.
        if opens and encoder.bos is not None:
            text = block[0].text.removeprefix(encoder.core.id_to_token(encoder.bos))
            block[0] = replace(block[0], text=text)
        if (
            closes
            and end
            and (text := block[-1].text.rstrip()).endswith(
                marker := encoder.core.id_to_token(end[0])
            )
        ):
            block[-1] = replace(block[-1], text=text.removesuffix(marker))
        yield start if opens else [], block[0]
        yield from zip(_encode_block(block, encoder), block, strict=True)
        yield end if closes else [], block[-1]
        block = following


def _encode_block(block: list[Passage], encoder: Encoder) -> list[list[int]]:
    """The passages are tokenized as one text, so that their seams leave no trace."""
    text = "".join(passage.text for passage in block)
    encoding = encoder.plain(text, block[0].continues, offsets=len(block) > 1)
    if len(block) == 1:
        return [encoding.ids]
    ids, token_ends = encoding.ids, [end for _, end in encoding.offsets]
    cuts = [bisect_right(token_ends, end) for end in accumulate(len(p.text) for p in block)]
    return [ids[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]


def _blocks(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    block: list[Passage] = []
    size = 0
    for passage in passages:
        for piece in _pieces(passage):
            if block and (not piece.continues or size >= _BLOCK_CHARACTERS):
                yield block
                block, size = [], 0
            block.append(piece)
            size += len(piece.text)
    if block:
        yield block


def _pieces(passage: Passage) -> Iterator[Passage]:
    """A passage that is longer than a block, cut before a space."""
    text, start = passage.text, 0
    while start < len(text):
        end = start + _BLOCK_CHARACTERS
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield Passage(
            text[start:end], passage.record, passage.source, passage.continues or start > 0
        )
        start = end
