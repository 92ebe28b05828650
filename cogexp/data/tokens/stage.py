"""The second stage: records as rows of tokens, kept in the store."""

import hashlib
import re
from array import array
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cogexp.core import console
from cogexp.core.config.data import TEXT_LENGTH, DataConfig
from cogexp.core.files import read_json, write_json
from cogexp.core.store import Store
from cogexp.data.examples import Example, Record, Split, is_answered
from cogexp.data.read.rows import BadRow
from cogexp.data.records.reading import Tally
from cogexp.data.records.stage import Records
from cogexp.data.stored import MappedRows, TableWriter
from cogexp.data.tokens.encoder import Encoder
from cogexp.data.tokens.masking import UNLIMITED, ChatMasker, TokenRow, mask_rejected
from cogexp.data.tokens.packing import Passage, all_trained, pack
from cogexp.runtime.chat.keys import tokenizer_key
from cogexp.runtime.chat.renderer import TemplateRefusal

VERSION = 4
_COLUMNS = {"source": pa.string(), "ids": pa.list_(pa.int32()), "trained": pa.binary()}
_REJECTED = {"rejected_ids": pa.list_(pa.int32()), "rejected_trained": pa.binary()}

# An example's row, then that of its rejected answer; its record's index; and its source.
Rows = Iterator[tuple[list[TokenRow], int, str]]


@dataclass
class TokenCounts:
    examples: int = 0
    tokens: int = 0
    trained: int = 0
    max_id: int = -1
    max_tokens: int = 0
    needed_length: int = 0  # of the longest turn that did not fit
    shortest: int = UNLIMITED  # of the chats' first turns
    truncated: Tally = field(default_factory=Tally)  # chats of which some turns did not
    dropped: Tally = field(default_factory=Tally)  # and of which none did
    refused: Tally = field(default_factory=Tally)  # by the chat template
    thoughtless: Tally = field(default_factory=Tally)
    special: Tally = field(default_factory=Tally)
    tied: Tally = field(default_factory=Tally)  # pairs whose answers have the same tokens
    key: str = ""


def tokenize(
    records: Records,
    part: str,
    cfg: DataConfig,
    tokenizer: Any,
    store: Store,
    context: int | None,
    pairs: bool,
) -> tuple[Split, TokenCounts]:
    """`part` names these records to the user, as in "the training tokens".

    The split has every record, also those that give no example.
    """
    wanted = cfg.max_length or (TEXT_LENGTH if records.counts.is_text else UNLIMITED)
    length = min(wanted, context or wanted)
    inputs = {
        "version": VERSION,
        "records": [records.entry.key, hashlib.sha256(records.indices.tobytes()).hexdigest()],
        "tokenizer": tokenizer_key(tokenizer),
        "max_length": length,
        "pairs": pairs,
    }
    entry = store.get(
        "tokens",
        inputs,
        lambda folder: _write(folder, records, cfg, tokenizer, length, pairs),
        f"the {part} tokens",
    )
    saved = read_json(entry.path / "counts.json")
    saved |= {name: Tally(**value) for name, value in saved.items() if isinstance(value, dict)}
    counts = TokenCounts(**saved)
    split = Split(
        examples=MappedRows(entry.path / "tokens.arrow", range(counts.examples), _example),
        records=records.mapped(),
        record_of=array("q", np.load(entry.path / "record_of.npy").tobytes()),
        key=counts.key,
        records_key=records.key,
        max_id=counts.max_id,
        max_tokens=counts.max_tokens,
        answers=None if records.counts.is_text else records.answers,
        labelled=records.counts.labelled,
        sources=records.sources(),
    )
    return split, counts


def no_split() -> Split:
    nothing = hashlib.sha256().hexdigest()[:20]
    return Split([], [], [], key=nothing, records_key=nothing, max_id=-1, max_tokens=0)


def _example(row: Any, side: str = "") -> Example:
    is_pair = not side and "rejected_ids" in row.column_names
    return Example(
        ids=np.array(row[f"{side}ids"][0].values, np.int32),
        trained=np.frombuffer(row[f"{side}trained"][0].as_py(), np.bool_).copy(),
        source=row["source"][0].as_py(),
        rejected=_example(row, "rejected_") if is_pair else None,
    )


