"""Scoring anyone's files, outside a run."""

import math
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import CogexpError, ConfigError, DataError
from cogexp.core.files import cache_folder
from cogexp.core.metrics import LOSS, measured
from cogexp.core.results import QuantResult
from cogexp.core.sequences import spooled
from cogexp.core.store import Store, fingerprint
from cogexp.data.examples import Record, sample_indices, survey
from cogexp.data.read.rows import whole_request
from cogexp.data.records.reading import Item, ReadCounts, read_whole
from cogexp.evaluate.cases import Case, cases_of, to_ask
from cogexp.evaluate.marking import field_scores, scores_of
from cogexp.evaluate.questions import Answered
from cogexp.evaluate.rows import Row, case_rows
from cogexp.evaluate.score import Outcome, Paper, score
from cogexp.evaluate.scorers import load_scorers
from cogexp.evaluate.task import Task, task_from
from cogexp.evaluate.tool_calls.suites import DESCRIBED
from cogexp.runtime.llama.files import GgufFile, fallback_reply, trained_context, weigh
from cogexp.runtime.llama.header import check_metadata, read_shards, shard_paths
from cogexp.runtime.llama.jobs import Sampling

_SAME_AS_ABOVE = (LOSS.key, "text.perplexity", "text.kld")
_PORTION = 2500  # rows that are in memory with their prompts and tokens


@dataclass(frozen=True)
class Settings:
    text: Path | None = None
    max_chunks: int | None = None
    cases: Sequence[Case] = ()
    off_topic: Sequence[Row] = ()
    task: Task = field(default_factory=lambda: Task("tool_calls", has_calls=True))
    scoring: ScoringConfig = field(default_factory=ScoringConfig)
    sampling: Sampling = field(default_factory=Sampling)
    context: int | None = None


def read_cases(
    cfg: DataConfig, limit: int | None, own_columns: bool = True, own_split: bool = False
) -> tuple[Task, Sequence[Case]]:
    """What a data file asks, from all its rows or a sample of them."""
    request, counts = whole_request(cfg.path, cfg), ReadCounts()
    request.may_have_other_columns = not own_columns
    if not own_split:  # of a path with several parts, never the training rows
        request.split = "test"
    digests = array("Q")

    def noted(item: Item) -> tuple[Record, str]:
        digests.append(item.answer_digest())
        return item.record, item.source

    rows = spooled(map(noted, read_whole(request, counts)))
    if counts.is_text:
        raise DataError(f"{cfg.path} is plain text, which has no answers. Give it as --text.")
    answers = np.array(digests, np.uint64)
    weights = survey(answers)
    surveyed = [rows[at][0] for at in weights]
    sample = sample_indices(len(rows), limit or len(rows), answers, counts.labelled)
    task = task_from(surveyed, counts.labelled, list(weights.values()))
    return task, spooled(_cases(rows, sample, surveyed if task.has_calls else ()))


def _cases(
    rows: Sequence[tuple[Record, str]], sample: Sequence[int], surveyed: Sequence[Record]
) -> Iterator[Case]:
    """The `surveyed` rows tell each portion which tools go with which system prompt."""
    for start in range(0, len(sample), _PORTION):
        portion = {at: rows[at] for at in sample[start : start + _PORTION]}
        chats = cases_of([*(record for record, _ in portion.values()), *surveyed], DESCRIBED)
        for (at, (_, source)), chat in zip(portion.items(), chats, strict=False):
            yield from (replace(x, id=f"{at + 1}.{x.id}", source=source) for x in to_ask(chat))


def score_files(files: Sequence[Path], reference: Path | None, settings: Settings) -> list[Outcome]:
    """A given reference comes first. Without one, it is the file with the most bits a weight."""
    paths = _models([reference, *files] if reference else files)
    for path in paths:
        _check(path, settings)
    chosen = paths[0] if reference else max(paths, key=lambda path: weigh(path).bits_per_weight)
    # Unasked, only files of one shape are compared: the divergence ranks no different models.
    compared = {path for path in paths if reference or _shapes(path) == _shapes(chosen)}
    if not settings.text or len(compared) < 2:
        compared = set()
    else:
        console.say(f"KL divergence and top-token agreement are measured against {chosen}.")
    outcomes: dict[Path, Outcome] = {}
    with tempfile.TemporaryDirectory(prefix="cogexp-") as folder:
        paper = _paper(settings, Store(Path(folder), quiet=True))
        for path in sorted(paths, key=lambda path: path != chosen):
            file = _as_file(path)
            try:
                check_metadata(path)
                outcome = _in_portions(
                    file, paper, _as_file(chosen) if path in compared else None, settings
                )
                outcomes[path] = _with_text_figures(outcome)
                outcome.result.error = str(outcome.scorer_error) if outcome.scorer_error else None
            except CogexpError as error:  # the other files' scores are still worth having
                failed = QuantResult(level=file.level, bytes=weigh(path).bytes, error=str(error))
                outcomes[path], compared = Outcome(failed), compared if path != chosen else set()
            result = outcomes[path].result
            result.path = str(path)
            if result.error:
                console.fail(result.error)
            if path in compared and result.text and result.text.top1_agreement is None:
                console.warn(f"{path} has other tokens than the reference, so it is not compared.")
    return [outcomes[path] for path in paths]


