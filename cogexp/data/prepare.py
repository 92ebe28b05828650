"""From the data config to tokenized training, held-out and test parts."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.console import counted
from cogexp.core.errors import DataError
from cogexp.core.store import Store
from cogexp.data import bundled, labels
from cogexp.data.examples import (
    HELD_OUT,
    NO_ANSWER,
    TEST,
    TRAINING,
    Data,
    Record,
    Split,
)
from cogexp.data.frames import spellings_in
from cogexp.data.read.rows import Request, whole_request
from cogexp.data.records.reading import reading_lines
from cogexp.data.records.shapes import lacks_answer, system_of
from cogexp.data.records.stage import Records, extended, read_records, rewritten
from cogexp.data.split import choose_held_out
from cogexp.data.tokens.parts import shared, tokenize_parts
from cogexp.data.tokens.stage import no_split
from cogexp.runtime.asking import asking

_ROWS_TO_CHOOSE_BY, _MOST_SPARED = 100, 0.2
_KEYS = {HELD_OUT: "data.eval_path", TEST: "data.test_path"}

Rows = dict[str, Records]  # by the name of the part


@dataclass(frozen=True)
class Needs:
    """What an objective asks of the data."""

    pairs: bool = False
    # Fills in the answers that are missing, or with True, replaces them all.
    answer: Callable[[Records, bool], Records] | None = None
    replies_alone: bool = False  # the teacher has nothing else to give
    text_is_prompt: bool = False
    validation: bool = False  # a search uses up the held-out rows, so a test part must lie beyond
    unanswered: bool = False  # training rows may lack their answers, and stay so
    rewarded: bool = False  # so may held-out rows, since a reward needs none

    @property
    def may_lack_answers(self) -> bool:
        return self.unanswered or self.rewarded or bool(self.answer)


@dataclass
class Parts:
    """The rows on their way from the files to the parts, and what to tell the user of it."""

    rows: Rows
    has_labels: bool = False
    given: tuple[str, ...] = ()  # the parts that were not drawn from the training rows
    held_back: int = 0
    lines: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    own: Records | None = None  # the training rows that the user answered

    def columns(self, cfg: DataConfig) -> dict[str, str]:
        """By their roles, as they were read."""
        counts = self.rows[TRAINING].counts
        answers = (counts.guessed | cfg.columns).get("output")
        return counts.asked | ({"output": answers} if answers else {})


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
    return tokenized(divide(cfg, store, needs), cfg, tokenizer, store, context, needs)


def divide(cfg: DataConfig, store: Store, needs: Needs) -> Parts:
    """The first half of `prepare`, which takes no tokenizer."""
    given = _read_parts(cfg, store, needs)
    _say_how_read(given)
    is_text = given[TRAINING].counts.is_text
    if needs.pairs and is_text:
        raise DataError(f"{cfg.path} is plain text. objective=dpo needs prompt, chosen, rejected.")
    if cfg.system and is_text:
        raise DataError(f"{cfg.path} is plain text, which has no system turn. Remove data.system.")
    parts = _divide(given, cfg, store, needs)
    for line in parts.lines:
        console.say(line)
    for line in parts.warnings:
        console.warn(line)
    if not is_text:
        own, parts.rows = _own(parts.rows, needs), _answered(parts, needs, store)
        parts.own = own[0] if own else None
    compares_labels = parts.has_labels and not needs.rewarded
    for name in [name for name in parts.rows if name != TRAINING and compares_labels]:
        training = _own(parts.rows, needs)[0]
        labels.say_unknown(parts.rows[name], name, training, name in parts.given)
    if needs.rewarded:
        parts.rows = {name: _with_blank_answers(x, store) for name, x in parts.rows.items()}
    return parts


def tokenized(
    parts: Parts, cfg: DataConfig, tokenizer: Any, store: Store, context: int | None, needs: Needs
) -> Data:
    rows = parts.rows
    tokenizer, splits = tokenize_parts(rows, cfg, tokenizer, store, context, needs.pairs)
    train = splits[TRAINING]
    if needs.answer and parts.has_labels:
        train = replace(train, labelled=True)
    elif needs.answer and parts.own:
        train = replace(train, own=(parts.own.mapped(), parts.own.answers))
    held_out = splits.get(HELD_OUT) or no_split()
    return Data(train, held_out, splits.get(TEST), tokenizer, parts.columns(cfg), parts.held_back)


def untokenized(parts: Parts, cfg: DataConfig) -> Data:
    """For models that have yet to get their tokens. Rows without an answer are left out."""

    def bare(records: Records) -> Split:
        own = records.where(~records.unanswered)
        whole = replace(
            no_split(), records=own.mapped(), sources=own.sources(), answers=own.answers
        )
        return replace(whole, key=own.key, records_key=own.key, labelled=own.counts.labelled)

    splits = {name: bare(records) for name, records in parts.rows.items()}
    train, held_out = splits[TRAINING], splits.get(HELD_OUT) or no_split()
    return Data(train, held_out, splits.get(TEST), None, parts.columns(cfg), parts.held_back)


def requests_in(path: str, cfg: DataConfig, beside: Records, store: Store) -> Records:
    """Rows without their answers. They take the system prompt and tools that `beside` share."""
    request = replace(
        whole_request(path, cfg), needs_answer=False, may_lack_answer=True, text_is_prompt=True
    )
    request.guessed = dict(beside.counts.asked)  # the same columns, where it has them
    records = read_records(path, request, store)
    _say_how_read({path: records})
    if records.counts.is_text or beside.counts.is_text:
        name = (records if records.counts.is_text else beside).name
        raise DataError(f"{name} is plain text. Give a file with one request in each row.")
    system = shared(beside, lambda x: system_of(x["messages"]))
    tools = shared(beside, lambda x: x.get("tools"))

    def change(record: Record) -> Record:
        turns = asking(record)["messages"]
        if system and not system_of(turns):
            turns = [{"role": "system", "content": system}, *turns]
        return ({"tools": tools} if tools else {}) | record | {"messages": turns}

    return rewritten(records, change, ["asked", system, json.dumps(tools)], store)


def prepare_file(
    path: str,
    cfg: DataConfig,
    tokenizer: Any,
    store: Store,
    part: str = "calibration",
    context: int | None = None,
) -> tuple[Any, Split]:
    """The whole of another path, with a tokenizer that suits it. `part` names it to the user."""
    parts = Parts({part: read_records(path, whole_request(path, cfg), store)})
    _say_how_read(parts.rows)
    _merge_spellings(parts, Needs(), store)
    for line in parts.lines:
        console.say(line)
    tokenizer, splits = tokenize_parts(parts.rows, cfg, tokenizer, store, context)
    return tokenizer, splits[part]


def training_texts(
    cfg: DataConfig, store: Store, needs: Needs | None = None
) -> tuple[Iterable[str], str]:
    """The text of the training part, to train a tokenizer on, and that part's fingerprint."""
    needs = needs or Needs()
    records = _divide(_read_parts(cfg, store, needs), cfg, store, needs).rows[TRAINING]

    def texts() -> Iterator[str]:
        for record, _ in records.stream():
            if "text" in record:
                yield record["text"]
            for turn in record.get("messages", ()):
                yield turn["content"]
                yield from (call["function"]["arguments"] for call in turn.get("tool_calls", ()))

    return texts(), records.key


