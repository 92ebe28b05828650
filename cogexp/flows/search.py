"""The search: try the files that a strategy names, and ship the smallest that does the task."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from cogexp.core import console
from cogexp.core.console import counted
from cogexp.core.errors import CogexpError, ConfigError
from cogexp.core.loggers import Logger
from cogexp.core.metrics import PER_TOKEN
from cogexp.core.results import TEACHER, QuantResult
from cogexp.data.examples import Data
from cogexp.flows.bench import Bench, Scoring, read_inputs
from cogexp.flows.run_folder import RunFolder
from cogexp.making.candidate import Candidate, Maker
from cogexp.making.prune.shapes import ladder
from cogexp.making.prune.stage import Shrinker
from cogexp.making.prune.strategy import History, Pruning, Trial, Tried
from cogexp.report.advice import why_none
from cogexp.runtime.llama.header import read_header
from cogexp.select.rows import build_rows
from cogexp.select.verdicts import Ranking, rank
from cogexp.training import processes
from cogexp.training.stage import SavedModel, train

_FEW_ROWS = 500


def run_search(bench: Bench, folder: RunFolder, started: float) -> None:
    """`started` is when the run began, on the monotonic clock."""
    cfg, maker, result = bench.cfg, bench.maker, folder.result
    check(bench)
    shrinker = Shrinker(bench.inputs)
    strategy = Pruning(shrinker.full_shape, list(ladder(shrinker.config)), cfg.shrink, maker.cfg)
    model, result.train = train(bench.inputs, folder.path, folder.logger, maker.check_exportable)
    source, result.reference = _Source(maker, shrinker, model), cfg.gguf_eval.reference

    full = _try(Trial(), source, bench, folder, started)
    folder.keep(full.candidate, full.quant, bench.grammar(full.candidate))
    _require_a_pick(ranking(bench, folder, any_size=True))  # or the rest would waste an hour
    result.teacher = bench.score_teacher()
    files = walk(strategy, source, [full], bench, folder, time.monotonic())

    # Only now are the test rows asked. If they contradict the leader, the full model takes over.
    chosen = leader(files, bench, folder)
    for file in [full] if chosen is full else [full, chosen]:
        folder.examples += bench.score_unseen(file.candidate, file.quant)
    if has_few_rows(bench.data):
        files = _with_the_pick_on_all_rows(files, bench, folder)
    pick = leader(files, bench, folder)
    assert isinstance(pick.source, _Source)
    keep(pick, files, pick.source.full.folder, bench, folder)


class Source(Protocol):
    def make(self, trial: Trial) -> Candidate: ...


class Strategy(Protocol):
    def next(self, history: History) -> Trial | None: ...
    def wanted(self, history: History) -> Trial | None: ...


@dataclass(frozen=True)
class _Source:
    """A full model, from which any trial can be made."""

    maker: Maker
    shrinker: Shrinker
    full: SavedModel

    def make(self, trial: Trial) -> Candidate:
        model = self.shrinker.shrunk(self.full, trial.cuts)
        data = self.shrinker.data if trial.cuts else self.shrinker.inputs.data
        whole = self.maker.exported(model, data, trial.shape)
        return self.maker.quantized(whole, trial.level, trial.method) if trial.level else whole


@dataclass(frozen=True, eq=False)
class File:
    source: Source
    candidate: Candidate
    quant: QuantResult
    tried: Tried


def check(bench: Scoring) -> None:
    cfg = bench.cfg
    if not cfg.gguf_eval.enabled or not cfg.gguf_eval.levels:
        raise ConfigError("+experiment=smallest scores GGUF files. Give gguf_eval.quant a level.")
    if not bench.examiner.scorers or cfg.pick.metric in PER_TOKEN:
        raise ConfigError(
            "+experiment=smallest ranks by a task's metric, since losses cannot be compared across "
            "vocabularies. It needs rows with answers, a scorer, and a pick.metric of replies."
        )
    if not bench.data.eval.records:
        raise ConfigError("+experiment=smallest needs rows to choose by. Raise data.eval_fraction.")


def walk(
    strategy: Strategy,
    source: Source,
    files: list[File],
    bench: Scoring,
    folder: RunFolder,
    started: float,
) -> list[File]:
    """These `files`, and then all that the strategy names. The time counts from `started`."""
    while trial := strategy.next([file.tried for file in files]):
        files, started = [*files, _try(trial, source, bench, folder, started)], time.monotonic()
    folder.result.out_of_time |= strategy.wanted([file.tried for file in files]) is not None
    return files


def _try(trial: Trial, source: Source, bench: Scoring, folder: RunFolder, started: float) -> File:
    """Make a file, and score it on the validation rows alone."""
    name = f"{trial.level or folder.result.reference} of {trial.shape or 'the full model'}"
    console.say(f"\nTrying {name}.")
    candidate = source.make(trial)
    quant, lines = bench.score(candidate, name, unseen=False)
    folder.add(quant, lines)
    bench.score_rivals(quant, "eval")
    bench.check_scorers()
    quant.replies_per_s = bench.replies_per_s(candidate)
    ranked = ranking(bench, folder, any_size=True)
    row, metric = ranked.row_of(quant), ranked.metric
    minutes = (time.monotonic() - started) / 60
    outcome = ""
    if trial.level and (bar := ranked.best):
        whose = "its teacher's" if bar.kind == TEACHER else "the full model's"
        verdict = "holds" if ranked.holds(row) else "falls short"
        outcome = (
            f" on {counted(ranked.examples, 'validation row')}, against {whose} "
            f"{metric.show(ranked.value(bar))}: it {verdict}"
        )
    console.say(
        f"{name}, {console.size(quant.bytes)}, {metric.title} {metric.show(ranked.value(row))}"
        f"{outcome}. It took {minutes:.1f} minutes."
    )
    matrices = [x for x in read_header(candidate.file.path).tensors if len(x.shape) == 2]
    gap, block = math.inf if row.gap is None else row.gap, math.gcd(*(x.shape[0] for x in matrices))
    tried = Tried(trial, gap, ranked.holds(row), ranked.is_near(row), minutes, block)
    return File(source, candidate, quant, tried)


def ranking(bench: Scoring, folder: RunFolder, any_size: bool = False) -> Ranking:
    cfg = replace(bench.cfg.pick, max_mb=None) if any_size else bench.cfg.pick
    return rank(build_rows([folder.run]), cfg)[0]


def leader(files: list[File], bench: Scoring, folder: RunFolder) -> File:
    """The file that would ship on the evidence so far."""
    pick = _require_a_pick(ranking(bench, folder))
    return next(file for file in files if file.quant is pick)


def _require_a_pick(ranked: Ranking) -> QuantResult:
    if ranked.pick is None:
        raise CogexpError(f"The search has no pick. {why_none(ranked)}")
    return ranked.pick.scores


def has_few_rows(data: Data) -> bool:
    """So few that the file which ships can spare none of those that were held back."""
    return data.held_back > 0 and len(data.train.records) + data.held_back <= _FEW_ROWS


def _with_the_pick_on_all_rows(files: list[File], bench: Bench, folder: RunFolder) -> list[File]:
    """The new file's test scores may hand the lead to another, which is then made again too."""
    done: list[File] = []
    while (twin := leader(files, bench, folder)) not in done:
        done.append(_on_all_rows(twin, bench, folder))
        files = [done[-1] if file is twin else file for file in files]
    return files


