"""Scoring a file on a set of rows: its replies, through the store, and then their scores."""

from collections.abc import Sequence
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from cogexp.core import console
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ScorerError
from cogexp.core.files import read_json, write_json
from cogexp.core.results import ExampleResult, QuantResult, TextScore, finite
from cogexp.core.store import Entry, Store, content_hash, fingerprint
from cogexp.data.examples import Split
from cogexp.evaluate.estimates import over_examples, over_tokens, perplexity
from cogexp.evaluate.marking import mark, scores_of
from cogexp.evaluate.measure import (
    TEXT_CONTEXT,
    Measured,
    Work,
    measure,
)
from cogexp.evaluate.predictions import Sums
from cogexp.evaluate.questions import UNREADABLE_FORMAT, Answered, Asking, Question, pose
from cogexp.evaluate.scorers import Scorer
from cogexp.evaluate.task import Task
from cogexp.evaluate.tool_calls.suites import features_of, load_suite
from cogexp.evaluate.workload import MOST_EXAMPLES, Workload, add_held_out, sample_of
from cogexp.runtime.chat.amend import amend_template
from cogexp.runtime.llama.files import GgufFile, trained_context, weigh
from cogexp.runtime.llama.jobs import Job, Runtime, Sampling, llama_backends, llama_version

VERSION = 2
_REPLIES_FILE = "replies.json"


@dataclass
class Outcome:
    result: QuantResult
    answered: list[Answered] = field(default_factory=list)
    scorer_error: ScorerError | None = None  # the lines then hold the replies, but not all scores

    @property
    def lines(self) -> list[ExampleResult]:
        return [item.line for item in self.answered]


@dataclass
class Exam:
    workload: Workload
    scorers: Sequence[Scorer]
    store: Store
    runtime: Runtime
    text: Path | None = None
    max_chunks: int | None = None
    sampling: Sampling = field(default_factory=Sampling)

    def replies(self, file: GgufFile, reference: Entry | bool, label: str) -> Entry:
        """`reference` holds the predictions to compare with. True keeps the file's own as such."""
        return self._stored(file, self.workload.jobs, self.text, reference, label)

    def take(self, file: GgufFile, reference: Entry | bool, label: str) -> Outcome:
        measured, held = _read(self.replies(file, reference, label)), []
        if jobs := self.workload.held_jobs:
            held = _read(self._stored(file, jobs, None, False, f"{label} under a grammar")).replies
        worse = self.workload.rejected_jobs
        sums = [each for at, each in enumerate(measured.sums) if at not in worse]
        result = _figures(file.path, replace(measured, sums=sums))
        result.level, result.method = file.level, file.method
        outcome = Outcome(result, self.workload.answered(measured, held))
        for line in outcome.lines:
            line.level, line.method = file.level, file.method
        try:
            result.failures = mark(outcome.answered, self.scorers, label)
        except ScorerError as error:
            outcome.scorer_error = error
        result.scores = scores_of(outcome.lines, self.scorers)
        result.fill_tool_fields()
        return outcome

    def _stored(
        self,
        file: GgufFile,
        jobs: Sequence[Job],
        text: Path | None,
        reference: Entry | bool,
        label: str,
    ) -> Entry:
        def make(folder: Path) -> None:
            kept = reference.path if isinstance(reference, Entry) else folder if reference else None
            work = Work(
                file.path,
                self.runtime,
                jobs,
                self.sampling,
                text,
                self.max_chunks,
                kept,
                reference is True,
            )
            measured = measure(work, label)
            measured.replies = [replace(reply, tokens=[]) for reply in measured.replies]
            write_json(folder / _REPLIES_FILE, finite(asdict(measured)))

        inputs = {
            "version": VERSION,
            "llama": llama_version(),
            "file": file.key,
            "reference": reference.key if isinstance(reference, Entry) else reference,
            "jobs": fingerprint([vars(job) for job in jobs]),
            "sampling": self.sampling,
            "text": text and [content_hash(text), self.max_chunks, self.runtime.context],
            # A GPU rounds differently, and is far faster.
            "gpu_layers": [self.runtime.gpu_layers, llama_backends()],
        }
        return self.store.get("replies", inputs, make, f"the replies of {label}")


def _read(entry: Entry) -> Measured:
    return Measured.from_json(read_json(entry.path / _REPLIES_FILE))