def _read_parts(cfg: DataConfig, store: Store, needs: Needs) -> Rows:
    def request_for(path: str) -> Request:
        request = whole_request(path, cfg)
        return replace(
            request, may_lack_answer=needs.may_lack_answers, text_is_prompt=needs.text_is_prompt
        )

    def other(path: str, split: str, required: bool) -> Records:
        request = replace(request_for(path), split=split, split_is_required=required)
        request.guessed = everything.counts.guessed
        return read_records(path, request, store)

    everything = read_records(cfg.path, request_for(cfg.path), store)
    parts = {TRAINING: everything}
    own = [] if cfg.eval_path or cfg.eval_split else everything.counts.parts  # of a split column
    if cfg.eval_path or cfg.eval_split or own or cfg.path == bundled.RTS:
        path, split = cfg.eval_path or cfg.path, cfg.eval_split or next(iter(own), "validation")
        parts[HELD_OUT] = other(path, split, required=bool(cfg.eval_split or own))
    if cfg.test_path or own[1:]:
        parts[TEST] = other(cfg.test_path or cfg.path, "test", required=not cfg.test_path)
    return parts


def _divide(given: Rows, cfg: DataConfig, store: Store, needs: Needs) -> Parts:
    parts = Parts(dict(given))
    if cfg.unlabelled and needs.may_lack_answers:
        more = requests_in(cfg.unlabelled, cfg, given[TRAINING], store)
        parts.rows[TRAINING] = extended(given[TRAINING], more.stream(), more.entry.key, store)
    _merge_spellings(parts, needs, store)
    _keep_apart(parts, needs)
    rows = parts.rows
    if needs.validation and HELD_OUT in rows and TEST not in rows:
        rows[TEST] = rows.pop(HELD_OUT)
    parts.given = tuple(rows)
    # A search's test rows are those that any other run holds out, so an earlier run's model, as its
    # start or its teacher, has not seen them.
    for name in [
        x for x in ((TEST, HELD_OUT) if needs.validation else (HELD_OUT,)) if x not in rows
    ]:
        rest, fraction = rows[TRAINING], cfg.eval_fraction
        chooses = needs.validation and name == HELD_OUT
        # Few rows repeat few phrasings, which even a model that knows no language can learn.
        own = _is_own(rest, needs)
        if by_wording := chooses and 0 < fraction * own.sum() < _ROWS_TO_CHOOSE_BY:
            fraction = max(fraction, min(_ROWS_TO_CHOOSE_BY / int(own.sum()), _MOST_SPARED))
        chosen = np.zeros(len(rest), bool)
        chosen[own] = choose_held_out(rest.where(own), fraction, cfg.split_seed, by_wording)
        if chosen.any():
            gone = chosen | (~own & np.isin(rest.prompts, rest.prompts[chosen]))
            rows |= {TRAINING: rest.where(~gone), name: rest.where(chosen)}
            parts.held_back += int(chosen.sum())
    if HELD_OUT not in rows and cfg.eval_fraction:
        parts.warnings.append("Too few rows differ to hold any out. Set data.eval_path.")
    parts.rows = {name: rows[name] for name in (TRAINING, HELD_OUT, TEST) if name in rows}
    return parts