def _on_all_rows(twin: File, bench: Bench, folder: RunFolder) -> File:
    """The same trial, from a full model that was trained on the held-back rows too."""
    cfg, data = bench.cfg, bench.inputs.data
    if cfg.trainer.max_steps == 0 and not twin.tried.trial.cuts:
        return twin
    console.say(f"\nMaking the pick again, with the {data.held_back:,} rows that were held back.")
    trainer, reading = replace(cfg.trainer, resume_from=None), replace(cfg.data, eval_fraction=0)
    whole = replace(cfg, trainer=trainer, data=reading, shrink=replace(cfg.shrink, minutes=None))
    inputs = read_inputs(whole, bench.inputs.store, validation=False, teacher=bench.teacher)
    with processes.alone(), TemporaryDirectory(dir=folder.path, prefix=".") as scratch:
        model, _ = train(inputs, Path(scratch), Logger(), lambda: None)
    has_test_rows = bool(inputs.data.eval.records or inputs.data.test)
    inputs = replace(inputs, data=replace(inputs.data, eval=data.eval, test=data.test))
    return retaken(
        twin, _Source(Maker(inputs), Shrinker(inputs), model), has_test_rows, bench, folder
    )


def retaken(
    twin: File, source: Source, has_test_rows: bool, bench: Scoring, folder: RunFolder
) -> File:
    """The same trial, from a `source` that has learnt the validation rows.

    It is scored on test rows that it has not learnt, and otherwise has only its twin's scores.
    """
    candidate, ranked = source.make(twin.tried.trial), ranking(bench, folder)
    again, _ = bench.score(candidate, "the pick on all rows", unseen=False)
    metric, quant = ranked.metric, twin.quant
    if metric.sign * ((metric.of(again) or 0) - (metric.of(quant) or 0)) > ranked.tolerance:
        console.warn(
            f"trained on all rows, the pick got worse ({metric.metric.cell(again)}), so the one "
            f"that never saw {bench.data.held_back:,} of them ships."
        )
        return twin
    quant.bytes, quant.scored_as_twin = again.bytes, ["eval", "test"]
    if has_test_rows:
        which = quant.level, quant.method, quant.shape
        folder.examples = [
            x for x in folder.examples if x.split == "eval" or (x.level, x.method, x.shape) != which
        ]
        folder.examples += bench.score_unseen(candidate, quant)
        quant.scored_as_twin = ["eval"]
    return replace(twin, source=source, candidate=candidate)


def keep(pick: File, files: list[File], full: Path, bench: Scoring, folder: RunFolder) -> None:
    """The pick's model, at each level that was tried. The other files stay in the store alone."""
    bench.check_scorers()
    folder.keep_model(pick.candidate.model.folder, full)
    for file in files:
        if file.candidate.model == pick.candidate.model:
            prefix = f"{file.candidate.shape}-" if file.candidate.shape else ""
            folder.keep(file.candidate, file.quant, bench.grammar(file.candidate), prefix)
