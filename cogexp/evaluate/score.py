"""Scoring a file on a set of rows: its replies, through the store, and then their scores."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path

from cogexp.core import console
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ScorerError
from cogexp.core.files import read_json, write_json
from cogexp.core.metrics import PREFERENCE
from cogexp.core.results import OFF_TOPIC, ExampleResult, QuantResult, TextScore, finite
from cogexp.core.store import Entry, Store, content_hash, fingerprint
from cogexp.evaluate.cases import Case
from cogexp.evaluate.estimates import Sums, over_examples, over_tokens, perplexity
from cogexp.evaluate.marking import field_scores, mark, scores_of
from cogexp.evaluate.measure import TEXT_CONTEXT, Measured, Speed, Work, measure
from cogexp.evaluate.questions import Answered, Asking, Question, pose_for_file
from cogexp.evaluate.rows import Row
from cogexp.evaluate.scorers import Scorer
from cogexp.evaluate.task import Task
from cogexp.runtime.llama.files import (
    GgufFile,
    fallback_reply,
    prompting_key,
    trained_context,
    weigh,
)
from cogexp.runtime.llama.jobs import Job, Reply, Runtime, Sampling, llama_backends, llama_version

VERSION = 3
_REPLIES_FILE = "replies.json"

Posed = list[tuple[Row, Question | None]]


@dataclass(frozen=True)
class Paper:
    """All that a file is scored on, and how."""

    rows: Sequence[Row]
    task: Task
    scorers: Sequence[Scorer]
    cfg: ScoringConfig
    store: Store
    text: Path | None = None
    max_chunks: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    context: int | None = None  # the length of a chunk of text, and the most tokens in a case
    thinking: bool = True  # False asks a template to leave it out
    _posed: dict[tuple[str, int, str | None], list[Question]] = field(default_factory=dict)

    def with_rows(self, rows: Sequence[Row]) -> "Paper":
        return replace(self, rows=rows, _posed={})

    def for_file(self, file: GgufFile) -> Posed:
        """Each row, with its case as this file is asked it."""
        context = self.context or trained_context(file.path)
        fallback = fallback_reply(file.path)
        rows = [row for row in self.rows if fallback is not None or row.line.split != OFF_TOPIC]
        cases = [row.case for row in rows if row.case]
        waiting, posed = iter(self._questions(file, cases, context, fallback)), []
        for row in rows:
            # Past its trained length, a model with learned positions would abort.
            if any(job.given > context for job in (*row.scored, *row.rejected)):
                row = replace(row, scored=(), rejected=())
            posed.append((row, next(waiting) if row.case else None))
        return posed

    def _questions(
        self, file: GgufFile, cases: Sequence[Case], context: int, fallback: str | None
    ) -> list[Question]:
        """Files that get the same prompts share the work."""
        cfg = self.cfg
        if not cases:
            return []
        if (key := (prompting_key(file.path), context, fallback)) not in self._posed:
            grammar = next(filter(None, (x.grammar() for x in self.scorers if cfg.grammar)), None)
            judges_calls = "tool_calls" in self.task.scorers(cfg)
            how = cfg.max_reply_tokens, cfg.grammar, grammar, self.thinking, judges_calls, fallback
            questions, changes = pose_for_file(file.path, cases, Asking(context, self.task, *how))
            for change in changes:
                console.warn(f"To score {file.path.name}, but not to serve it: {change}")
            if cfg.grammar and not any(question.grammar for question in questions):
                console.warn("A grammar holds only labels, JSON and tool calls in JSON.")
            self._posed[key] = questions
        return self._posed[key]


@dataclass
class Outcome:
    result: QuantResult
    answered: list[Answered] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    scorer_error: ScorerError | None = None  # the lines then hold the replies, but not all scores

    @property
    def lines(self) -> list[ExampleResult]:
        return [item.line for item in self.answered]


def score(
    file: GgufFile, paper: Paper, reference: GgufFile | None = None, label: str | None = None
) -> Outcome:
    """`reference` is what its predictions are compared with, and may be the file itself.

    `label` names the file to the user, where its level would not tell it from another.
    """
    label, kept = label or file.level, reference is not None and reference.key == file.key
    against: Entry | bool = kept
    if reference and not kept:
        against = _replies(
            reference, paper, _jobs(paper.for_file(reference)), True, reference.level
        )
    posed = paper.for_file(file)
    measured = _read(_replies(file, paper, _jobs(posed), against, label))
    questions, held = [question for _, question in posed if question], []
    if jobs := [job for question in questions if (job := question.job(held=True))]:
        alone = replace(paper, text=None)
        held = _read(_replies(file, alone, jobs, False, f"{label} under a grammar")).replies
    ended, under_grammar = zip(measured.sums, measured.replies, strict=True), iter(held)
    answered, sums = [], []
    for row, question in posed:
        item, own = _answered(row, question, ended, under_grammar)
        item.line.level, item.line.method = file.level, file.method
        answered.append(item)
        sums.append(own)
    result = _figures(file, measured.speed, sums, measured.text)
    result.failures = _count_unasked(questions, label)
    outcome = Outcome(result, answered, questions)
    try:
        result.failures |= mark(answered, paper.scorers, label, fallback_reply(file.path))
    except ScorerError as error:
        outcome.scorer_error = error
    result.scores = scores_of(outcome.lines, paper.scorers)
    result.fields = field_scores(outcome.lines)
    return outcome


def _jobs(posed: Posed) -> list[Job]:
    return [job for row, question in posed for job in (*_own_jobs(row, question), *row.rejected)]


def _own_jobs(row: Row, question: Question | None) -> list[Job]:
    """The reply comes from the last. It shares a pass with the loss if its prompt starts that."""
    jobs, asked = list(row.scored), question.job() if question else None
    if asked and jobs:
        last, length = jobs[-1], len(asked.ids)
        if last.scored[-1] >= length and last.ids[:length] == asked.ids:
            return [*jobs[:-1], replace(asked, ids=last.ids, scored=last.scored)]
    return [*jobs, asked] if asked else jobs


def _answered(
    row: Row, question: Question | None, ended: Iterator[tuple[Sums, Reply]], held: Iterator[Reply]
) -> tuple[Answered, Sums]:
    """Takes the outcomes of the row's jobs from `ended` and `held`."""
    jobs, line = _own_jobs(row, question), replace(row.line, scores=dict(row.line.scores))
    own = list(islice(ended, len(jobs)))
    sums = Sums.of_all([each for each, _ in own])
    worse = Sums.of_all([each for each, _ in islice(ended, len(row.rejected))])
    reply = own[-1][1] if jobs and jobs[-1].prompt_length else None
    line.reply, line.tokens = reply.text if reply else None, sums.loss.count
    line.confidence = reply.probability if reply and reply.stop != "invalid" else None
    line.loss, line.kld, line.top1_agreement = (
        over_tokens(each)[0] for each in (sums.loss, sums.kld, sums.agreement)
    )
    if row.rejected:
        line.scores[PREFERENCE] = float(sums.loss.total < worse.loss.total)
    item = Answered(line)
    if question:
        line.prompt, line.expected = question.case.messages[-1]["content"], question.expected
        item.free = question.attempt(reply)
        line.ended = item.free.ended
    if question and question.grammar:
        reply = next(held) if question.job(held=True) else None
        line.grammar_reply, item.held = reply.text if reply else None, question.attempt(reply)
    return item, sums