def _own(rows: Rows, needs: Needs) -> list[Records]:
    """The rows that the user answered, of each part that has some."""
    own = (x.where(~x.unanswered) if needs.may_lack_answers else x for x in rows.values())
    return [records for records in own if len(records)]


def _merge_spellings(parts: Parts, needs: Needs, store: Store) -> None:
    own = _own(parts.rows, needs)
    parts.has_labels = bool(own) and not needs.pairs and labels.has_labels(own[0])
    if parts.has_labels:
        spellings = spellings_in(*map(labels.answers_of, own))
        parts.rows = {name: labels.respelled(x, spellings, store) for name, x in parts.rows.items()}
        parts.lines += spellings.lines()


def _keep_apart(parts: Parts, needs: Needs) -> None:
    """No row is scored whose question was trained on, and none both chooses a file and tests it.

    It comes before rows are drawn from data.path, so that every draw leaves the same test rows.
    """
    rows = parts.rows
    for name in [name for name in rows if name != TRAINING]:
        training, records = rows[TRAINING], rows[name]
        if needs.may_lack_answers:  # a row with no answer is worth less than one that can be scored
            spare = training.unanswered & np.isin(training.prompts, records.prompts)
            if spare.any() and not spare.all():
                rows[TRAINING] = training = training.where(~spare)
                parts.lines.append(
                    f"  {counted(int(spare.sum()), 'unanswered row')} left out of training, "
                    f"as {name} rows ask the same."
                )
        seen = _seen(records, training)
        if seen.all():
            raise DataError(
                f"{records.name}: every {name} row is in {training.name} too, so none can be "
                f"scored. Give other rows, such as reworded questions, or leave {_KEYS[name]} out."
            )
        _leave_out(parts, name, seen, "also in training")
    if HELD_OUT in rows and TEST in rows:
        seen = _seen(rows[TEST], rows[HELD_OUT])
        _leave_out(parts, TEST, seen, "also among the held-out rows, which choose the file")


