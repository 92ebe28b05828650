"""Scoring anyone's files, outside a run."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from cogexp import console
from cogexp.errors import CogexpError, ConfigError
from cogexp.evaluate.cases import Case
from cogexp.evaluate.estimates import over_tokens
from cogexp.evaluate.file_prompts import pose_for_file
from cogexp.evaluate.measure import TEXT_CONTEXT, Work, measure, trained_context
from cogexp.evaluate.questions import UNREADABLE_FORMAT, Asking
from cogexp.evaluate.sheet import Sheet, summarize
from cogexp.llama.header import HeaderError, read_shards, shard_paths
from cogexp.llama.metadata import impossible_values
from cogexp.llama.runtime import Runtime, Sampling
from cogexp.llama.weights import weigh
from cogexp.results import ExampleResult, QuantResult


@dataclass(frozen=True)
class Settings:
    text: Path | None = None
    max_chunks: int | None = None
    cases: list[Case] = field(default_factory=list)
    grammar: bool = False
    max_reply_tokens: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    context: int | None = None
    threads: int | None = None
    gpu_layers: int | str = "auto"


@dataclass
class Scored:
    result: QuantResult  # with `error` set, the file could not be scored
    lines: list[ExampleResult]


def score_files(files: Sequence[Path], reference: Path | None, settings: Settings) -> list[Scored]:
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
    scored: dict[Path, Scored] = {}
    with tempfile.TemporaryDirectory(prefix="cogexp-") as folder:
        for path in sorted(paths, key=lambda path: path != chosen):
            predictions = Path(folder) if path in compared else None
            is_reference = path == chosen and predictions is not None
            scored[path] = _score_or_fail(path, predictions, is_reference, settings)
            text = scored[path].result.text
            if path == chosen and text is None:
                compared = set()
            if path in compared and text and text.top1_agreement is None:
                console.warn(f"{path} has other tokens than the reference, so it is not compared.")
    return [scored[path] for path in paths]


def _models(files: Sequence[Path]) -> list[Path]:
    """Each model once, by its first part, since a shell's * names all parts of a split file."""
    firsts: dict[Path, Path] = {}
    for file in files:
        first = shard_paths(file)[0]
        firsts.setdefault(first.resolve(), first)
    return list(firsts.values())


def _check(path: Path, settings: Settings) -> None:
    longest = trained_context(path)
    if settings.context and settings.context > longest:
        raise ConfigError(f"--context {settings.context} is beyond the {longest} tokens of {path}.")


def _shapes(path: Path) -> set[tuple[str, tuple[int, ...]]]:
    """Without the head, which one converter ties to the embeddings and another repeats."""
    tensors = [tensor for shard in read_shards(path) for tensor in shard.tensors]
    return {(item.name, item.shape) for item in tensors if item.name != "output.weight"}


def _score_or_fail(
    path: Path, predictions: Path | None, is_reference: bool, settings: Settings
) -> Scored:
    try:
        return _score(path, predictions, is_reference, settings)
    except CogexpError as error:  # the other files' scores are still worth having
        console.fail(str(error))
        weights = weigh(path)
        failed = QuantResult(level=weights.level, path=str(path), bytes=weights.bytes)
        return Scored(replace(failed, error=str(error)), [])


def _score(path: Path, predictions: Path | None, is_reference: bool, settings: Settings) -> Scored:
    if wrong := impossible_values(read_shards(path)[0]):
        raise HeaderError(path, "; ".join(wrong.values()))
    longest, weights = trained_context(path), weigh(path)
    sheet = _sheet(path, weights.level, settings.context or longest, settings)
    context = settings.context or min(TEXT_CONTEXT, longest)
    work = Work(
        path,
        Runtime(settings.threads, context, gpu_layers=settings.gpu_layers),
        sheet.jobs,
        settings.sampling,
        settings.text,
        settings.max_chunks,
        predictions,
        is_reference,
    )
    measured = measure(work, path.name)
    lines = sheet.lines(measured)
    result = replace(summarize(weights, measured, lines), path=str(path))
    if (
        result.text and measured.text
    ):  # with no held-out examples, the text's figures are the file's
        figures = asdict(result.text)
        del figures["tokens"]
        result = replace(result, **figures)
        result.eval_loss, result.eval_loss_stderr = over_tokens(measured.text.loss)
    return Scored(result, lines)


def _sheet(path: Path, level: str, context: int, settings: Settings) -> Sheet:
    sheet = Sheet()
    if not settings.cases:
        return sheet
    asking = Asking(context, settings.grammar, settings.max_reply_tokens)
    questions, changes = pose_for_file(path, settings.cases, asking)
    for change in changes:
        console.say(f"{path.name}: {change}")
    if any(question.format is None for question in questions):
        console.warn(f"{path.name}: {UNREADABLE_FORMAT}")
    for question in questions:
        if question.format:
            sheet.add(ExampleResult(level, question.case.id), question=question)
    return sheet