def _count_unasked(questions: Sequence[Question], label: str) -> dict[str, int]:
    counts = Counter(question.prompt.cause for question in questions if question.prompt.cause)
    for cause, count in counts.items():
        first = next(question for question in questions if question.prompt.cause == cause)
        console.warn(
            f"{count:,} of {len(questions):,} rows cannot be asked of {label}, and count as wrong "
            f"(first: {first.case.source or f'case {first.case.id}'}: {first.prompt.trouble})."
        )
    return dict(counts)


def _replies(
    file: GgufFile, paper: Paper, jobs: Sequence[Job], reference: Entry | bool, label: str
) -> Entry:
    """`reference` holds the predictions to compare with. True keeps the file's own as such."""
    cfg, text, chunks = paper.cfg, paper.text, paper.max_chunks
    context = paper.context or min(TEXT_CONTEXT, trained_context(file.path))
    runtime = Runtime(cfg.threads, context, gpu_layers=cfg.gpu_layers)

    def make(folder: Path) -> None:
        kept = reference.path if isinstance(reference, Entry) else folder if reference else None
        work = Work(file.path, runtime, jobs, paper.sampling, text, chunks, kept, reference is True)
        measured = measure(work, label)
        measured.replies = [replace(reply, tokens=[]) for reply in measured.replies]
        write_json(folder / _REPLIES_FILE, finite(asdict(measured)))

    inputs = {
        "version": VERSION,
        "llama": llama_version(),
        "file": file.key,
        "reference": reference.key if isinstance(reference, Entry) else reference,
        "jobs": fingerprint([vars(job) for job in jobs]),
        "sampling": paper.sampling,
        "text": text and [content_hash(text), chunks, context],
        # A GPU rounds differently, and is far faster.
        "gpu_layers": [runtime.gpu_layers, llama_backends()],
    }
    return paper.store.get("replies", inputs, make, f"the replies of {label}")


def _read(entry: Entry) -> Measured:
    return Measured.from_json(read_json(entry.path / _REPLIES_FILE))


def _figures(file: GgufFile, speed: Speed, rows: Sequence[Sums], text: Sums | None) -> QuantResult:
    weights = weigh(file.path)
    result = QuantResult(
        level=file.level,
        method=file.method,
        bytes=weights.bytes,
        bits_per_weight=weights.bits_per_weight,
        fallback_tensors=weights.fallback_tensors,
        text=_text_score(text) if text else None,
        **asdict(speed),
    )
    if examples := [sums for sums in rows if sums.loss.count]:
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