def _seen(records: Records, others: Records) -> NDArray[np.bool_]:
    """Rows that ask the same count as one. If nothing else is asked, their answers must agree."""
    if not (asked := np.isin(records.prompts, others.prompts)).all():
        return asked
    return np.isin(records.prompts ^ records.answers, others.prompts ^ others.answers)


def _leave_out(parts: Parts, name: str, seen: NDArray[np.bool_], why: str) -> None:
    records = parts.rows.pop(name)
    if not seen.all():
        parts.rows[name] = records.where(~seen)
    if seen.any():
        parts.warnings.append(
            f"{int(seen.sum()):,} of {counted(len(records), f'{name} row')} left out of the "
            f"score, as their {'text' if records.counts.is_text else 'question'} is {why} "
            f"(first: {next(records.where(seen).stream())[1]})."
        )


def _is_own(records: Records, needs: Needs) -> NDArray[np.bool_]:
    """Scores are against the user's own answers, wherever there are any."""
    own = ~records.unanswered if needs.may_lack_answers else np.ones(len(records), bool)
    return own | (needs.rewarded or not own.any())


def _with_blank_answers(records: Records, store: Store) -> Records:
    """What the assistant said earlier in such a chat is part of the prompt."""

    def change(record: Record) -> Record:
        if not lacks_answer(record):
            return record
        turns = [x | {"weight": 0} if x["role"] == "assistant" else x for x in record["messages"]]
        return record | {"messages": [*turns, NO_ANSWER]}

    return rewritten(records, change, NO_ANSWER, store) if records.unanswered.any() else records


def _scorable(records: Records, name: str) -> Records:
    if (blank := records.unanswered).all():
        raise DataError(f"{records.name} has no answers to score by. Give it as data.unlabelled.")
    if blank.any():
        console.warn(
            f"{counted(int(blank.sum()), f'{name} row')} left out of the score, for lack of an "
            f"answer (first: {next(records.where(blank).stream())[1]})."
        )
    return records.where(~blank)


def _answered(parts: Parts, needs: Needs, store: Store) -> Rows:
    if not needs.answer:
        return {
            name: _scorable(x, name) if needs.unanswered and name != TRAINING else x
            for name, x in parts.rows.items()
        }
    answered = {}
    for name, records in parts.rows.items():
        lacking = records.unanswered
        replacing = name == TRAINING and needs.replies_alone and not lacking.any()
        if not (replacing or (lacking.any() if name == TRAINING else lacking.all())):
            answered[name] = records.where(~lacking)
            continue
        answered[name] = needs.answer(records, replacing)
        if parts.has_labels:
            answered[name] = labels.without_invented(answered[name], _own(parts.rows, needs), store)
        if name != TRAINING:
            console.say(f"The {name} rows have no answers, so scores are against the teacher's.")
    return answered


def _say_how_read(parts: Rows) -> None:
    for records in {records.entry.key: records for records in parts.values()}.values():
        duplicates = len(records.marks) - len(np.unique(records.marks[:, 0]))
        for line in reading_lines(records.name, records.counts, duplicates):
            console.say(line)
