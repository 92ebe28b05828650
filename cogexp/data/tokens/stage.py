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
from cogexp.core.config.data import DataConfig
from cogexp.core.files import read_json, write_json
from cogexp.core.store import Store, fingerprint
from cogexp.data.examples import Example, Record, Split
from cogexp.data.read.rows import BadRow
from cogexp.data.records.reading import Tally
from cogexp.data.records.stage import Records
from cogexp.data.stored import MappedRows, TableWriter
from cogexp.data.tokens.encoder import Encoder
from cogexp.data.tokens.masking import ChatMasker, TokenRow, mask_rejected
from cogexp.data.tokens.packing import Passage, pack
from cogexp.runtime.chat.renderer import TemplateRefusal

VERSION = 3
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
    needed_length: int = 0  # of the longest turn that was cut or dropped
    shortest_prompt: int = 0
    truncated: Tally = field(default_factory=Tally)
    dropped: Tally = field(default_factory=Tally)
    refused: Tally = field(default_factory=Tally)  # by the chat template
    incomplete: Tally = field(default_factory=Tally)
    special: Tally = field(default_factory=Tally)
    tied: Tally = field(default_factory=Tally)  # pairs whose answers have the same tokens
    key: str = ""


def tokenize(
    records: Records, part: str, cfg: DataConfig, tokenizer: Any, store: Store, pairs: bool = False
) -> tuple[Split, TokenCounts]:
    """`part` names these records to the user, as in "the training tokens"."""
    inputs = {
        "version": VERSION,
        "records": [records.entry.key, hashlib.sha256(records.indices.tobytes()).hexdigest()],
        "tokenizer": fingerprint([Encoder(tokenizer).core.to_str(), tokenizer.special_tokens_map]),
        "max_length": cfg.max_length,
    }
    if not records.counts.is_text:
        inputs |= {"template": fingerprint(tokenizer.chat_template), "pairs": pairs}
    entry = store.get(
        "tokens",
        inputs,
        lambda folder: _write(folder, records, cfg, tokenizer, pairs),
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


def _write(folder: Path, records: Records, cfg: DataConfig, tokenizer: Any, pairs: bool) -> None:
    counts, digest, record_of = TokenCounts(), hashlib.sha256(), array("q")
    found = _text_rows if records.counts.is_text else partial(_chat_rows, pairs=pairs)
    schema = pa.schema(_COLUMNS | _REJECTED if pairs else _COLUMNS)
    with TableWriter(folder / "tokens.arrow", schema) as table:
        for rows, record, source in found(records, cfg, tokenizer, counts):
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


def _text_rows(records: Records, cfg: DataConfig, tokenizer: Any, counts: TokenCounts) -> Rows:
    continues = records.continues
    passages = (
        Passage(record["text"], index, source, bool(continues[index]))
        for index, record, source in _watched(records, tokenizer, counts)
    )
    for row, passage in pack(passages, tokenizer, cfg.max_length):
        yield [row], passage.record, passage.source


def _chat_rows(
    records: Records, cfg: DataConfig, tokenizer: Any, counts: TokenCounts, pairs: bool
) -> Rows:
    masker = ChatMasker(tokenizer, cfg.max_length)
    for index, record, source in _watched(records, tokenizer, counts):
        try:
            chat = masker.mask(record)
            sides = [chat, mask_rejected(masker, record, chat)] if pairs else [chat]
        except (TemplateRefusal, BadRow) as error:
            if not cfg.skip_bad_rows:
                bad = error if isinstance(error, BadRow) else BadRow(str(error), "Change the row")
                raise bad.at(source) from error
            counts.refused.add(f"{source}: {error}")
            continue
        needed = max(side.needed_length for side in sides)
        counts.needed_length = max(counts.needed_length, needed)
        counts.shortest_prompt = min(counts.shortest_prompt or chat.first_prompt, chat.first_prompt)
        if not all(side.rows for side in sides):
            counts.dropped.add(source)
        elif pairs and chat.rows == sides[1].rows:
            counts.tied.add(source)
            continue
        elif needed:
            counts.truncated.add(source)
        if not all(side.complete for side in sides):
            counts.incomplete.add(source)
        for rows in zip(*(side.rows for side in sides), strict=False):
            yield list(rows), index, source


def _watched(
    records: Records, tokenizer: Any, counts: TokenCounts
) -> Iterator[tuple[int, Record, str]]:
    """The records, under a progress bar, counting those that spell out a special token."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    pattern = re.compile("|".join(map(re.escape, special)) or "(?!)")
    with console.progress("Tokenizing", len(records), " rows") as bar:
        for index, (record, source) in enumerate(records.stream()):
            if match := pattern.search(record.get("text") or str(record)):
                counts.special.add(f"{source}: {match[0]}")
            yield index, record, source
            bar.update()
