"""The stage that scores a run's files in llama.cpp."""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from cogexp import console
from cogexp.chat.amend import amend_template
from cogexp.chat.renderer import added_bos
from cogexp.config.scoring import ScoringConfig
from cogexp.data.examples import Split, sample_indices
from cogexp.errors import ConfigError, DataError
from cogexp.evaluate.cases import Case
from cogexp.evaluate.held_out import add_held_out
from cogexp.evaluate.measure import TEXT_CONTEXT, Work, measure, trained_context
from cogexp.evaluate.questions import UNREADABLE_FORMAT, Asking, Question, pose
from cogexp.evaluate.sheet import Sheet, summarize
from cogexp.evaluate.suites import features_of, load_suite
from cogexp.evaluate.text import check_text, chunks
from cogexp.files import read_json, write_json
from cogexp.llama.files import GgufFile
from cogexp.llama.runtime import Runtime, llama_backends, llama_version
from cogexp.llama.weights import weigh
from cogexp.results import (
    ExampleResult,
    QuantResult,
    finite,
    from_json,
    read_examples,
    write_examples,
)
from cogexp.store import Entry, Store, content_hash, fingerprint

VERSION = 1
_SCORES_FILE = "scores.json"


def check_scoring(cfg: ScoringConfig) -> None:
    """Find before training what would stop the scoring after it."""
    if cfg.mcp and not cfg.tools:
        raise ConfigError("gguf_eval.mcp only lists tools. Name the cases in gguf_eval.tools.")
    if cfg.text:
        check_text(Path(cfg.text).expanduser())
    if cfg.tools:
        load_suite(cfg.tools, cfg.mcp, cfg.max_examples).warn_of_unlisted_tools("gguf_eval.mcp")


def check_text_length(cfg: ScoringConfig, tokenizer: Any, context: int | None) -> None:
    length = min(TEXT_CONTEXT, context or TEXT_CONTEXT)
    tokenize = partial(tokenizer.encode, add_special_tokens=False)
    path = Path(str(cfg.text)).expanduser()
    if next(chunks(path, tokenize, length, added_bos(tokenizer)), None) is None:
        raise DataError(
            f"gguf_eval.text={cfg.text} is shorter than one chunk of {length} tokens. "
            "Give a longer text."
        )


def scoring_key(held_out: Split, cfg: ScoringConfig) -> str:
    """Runs that share this key were asked the same questions, so their scores can be ranked."""
    suite = load_suite(cfg.tools, cfg.mcp, cfg.max_examples).cases if cfg.tools else None
    sample = sample_indices(len(held_out.examples), cfg.max_examples)
    return fingerprint([held_out.records_key, sample, suite and _identity(suite)])


def score(
    file: GgufFile,
    reference: GgufFile,
    held_out: Split,
    tokenizer: Any,
    template_kwargs: Mapping[str, Any],
    cfg: ScoringConfig,
    store: Store,
    label: str | None = None,
) -> tuple[QuantResult, list[ExampleResult]]:
    """Score a file, and compare its predictions with those of `reference`, which may be itself.

    `label` names the file to the user, where its level would not tell it from another.
    """
    exam = _Exam(held_out, tokenizer, template_kwargs, cfg, trained_context(reference.path))
    if file.key == reference.key:
        entry = exam.scores(file, None, store, label or file.level)
    else:
        kept = exam.scores(reference, None, store, reference.level)
        entry = exam.scores(file, kept, store, label or file.level)
    result = from_json(QuantResult, read_json(entry.path / _SCORES_FILE))
    lines = [replace(x, level=file.level, method=file.method) for x in read_examples(entry.path)]
    return replace(result, level=file.level, method=file.method), lines


@dataclass
class _Exam:
    held_out: Split
    tokenizer: Any
    template_kwargs: Mapping[str, Any]
    cfg: ScoringConfig
    context: int

    @cached_property
    def suite(self) -> list[Case]:
        cfg = self.cfg
        return load_suite(cfg.tools, cfg.mcp, cfg.max_examples).cases if cfg.tools else []

    @cached_property
    def text(self) -> Path | None:
        return Path(self.cfg.text).expanduser() if self.cfg.text else None

    @cached_property
    def inputs(self) -> dict[str, Any]:
        cfg = self.cfg
        return {
            "version": VERSION,
            "llama": llama_version(),
            "held_out": [self.held_out.key, self.held_out.records_key],
            "max_examples": cfg.max_examples,
            "template": fingerprint([self.tokenizer.chat_template, dict(self.template_kwargs)]),
            "text": self.text and [content_hash(self.text), cfg.text_chunks],
            "tools": _identity(self.suite),
            "grammar": cfg.grammar,
            "max_reply_tokens": cfg.max_reply_tokens,
            # A GPU rounds differently, and is far faster.
            "gpu_layers": [cfg.gpu_layers, llama_backends()],
        }

    def scores(self, file: GgufFile, reference: Entry | None, store: Store, label: str) -> Entry:
        def make(folder: Path) -> None:
            sheet = self._sheet(announce=reference is None)
            work = Work(
                file.path,
                Runtime(
                    self.cfg.threads,
                    context=min(TEXT_CONTEXT, self.context),
                    gpu_layers=self.cfg.gpu_layers,
                ),
                sheet.jobs,
                text=self.text,
                max_chunks=self.cfg.text_chunks,
                predictions=reference.path if reference else folder,
                is_reference=reference is None,
            )
            measured = measure(work, label)
            lines = sheet.lines(measured)
            result = summarize(weigh(file.path), measured, lines)
            write_json(folder / _SCORES_FILE, finite(asdict(result)))
            write_examples(folder, lines)

        inputs = {**self.inputs, "file": file.key, "reference": reference and reference.key}
        return store.get("scores", inputs, make, f"the scores of {label}")

    def _sheet(self, announce: bool) -> Sheet:
        cfg, sheet = self.cfg, Sheet()
        asking = Asking(self.context, cfg.grammar, cfg.max_reply_tokens)

        def posed(cases: Sequence[Case]) -> list[Question]:
            return pose(cases, self.tokenizer, self.template_kwargs, asking)

        indices = sample_indices(len(self.held_out.examples), cfg.max_examples)
        asked = add_held_out(sheet, self.held_out, indices, self.tokenizer, posed, not self.suite)
        for question in self._suite_questions(asking, announce):
            sheet.add(ExampleResult("", f"tools:{question.case.id}"), question=question)
            asked.append(question)
        if announce and any(x.format is None and x.case.expected is not None for x in asked):
            console.warn(UNREADABLE_FORMAT)
        return sheet

    def _suite_questions(self, asking: Asking, announce: bool) -> list[Question]:
        """The suite may need more of the template than the training data did."""
        if not self.suite:
            return []
        tokenizer = copy(self.tokenizer)
        changes = amend_template(tokenizer, features_of(self.suite), self.template_kwargs)
        if announce:
            console.say(f"Judging {len(self.suite):,} cases of gguf_eval.tools, and no others.")
        if announce and changes:
            console.warn(f"For gguf_eval.tools only: {' '.join(changes)}")
        return pose(self.suite, tokenizer, self.template_kwargs, asking)


def _identity(cases: list[Case]) -> str:
    """Where the file lies changes no score. The order of a schema's keys changes the prompt."""
    return fingerprint(json.dumps([asdict(replace(case, source="")) for case in cases]))
