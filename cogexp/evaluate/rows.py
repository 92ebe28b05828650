"""The rows that files are scored on. Which they are, and their ids, follow from the data alone."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from cogexp.core.metrics import PREFERENCE
from cogexp.core.results import ExampleResult
from cogexp.core.store import fingerprint
from cogexp.data.examples import Example, Record, Split, is_answered, sample_indices
from cogexp.data.records.reading import Item
from cogexp.data.records.shapes import system_of
from cogexp.evaluate.cases import Case, cases_of, to_ask
from cogexp.evaluate.tool_calls.suites import DESCRIBED
from cogexp.runtime.llama.jobs import Job

FEWEST_EXAMPLES, MOST_EXAMPLES = 128, 1000
# What the default sample may hold. A reply is written a token at a time, so it counts threefold.
_CHARACTERS, _REPLY_COST = 200_000, 3
_TEXT_SAMPLES, _TEXT_PROMPT_TOKENS, _TEXT_REPLY_TOKENS = 16, 32, 48


@dataclass(frozen=True)
class Row:
    """One line of examples.jsonl: a turn to reply to, tokens whose loss is measured, or both."""

    line: ExampleResult  # with what is known before any file is asked
    case: Case | None = None
    scored: Sequence[Job] = ()
    rejected: Sequence[Job] = ()  # a worse answer to the same prompt


def case_rows(cases: Sequence[Case], prefix: str = "") -> list[Row]:
    return [Row(ExampleResult("", prefix + x.id, source=x.source), x) for x in cases]


def sample_of(split: Split, limit: int | None) -> list[int]:
    """Of chats: records, and without a limit as many as are quick to score. Of text: examples."""
    if split.answers is None:
        return sample_indices(len(split.examples), limit or FEWEST_EXAMPLES)

    def sample(size: int) -> list[int]:
        return sample_indices(len(split.records), size, split.answers, split.labelled)

    return sample(limit or _affordable([split.records[at] for at in sample(FEWEST_EXAMPLES)]))


def _affordable(some: Sequence[Record]) -> int:
    cost = sum(
        len(turn["content"] + str(turn.get("tool_calls", "")))
        * (_REPLY_COST if turn["role"] == "assistant" else 1)
        for record in some
        for turn in record["messages"]
        if turn["role"] != "system"
    )
    # What rows share is read once. The usual system prompt is a setting, and changes no sample.
    systems = [system_of(record["messages"]) for record in some]
    usual = {text for text, _ in Counter(systems).most_common(1)}
    shared = {
        str(["" if text in usual else text, record.get("tools", "")])
        for text, record in zip(systems, some, strict=True)
    }
    cost += sum(map(len, shared))
    return min(max(_CHARACTERS * len(some) // max(cost, 1), FEWEST_EXAMPLES), MOST_EXAMPLES)


def questions_key(split: Split, sample: list[int], suite: Sequence[Case] = ()) -> str:
    """The same wherever the same questions have the same answers, under any system prompt."""
    key = split.records_key
    if split.answers is not None and any(system_of(split.records[x]["messages"]) for x in sample):
        key = _key_without_system(split.records)
    # Where a suite's file lies changes no score. The order of a schema's keys changes the prompt.
    parts = [asdict(replace(case, source="")) for case in suite]
    cases = json.dumps([{k: v for k, v in part.items() if k != "record"} for part in parts])
    return fingerprint([key, sample, fingerprint(cases) if suite else None])


def _key_without_system(records: Sequence[Record]) -> str:
    """What `Split.records_key` is for the same chats, read from a file that has no such turns."""
    digests = np.empty(len(records), np.uint64)
    for at, record in enumerate(records):
        bare = record | {"messages": [x for x in record["messages"] if x["role"] != "system"]}
        text = json.dumps(bare, ensure_ascii=False)
        digests[at] = Item(bare, text.encode(), "", False, None).digest()
    return hashlib.sha256(digests.tobytes() + bytes(len(records))).hexdigest()[:20]


def chat_rows(split: Split, sample: list[int], with_calls: bool) -> list[Row]:
    """A row for each record, with its loss and its last turn. Other turns to ask get their own.

    A record that gave no example, as one beyond `data.max_length`, is asked like any other.
    """
    examples: dict[int, list[Example]] = defaultdict(list)
    for at in np.flatnonzero(np.isin(split.record_of, sample)).tolist():
        examples[split.record_of[at]].append(split.examples[at])
    has_pairs = any(example.rejected for example in split.examples[:1])
    records, rows = [split.records[at] for at in sample], []
    for at, record, chat in zip(sample, records, cases_of(records, DESCRIBED), strict=True):
        own, source = examples[at] if is_answered(record) else [], split.sources[at]
        cases = [
            replace(x, source=source) for x in to_ask(chat) if with_calls or x.expected is None
        ]
        line = ExampleResult("", str(at), source=source)
        if has_pairs and not own and not _is_tied(record):
            line.scores[PREFERENCE] = 0.0
        rejected = [_scoring(example.rejected) for example in own if example.rejected]
        rows.append(Row(line, cases.pop() if cases else None, list(map(_scoring, own)), rejected))
        rows += case_rows(cases, f"{at}.")
    return rows


def _is_tied(record: Record) -> bool:
    worse = record.get("rejected") or []
    return record["messages"][-len(worse) :] == worse


def text_rows(split: Split, sample: list[int], decode: Callable[[list[int]], str]) -> list[Row]:
    """The first few also get a sample reply, which goes on from their first tokens."""
    rows = []
    for number, at in enumerate(sample):
        example = split.examples[at]
        line, job = ExampleResult("", str(at), source=example.source), _scoring(example)
        if number < _TEXT_SAMPLES:
            ids, length = list(job.ids), min(_TEXT_PROMPT_TOKENS, len(job.ids) // 2)
            line.prompt = decode(ids[:length])
            line.expected = decode(ids[length : length + _TEXT_REPLY_TOKENS])
            job = replace(job, prompt_length=length, max_tokens=_TEXT_REPLY_TOKENS)
        rows.append(Row(line, scored=[job]))
    return rows


def _scoring(example: Example) -> Job:
    return Job(example.ids.tolist(), np.flatnonzero(example.trained).tolist())