def _write(
    folder: Path, records: Records, cfg: DataConfig, tokenizer: Any, length: int, pairs: bool
) -> None:
    counts, digest, record_of = TokenCounts(), hashlib.sha256(), array("q")
    found = _text_rows if records.counts.is_text else partial(_chat_rows, cfg=cfg, pairs=pairs)
    schema = pa.schema(_COLUMNS | _REJECTED if pairs else _COLUMNS)
    with TableWriter(folder / "tokens.arrow", schema) as table:
        for rows, record, source in found(records, tokenizer, length, counts):
            cells: list[Any] = []
            for row in rows:
                ids = array("i", row.ids)
                cells += np.frombuffer(ids, np.int32), bytes(row.trained)
                digest.update(len(ids).to_bytes(8) + ids.tobytes() + row.trained)
                counts.tokens += len(ids)
                counts.trained += row.trained.count(1)
                counts.max_id = max(counts.max_id, max(row.ids))
                counts.max_tokens = max(counts.max_tokens, len(ids))
            table.add(source, *cells, size=5 * sum(len(row.ids) for row in rows))
            record_of.append(record)
            counts.examples += 1
    counts.key = digest.hexdigest()[:20]
    np.save(folder / "record_of.npy", np.array(record_of, np.int64))
    write_json(folder / "counts.json", asdict(counts))


def _text_rows(records: Records, tokenizer: Any, length: int, counts: TokenCounts) -> Rows:
    continues = records.continues
    passages = (
        Passage(record["text"], index, source, bool(continues[index]))
        for index, record, source in _watched(records, tokenizer, counts)
    )
    for row, passage in pack(passages, Encoder(tokenizer), length):
        yield [row], passage.record, passage.source


def _chat_rows(
    records: Records, tokenizer: Any, length: int, counts: TokenCounts, cfg: DataConfig, pairs: bool
) -> Rows:
    masker = ChatMasker(tokenizer, length)
    for index, record, source in _watched(records, tokenizer, counts):
        try:
            chat = masker.mask(record)
            sides = [chat, mask_rejected(masker, record, chat)] if pairs else [chat]
            complete = all(side.complete for side in sides)
            if not complete and cfg.template_kwargs.get("enable_thinking", True):
                raise BadRow(
                    "the model's chat template leaves out the row's thoughts",
                    "Train without them with +data.template_kwargs.enable_thinking=false",
                )
        except (TemplateRefusal, BadRow) as error:
            if not cfg.skip_bad_rows:
                bad = error if isinstance(error, BadRow) else BadRow(str(error), "Change the row")
                raise bad.at(source) from error
            counts.refused.add(f"{source}: {error}")
            continue
        needed = max(side.needed_length for side in sides)
        counts.needed_length = max(counts.needed_length, needed)
        counts.shortest = min(counts.shortest, chat.first_length)
        if not all(side.rows for side in sides) or (pairs and needed):
            counts.dropped.add(source)
            continue
        if pairs and chat.rows == sides[1].rows:
            counts.tied.add(source)
            continue
        if needed:
            counts.truncated.add(source)
        if not complete:
            counts.thoughtless.add(source)
        if not is_answered(record):  # its prompt is all that there is to calibrate on
            asked = chat.rows[0].ids[: chat.rows[0].trained.index(1)]
            chat.rows = [all_trained(asked)]
        for rows in zip(*(side.rows for side in sides), strict=True):
            yield list(rows), index, source


def _watched(
    records: Records, tokenizer: Any, counts: TokenCounts
) -> Iterator[tuple[int, Record, str]]:
    """The records, under a progress bar, counting those that spell out a special token."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    pattern = re.compile("|".join(map(re.escape, special)) or "(?!)")
    with console.progress("Tokenizing", len(records), " rows") as bar:
        for index, (record, source) in enumerate(records.stream()):
            # At either end of a plain text, one is its marker.
            if match := pattern.search((record.get("text") or str(record)).strip()[1:-1]):
                counts.special.add(f"{source}: {match[0]}")
            yield index, record, source
            bar.update()