def _in_portions(
    file: GgufFile, paper: Paper, reference: GgufFile | None, settings: Settings
) -> Outcome:
    """Of each row, only its line stays in memory."""
    rows = chain((case_rows([case])[0] for case in settings.cases), settings.off_topic)
    # A grammar is made for all rows together, so that it tells nothing of any one's answer.
    size, name = None if settings.scoring.grammar else _PORTION, file.path.name
    whole = score(file, paper.with_rows(list(islice(rows, size))), reference, name)
    whole = Outcome(whole.result, list(map(Answered, whole.lines)), [], whole.scorer_error)
    result, paper = whole.result, replace(paper, text=None)
    while not whole.scorer_error and (portion := list(islice(rows, size))):
        label = f"{name} from row {len(whole.answered) + 1:,}"
        more = score(file, paper.with_rows(portion), None, label)
        whole.answered += map(Answered, more.lines)
        whole.scorer_error = more.scorer_error
        result.failures = dict(Counter(result.failures) + Counter(more.result.failures))
        del more
    result.scores, result.fields = scores_of(whole.lines, paper.scorers), field_scores(whole.lines)
    return whole


def _models(files: Sequence[Path]) -> list[Path]:
    """Each model once, by its first part, since a shell's * names all parts of a split file."""
    firsts: dict[Path, Path] = {}
    for file in files:
        first = shard_paths(file)[0]
        firsts.setdefault(first.resolve(), first)
    return list(firsts.values())


def _check(path: Path, settings: Settings) -> None:
    if settings.off_topic and fallback_reply(path) is None:
        console.warn(f"{path} has no fallback, so it is not asked the off-topic rows.")
    longest = trained_context(path)
    if settings.context and settings.context > longest:
        raise ConfigError(f"--context {settings.context} is beyond the {longest} tokens of {path}.")


def _shapes(path: Path) -> set[tuple[str, tuple[int, ...]]]:
    """Without the head, which one converter ties to the embeddings and another repeats."""
    tensors = [tensor for shard in read_shards(path) for tensor in shard.tensors]
    return {(item.name, item.shape) for item in tensors if item.name != "output.weight"}


def _as_file(path: Path) -> GgufFile:
    return GgufFile(path, fingerprint(str(path)), weigh(path).level)


def _paper(settings: Settings, store: Store) -> Paper:
    cfg, task = settings.scoring, settings.task
    return Paper(
        (),
        task,
        # A judge's grades were paid for, so they outlive the command.
        load_scorers(task, cfg, Store(cache_folder() / "store")) if settings.cases else [],
        cfg,
        store,
        settings.text,
        settings.max_chunks,
        settings.sampling,
        settings.context,
        # A reply's length is limited, unless the user has made room for thoughts.
        thinking=bool(cfg.max_reply_tokens),
    )


def _with_text_figures(outcome: Outcome) -> Outcome:
    """With no held-out examples, the text's figures are the file's."""
    result, text = outcome.result, outcome.result.text
    if text:
        outcome.result = result = replace(
            result, **{k: v for k, v in asdict(text).items() if k != "tokens"}
        )
    if text and text.perplexity:
        result.eval_loss = math.log(text.perplexity)
        result.eval_loss_stderr = (
            text.perplexity_stderr and text.perplexity_stderr / text.perplexity
        )
    return outcome


def side_by_side(results: Sequence[QuantResult]) -> str:
    names = [Path(result.path).name for result in results]
    if len(set(names)) < len(names):
        names = [result.path for result in results]
    results = [replace(x, fallback_tensors=x.fallback_tensors or None) for x in results]
    cells = {
        "level": [x.level for x in results],
        "status": ["failed" * bool(x.error) for x in results],
    }
    for metric in measured(results, detail=3):
        if metric.key not in _SAME_AS_ABOVE:
            cells[metric.title] = [metric.estimate(result) for result in results]
    if any(result.text for result in results):
        cells["perplexity"] = [
            "not a number" if result.text and result.perplexity is None else cell
            for result, cell in zip(
                results, cells.get("perplexity", [""] * len(results)), strict=True
            )
        ]
    cells["replies scored"] = [f"{x.rows:,}" if x.scores else "" for x in results]
    for cause in sorted({name for result in results for name in result.failures}):
        cells[f"failures: {cause}"] = [f"{x.failures.get(cause, 0):,}" for x in results]
    rows = [[name, *(cell or "-" for cell in row)] for name, row in cells.items() if any(row)]
    notes = ["± is one standard error."] if any(result.text for result in results) else []
    if any(result.scores for result in results):
        notes.append("Brackets hold 95% intervals.")
    return "\n".join([console.table(["", *names], rows), " ".join(notes)]).rstrip()