def _figures(path: Path, measured: Measured) -> QuantResult:
    weights = weigh(path)
    result = QuantResult(
        bytes=weights.bytes,
        bits_per_weight=weights.bits_per_weight,
        fallback_tensors=weights.fallback_tensors,
        text=_text_score(measured.text) if measured.text else None,
        **asdict(measured.speed),
    )
    if examples := [sums for sums in measured.sums if sums.loss.count]:
        result.examples = len(examples)
        loss = over_examples([sums.loss for sums in examples])
        result.eval_loss, result.eval_loss_stderr = loss
        result.perplexity, result.perplexity_stderr = perplexity(loss)
        kld, result.kld_stderr = over_examples([sums.kld for sums in examples])
        result.kld = _not_negative(kld)
        agreement = over_examples([sums.agreement for sums in examples])
        result.top1_agreement, result.top1_agreement_stderr = agreement
    return result


def _text_score(sums: Sums) -> TextScore:
    kld, kld_stderr = over_tokens(sums.kld)
    return TextScore(
        sums.loss.count,
        *perplexity(over_tokens(sums.loss)),
        _not_negative(kld),
        kld_stderr,
        *over_tokens(sums.agreement),
    )


def _not_negative(kld: float | None) -> float | None:
    """An estimate of a divergence near 0 can fall just below it."""
    return None if kld is None else max(kld, 0.0)


@dataclass
class Paper:
    """One set of examples, posed once for all files."""

    split: Split
    tokenizer: Any
    cfg: ScoringConfig
    task: Task
    scorers: Sequence[Scorer]
    store: Store

    def __post_init__(self) -> None:
        cfg, limit = self.cfg, self.cfg.max_examples or MOST_EXAMPLES
        self.suite = load_suite(cfg.tools, cfg.mcp, limit).cases if cfg.tools else []
        self.sample = sample_of(self.split, cfg.max_examples)
        self._exam: Exam | None = None

    @property
    def questions(self) -> list[Question]:
        return self._exam.workload.questions if self._exam else []

    def exam(self, reference: GgufFile) -> Exam:
        self._exam = self._exam or self._posed(trained_context(reference.path))
        return self._exam

    def _posed(self, context: int) -> Exam:
        cfg, workload = self.cfg, Workload()
        grammar = next(filter(None, (x.grammar() for x in self.scorers if cfg.grammar)), None)
        asking = Asking(context, self.task, cfg.max_reply_tokens, cfg.grammar, grammar)
        posed = partial(pose, tokenizer=self.tokenizer, asking=asking)
        add_held_out(workload, self.split, self.sample, self.tokenizer, posed, not self.suite)
        for question in self._suite_questions(asking):
            workload.add(ExampleResult("", f"tools:{question.case.id}"), question=question)
        if any(x.format is None and x.case.expected is not None for x in workload.questions):
            console.warn(UNREADABLE_FORMAT)
        if cfg.grammar and workload.questions and not workload.held_jobs:
            console.warn("gguf_eval.grammar holds only labels, JSON and tool calls in JSON.")
        runtime = Runtime(cfg.threads, min(TEXT_CONTEXT, context), gpu_layers=cfg.gpu_layers)
        text = Path(cfg.text).expanduser() if cfg.text else None
        return Exam(workload, self.scorers, self.store, runtime, text, cfg.text_chunks)

    def _suite_questions(self, asking: Asking) -> list[Question]:
        """The suite may need more of the template than the training data did."""
        if not self.suite:
            return []
        tokenizer = copy(self.tokenizer)
        changes = amend_template(tokenizer, features_of(self.suite))
        console.say(
            f"Judging the calls of {len(self.suite):,} cases of gguf_eval.tools, and no others."
        )
        if changes:
            console.warn(f"For gguf_eval.tools only: {' '.join(changes)}")
        return pose(self.suite, tokenizer, asking)


def score(file: GgufFile, paper: Paper, reference: GgufFile, label: str | None = None) -> Outcome:
    """`reference` is what its predictions are compared with, and may be the file itself.

    `label` names a file that does not ship, where its level would not tell it from another.
    """
    exam = paper.exam(reference)
    if label and file.key == reference.key:  # nothing is compared with it
        return replace(exam, text=None).take(file, False, label)
    kept = file.key == reference.key or exam.replies(reference, True, reference.level)
    return exam.take(file, kept, label or file.level)
