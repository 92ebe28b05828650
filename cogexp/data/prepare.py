"""From the data config to tokenized training, held-out and test parts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.errors import DataError
from cogexp.core.store import Store
from cogexp.data import bundled
from cogexp.data.examples import HELD_OUT, TEST, TRAINING, Data, Split
from cogexp.data.read.rows import Request, whole_request
from cogexp.data.records.reading import counted, reading_lines
from cogexp.data.records.stage import Records, read_records
from cogexp.data.split import choose_held_out
from cogexp.data.tokens.parts import tokenize_parts
from cogexp.data.tokens.stage import no_split

_ROWS_TO_CHOOSE_BY, _MOST_SPARED = 100, 0.2


@dataclass(frozen=True)
class Needs:
    """What an objective asks of the data."""

    pairs: bool = False
    # Fills in the answers that are missing, or with True, replaces them all.
    answer: Callable[[Records, bool], Records] | None = None
    replies_alone: bool = False  # the teacher has nothing else to give
    text_is_prompt: bool = False
    validation: bool = False  # a search uses up the held-out rows, so a test part must lie beyond


def prepare(
    cfg: DataConfig,
    tokenizer: Any,
    store: Store,
    context: int | None = None,
    needs: Needs | None = None,
) -> Data:
    """Read, split and tokenize the data, and say what happened to it.

    `context` is the most tokens that the model takes.
    """
    needs = needs or Needs()
    parts = _read_parts(cfg, store, needs)
    held_back = len(parts[TRAINING].marks) - len(parts[TRAINING])
    _say_how_read(parts)
    if needs.pairs and parts[TRAINING].counts.is_text:
        raise DataError(f"{cfg.path} is plain text. objective=dpo needs prompt, chosen, rejected.")
    if needs.answer and not parts[TRAINING].counts.is_text:
        parts = _answered(parts, needs.answer, needs.replies_alone)
    if cfg.system and parts[TRAINING].counts.is_text:
        raise DataError(f"{cfg.path} is plain text, which has no system turn. Remove data.system.")
    tokenizer, splits = tokenize_parts(parts, cfg, tokenizer, store, context, needs.pairs)
    for name in (HELD_OUT, TEST):
        if name in parts:
            _say_overlap(parts[name], name, parts[TRAINING])
    if HELD_OUT not in parts and cfg.eval_fraction:
        console.warn("There are too few different rows to hold any out. Set data.eval_path.")
    held_out, columns = splits.get(HELD_OUT) or no_split(), parts[TRAINING].counts.asked
    return Data(splits[TRAINING], held_out, splits.get(TEST), tokenizer, columns, held_back)


def prepare_file(
    path: str, cfg: DataConfig, tokenizer: Any, store: Store, part: str = "calibration"
) -> tuple[Any, Split]:
    """The whole of another path, with a tokenizer that suits it. `part` names it to the user."""
    parts = {part: read_records(path, whole_request(path, cfg), store)}
    _say_how_read(parts)
    tokenizer, splits = tokenize_parts(parts, cfg, tokenizer, store)
    return tokenizer, splits[part]


def training_texts(
    cfg: DataConfig, store: Store, needs: Needs | None = None
) -> tuple[Iterable[str], str]:
    """The text of the training part, to train a tokenizer on, and that part's fingerprint."""
    records = _read_parts(cfg, store, needs or Needs())[TRAINING]

    def texts() -> Iterator[str]:
        for record, _ in records.stream():
            if "text" in record:
                yield record["text"]
            for turn in record.get("messages", ()):
                yield turn["content"]
                yield from (call["function"]["arguments"] for call in turn.get("tool_calls", ()))

    return texts(), records.key


def _read_parts(cfg: DataConfig, store: Store, needs: Needs) -> dict[str, Records]:
    def request_for(path: str) -> Request:
        request = whole_request(path, cfg)
        request.may_lack_answer, request.text_is_prompt = bool(needs.answer), needs.text_is_prompt
        return request

    def other(path: str, split: str, required: bool) -> Records:
        request = replace(request_for(path), split=split, split_is_required=required)
        request.guessed = everything.counts.guessed
        return read_records(path, request, store)

    everything = read_records(cfg.path, request_for(cfg.path), store)
    parts = {TRAINING: everything}
    if cfg.eval_path or cfg.eval_split or cfg.path == bundled.RTS:
        path, split = cfg.eval_path or cfg.path, cfg.eval_split or "validation"
        parts[HELD_OUT] = other(path, split, required=cfg.eval_split is not None)
    if cfg.test_path:
        parts[TEST] = other(cfg.test_path, "test", required=False)
    elif needs.validation and HELD_OUT in parts:
        parts[TEST] = parts.pop(HELD_OUT)
    for name in [x for x in (HELD_OUT, TEST)[: 1 + needs.validation] if x not in parts]:
        rest, fraction = parts[TRAINING], cfg.eval_fraction
        is_few = needs.validation and 0 < fraction * len(rest) < _ROWS_TO_CHOOSE_BY
        if is_few:
            fraction = max(fraction, min(_ROWS_TO_CHOOSE_BY / len(rest), _MOST_SPARED))
        # Few rows repeat few phrasings, which even a model that knows no language can learn.
        by_wording = is_few and name == HELD_OUT
        if (chosen := _held_out(rest, fraction, cfg.split_seed, needs, by_wording)).any():
            parts |= {TRAINING: rest.where(~chosen), name: rest.where(chosen)}
    return {name: parts[name] for name in (TRAINING, HELD_OUT, TEST) if name in parts}


def _held_out(
    records: Records, fraction: float, seed: int, needs: Needs, by_wording: bool
) -> NDArray[np.bool_]:
    """Scores are against the user's own answers, wherever there are any."""
    own = ~records.unanswered if needs.answer else np.ones(len(records), bool)
    own |= not own.any()
    chosen = np.zeros(len(records), bool)
    chosen[own] = choose_held_out(records.where(own), fraction, seed, by_wording)
    return chosen | (~own & np.isin(records.prompts, records.prompts[chosen]))


def _answered(
    parts: Mapping[str, Records], answer: Callable[[Records, bool], Records], replies_alone: bool
) -> dict[str, Records]:
    answered = {}
    for name, records in parts.items():
        lacking = records.unanswered
        if name != TRAINING and not lacking.all():
            answered[name] = records.where(~lacking)
            continue
        replacing = replies_alone and not lacking.any()
        answered[name] = answer(records, replacing) if replacing or lacking.any() else records
        if name != TRAINING:
            console.say(f"The {name} rows have no answers, so scores are against the teacher's.")
    return answered


def _say_how_read(parts: Mapping[str, Records]) -> None:
    for records in {records.entry.key: records for records in parts.values()}.values():
        duplicates = len(records.marks) - len(np.unique(records.marks[:, 0]))
        for line in reading_lines(records.name, records.counts, duplicates):
            console.say(line)


def _say_overlap(records: Records, part: str, training: Records) -> None:
    same = int(np.isin(records.digests, training.digests).sum())
    same_prompt = int(np.isin(records.prompts, training.prompts).sum()) - same
    line = f"{counted(same, f'{part} row')} also in training"
    if same_prompt and not records.counts.is_text:
        line += f", and {same_prompt:,} with a training row's prompt but another answer"
    if same:
        console.warn(f"{line}, so scores will look too good.")
    else:
        console.say(f"  {line}.")
