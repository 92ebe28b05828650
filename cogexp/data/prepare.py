"""From the data config to tokenized training, held-out and test parts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cogexp import console
from cogexp.chat.amend import amend_template
from cogexp.config.data import DataConfig
from cogexp.data import bundled
from cogexp.data.examples import Data, Split
from cogexp.data.held_out import choose_held_out
from cogexp.data.records import Records, read_records
from cogexp.data.rows import Request, whole_request
from cogexp.data.shapes import system_of
from cogexp.data.summary import counted, reading_lines, warn_of
from cogexp.data.tokens import TokenCounts, no_split, tokenize
from cogexp.errors import DataError
from cogexp.store import Store

TRAINING, HELD_OUT, TEST = "training", "held-out", "test"
_ROWS_TO_CHOOSE_BY, _MOST_SPARED = 100, 0.2
_SHORTEN = "Shorten the rows, as by listing fewer tools, or choose a model with a longer context."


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

    Where the tokenizer's chat template is missing or would lose some of the data, it is replaced
    in place, so that saving the tokenizer saves the template that training used. `context` is the
    most tokens that the model takes.
    """
    needs = needs or Needs()
    parts = _read_parts(cfg, store, needs)
    _say_how_read(parts)
    if needs.pairs and parts[TRAINING].counts.is_text:
        raise DataError(f"{cfg.path} is plain text. objective=dpo needs prompt, chosen, rejected.")
    if needs.answer and not parts[TRAINING].counts.is_text:
        parts = _answered(parts, needs.answer, needs.replies_alone)
    if cfg.system and parts[TRAINING].counts.is_text:
        raise DataError(f"{cfg.path} is plain text, which has no system turn. Remove data.system.")
    splits = _tokenize_parts(parts, cfg, tokenizer, store, context, needs.pairs)
    for name in (HELD_OUT, TEST):
        if name in parts:
            _say_overlap(parts[name], name, parts[TRAINING])
    if HELD_OUT not in parts and cfg.eval_fraction:
        console.warn("There are too few different rows to hold any out. Set data.eval_path.")
    return Data(splits[TRAINING], splits.get(HELD_OUT) or no_split(), splits.get(TEST))


def prepare_file(
    path: str, cfg: DataConfig, tokenizer: Any, store: Store, part: str = "calibration"
) -> Split:
    """The whole of another path, such as calibration data. `part` names it to the user."""
    parts = {part: read_records(path, whole_request(path, cfg), store)}
    _say_how_read(parts)
    return _tokenize_parts(parts, cfg, tokenizer, store)[part]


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


def _tokenize_parts(
    parts: Mapping[str, Records],
    cfg: DataConfig,
    tokenizer: Any,
    store: Store,
    context: int | None = None,
    pairs: bool = False,
) -> dict[str, Split]:
    if not all(records.counts.is_text for records in parts.values()):
        features = {name for records in parts.values() for name in records.counts.features}
        system = cfg.system
        if not system and TRAINING in parts and (system := _shared_system(parts[TRAINING])):
            console.say("All training rows have one system prompt: it becomes the model's default.")
        for change in amend_template(
            tokenizer, {*features, "training"}, cfg.template_kwargs, system
        ):
            console.say(change)
    splits, counts = {}, {}
    for name, records in parts.items():
        splits[name], counts[name] = tokenize(records, name, cfg, tokenizer, store, pairs)
        if context and counts[name].shortest_prompt >= context:
            raise DataError(
                f"{records.name}: the shortest {name} prompt has {counts[name].shortest_prompt:,} "
                f"tokens, and the model takes at most {context:,}. {_SHORTEN}"
            )
    for name, records in parts.items():
        if not counts[name].examples:
            raise _nothing_left(records, name, counts, cfg, context)
    _say_tokens(parts, counts, cfg, context)
    return splits


def _shared_system(records: Records) -> str | None:
    """The system prompt that opens every row. A model that never met another fails without it."""
    prompts = (system_of(x["messages"]) if "messages" in x else "" for x, _ in records.stream())
    first = next(prompts, "")
    return first if first and all(prompt == first for prompt in prompts) else None


def _nothing_left(
    records: Records,
    part: str,
    every: Mapping[str, TokenCounts],
    cfg: DataConfig,
    context: int | None,
) -> DataError:
    counts = every[part]
    if counts.needed_length:
        return DataError(
            f"{records.name}: in every {part} row, the prompt alone fills data.max_length="
            f"{cfg.max_length}, so no answer is left. {_longer(every, cfg, context)}"
        )
    if counts.tied.count:
        return DataError(f"{records.name}: in every {part} row, the two answers are the same.")
    if counts.refused.count:
        return DataError(f"{records.name}: every {part} row is bad. {counts.refused.first}.")
    return DataError(f"{records.name}: the {part} text is too short to predict anything from.")


def _longer(counts: Mapping[str, TokenCounts], cfg: DataConfig, context: int | None) -> str:
    """Advice that holds for every part at once, and that the model can follow."""
    needed = max(each.needed_length for each in counts.values())
    if not context or needed <= context:
        roomy = -(-needed // 128) * 128
        return f"Pass data.max_length={min(roomy, context or roomy)} to hold the longest."
    most = f" Pass data.max_length={context} to keep all that fits." * (cfg.max_length < context)
    return f"The longest has {needed:,} tokens, and the model takes {context:,}.{most} {_SHORTEN}"


def _say_how_read(parts: Mapping[str, Records]) -> None:
    for records in {records.entry.key: records for records in parts.values()}.values():
        duplicates = len(records.marks) - len(np.unique(records.marks[:, 0]))
        for line in reading_lines(records.name, records.counts, duplicates):
            console.say(line)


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
            f"{each.trained / each.tokens:.0%}",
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
        warn_of(each.incomplete, name, "with text or thinking that the chat template leaves out")
        warn_of(each.special, name, "with a special token's text, which is read as that token")
    if any(each.needed_length for each in counts.values()):
        worst = max(counts.values(), key=lambda each: each.needed_length)
        console.warn(
            f"At data.max_length={cfg.max_length}, long rows are truncated, or dropped if no "
            f"answer token is left (first: {worst.dropped.first or worst.truncated.first}). "
            + _longer(counts, cfg, context)
        )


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
