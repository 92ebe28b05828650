"""The parts of the data under one tokenizer, whose template is made to suit them all."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from typing import Any

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.console import counted
from cogexp.core.errors import DataError
from cogexp.core.store import Store
from cogexp.data.examples import HELD_OUT, TEST, TRAINING, Record, Split
from cogexp.data.records.reading import warn_of
from cogexp.data.records.shapes import system_of
from cogexp.data.records.stage import Records
from cogexp.data.tokens.masking import has_thoughts
from cogexp.data.tokens.stage import TokenCounts, tokenize
from cogexp.runtime.chat.amend import amend_template

_SHORTEN = "Shorten the rows, as by listing fewer tools, or choose a model with a longer context."


def tokenize_parts(
    parts: Mapping[str, Records],
    cfg: DataConfig,
    tokenizer: Any,
    store: Store,
    context: int | None = None,
    pairs: bool = False,
) -> tuple[Any, dict[str, Split]]:
    """Also a copy of the tokenizer, whose template is replaced where it would lose some data."""
    if not all(records.counts.is_text for records in parts.values()):
        tokenizer = _suited(tokenizer, parts, cfg)
    splits, counts = {}, {}
    for name, records in parts.items():
        splits[name], counts[name] = tokenize(records, name, cfg, tokenizer, store, context, pairs)
    for name, records in parts.items():
        is_still_scored = name in (HELD_OUT, TEST) and counts[name].needed_length
        if not counts[name].examples and not is_still_scored:
            raise _nothing_left(records, name, counts, cfg, context)
    _say_tokens(parts, counts, cfg, context)
    return tokenizer, splits


def _suited(tokenizer: Any, parts: Mapping[str, Records], cfg: DataConfig) -> Any:
    """What all training rows share is the default, as the model would fail without it."""
    features = {name for records in parts.values() for name in _features(records)}
    system, tools = cfg.system, None
    if training := parts.get(TRAINING):
        if not system and (system := shared(training, lambda x: system_of(x["messages"]))):
            console.say("All training rows have one system prompt: it becomes the model's default.")
        if tools := shared(training, lambda x: x.get("tools")):
            console.say("All training rows list the same tools: they become the model's default.")
    suited = copy(tokenizer)
    for change in amend_template(
        suited, {*features, "training"}, cfg.template_kwargs, system, tools
    ):
        console.say(change)
    return suited


def _features(records: Records) -> Iterator[str]:
    yield from records.counts.features
    for record, _ in records.stream():
        for turn in (*record.get("messages", ()), *record.get("rejected", ())):
            if turn["role"] == "assistant" and turn.get("weight") != 0:
                if has_thoughts(turn):
                    yield "thoughts"
                if "tool_calls" in turn and (turn["content"].strip() or has_thoughts(turn)):
                    yield "remarks"


def shared(records: Records, part_of: Callable[[Record], Any]) -> Any:
    values = ("messages" in record and part_of(record) for record, _ in records.stream())
    first = next(values, None)
    return first if first and all(value == first for value in values) else None


def _nothing_left(
    records: Records,
    part: str,
    every: Mapping[str, TokenCounts],
    cfg: DataConfig,
    context: int | None,
) -> DataError:
    counts = every[part]
    if counts.needed_length and context and counts.shortest > context:
        return DataError(
            f"{records.name}: the shortest {part} row has {counts.shortest:,} tokens, and the "
            f"model takes at most {context:,}. {_SHORTEN}"
        )
    if counts.needed_length:
        return DataError(
            f"{records.name}: no {part} row fits in {_limit(cfg, context)}, so no answer is left. "
            + _longer(every, cfg, context)
        )
    if counts.tied.count:
        return DataError(f"{records.name}: in every {part} row, the two answers are the same.")
    if counts.refused.count:
        return DataError(f"{records.name}: every {part} row is bad. {counts.refused.first}.")
    return DataError(f"{records.name}: the {part} text is too short to predict anything from.")


def _is_users_limit(cfg: DataConfig, context: int | None) -> bool:
    return cfg.max_length is not None and (not context or cfg.max_length < context)


def _limit(cfg: DataConfig, context: int | None) -> str:
    if _is_users_limit(cfg, context):
        return f"data.max_length={cfg.max_length}"
    return f"the {context:,} tokens that the model takes"


def _longer(counts: Mapping[str, TokenCounts], cfg: DataConfig, context: int | None) -> str:
    """Advice that holds for every part at once, and that the model can follow."""
    needed = max(each.needed_length for each in counts.values())
    if not context or needed <= context:
        roomy = -(-needed // 128) * 128
        return f"Pass data.max_length={min(roomy, context or roomy)} to hold the longest."
    most = f" Pass data.max_length={context} to keep all that the model takes."
    return f"The longest has {needed:,} tokens.{most * _is_users_limit(cfg, context)} {_SHORTEN}"


def _say_tokens(
    parts: Mapping[str, Records],
    counts: Mapping[str, TokenCounts],
    cfg: DataConfig,
    context: int | None,
) -> None:
    rows = [
        [
            f"  {name}",
            *(f"{number:,}" for number in (len(parts[name]), each.examples, each.tokens)),
            f"{each.trained / max(each.tokens, 1):.0%}",
            *(f"{number:,}" for number in (each.max_tokens, each.truncated.count)),
            f"{each.dropped.count:,}",
        ]
        for name, each in counts.items()
    ]
    header = ["", "rows", "examples", "tokens", "trained", "longest", "truncated", "dropped"]
    console.say(console.table(header, rows))
    for name, each in counts.items():
        warn_of(each.tied, name, "left out, as the chosen and the rejected answer are the same")
        warn_of(each.refused, name, "skipped as bad")
        for tally, what in (
            (each.thoughtless, "without thoughts, as thinking is turned off"),
            (each.special, "with a special token's text, which stays text"),
        ):
            if tally.count:
                console.say(
                    f"  {counted(tally.count, f'{name} row')} {what} (first: {tally.first})."
                )
        if each.needed_length:
            fate = "still asked, but in no loss" if name in (HELD_OUT, TEST) else "left out"
            rows_lost = each.dropped.count + each.truncated.count
            console.warn(
                f"In {counted(rows_lost, f'{name} row')}, answers that do not end within "
                f"{_limit(cfg, context)} are {fate} "
                f"(first: {each.dropped.first or each.truncated.first}). "
                + _longer(counts, cfg, context)
            )
