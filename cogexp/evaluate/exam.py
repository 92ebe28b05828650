"""The one driver: a file's replies, through the store, and then their scores."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from cogexp.errors import ScorerError
from cogexp.evaluate.estimates import over_examples, over_tokens, perplexity
from cogexp.evaluate.marking import mark, scores_of
from cogexp.evaluate.measure import Measured, Work, measure
from cogexp.evaluate.predictions import Sums
from cogexp.evaluate.scorers import Scorer
from cogexp.evaluate.workload import Answered, Workload
from cogexp.files import read_json, write_json
from cogexp.llama.files import GgufFile
from cogexp.llama.jobs import Job
from cogexp.llama.runtime import Runtime, Sampling, llama_backends, llama_version
from cogexp.llama.weights import weigh
from cogexp.results import ExampleResult, QuantResult, TextScore, finite
from cogexp.store import Entry, Store, content_hash, fingerprint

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
