"""The search for a task model: sizes from small to large, until one is as good as its teacher."""

from dataclasses import dataclass, replace

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.errors import DataError
from cogexp.core.results import (
    Origin,
    RunResult,
    read_metrics,
)
from cogexp.core.store import Store
from cogexp.data.framing import NoFrame
from cogexp.flows import search
from cogexp.flows.planning import effort_within
from cogexp.flows.run_folder import RunFolder
from cogexp.flows.task_bench import TaskBench
from cogexp.making.candidate import Candidate
from cogexp.making.prune.strategy import Trial
from cogexp.making.task_model.files import candidate_of
from cogexp.making.task_model.review import doubted, to_label
from cogexp.making.task_model.stage import ENOUGH_FOR_A_RATE, Student, calibrated
from cogexp.making.task_model.strategy import TRAINED_LEVEL, Growing, sizes_for
from cogexp.making.task_model.teaching import School
from cogexp.runtime.chat.probe import render, say
from cogexp.training import processes
from cogexp.training.callbacks.recording import record


def run_task_search(cfg: Config, store: Store, folder: RunFolder, started: float) -> bool:
    """False where the search is left to pruning. `started` is on the monotonic clock."""
    if not cfg.shrink.search or cfg.shrink.method == "prune":
        return False
    try:
        bench = TaskBench(cfg, store, folder)
    except NoFrame as reason:
        _check_pruning_will_do(cfg, reason)
        console.say(f"Pruning, as there is no frame for a task model: {reason}.")
        return False
    search.check(bench)
    result, frame, school = folder.result, bench.frame, bench.school
    bench.describe(result)
    sizes = sizes_for(frame, school.words, school.has_little_text)
    strategy = Growing(sizes, cfg.gguf_eval.levels[0], cfg.shrink.minutes)
    if cfg.shrink.minutes:
        share = effort_within(
            cfg.shrink.minutes, school.work(strategy.sizes[0]), school.hardware, store
        )
        bench.school = school = replace(school, effort=school.effort * share)
        result.out_of_time = share < 1
    source = _Students(school, strategy, bench)
    files = search.walk(strategy, source, [], bench, folder, started)
    may_prune = cfg.shrink.method == "auto" and not cfg.fallback.reply
    if frame.written and may_prune and not files[-1].tried.holds:
        _give_way(bench, folder)
        return False
    processes.from_first(None)  # under torchrun, the others have nothing to do
    pick = _tested(search.leader(files, bench, folder), source, bench, folder)
    assert isinstance(pick.source, _Students)
    student = pick.source.student(pick.tried.trial)
    result.train = student.result
    result.origin = Origin(
        encoder=school.encoder.public_name,
        prompt=render(student.tokenizer, [say("user", "{prompt}")]),
    )
    result.teacher = result.rivals[0].test or result.rivals[0].quality()
    result.doubted = doubted(pick.source.school, bench.sources)
    result.to_label = to_label(pick.source.school, bench.sources)
    record(read_metrics(student.folder), folder.path, folder.logger)
    search.keep(pick, [pick], pick.candidate.model.folder, bench, folder)
    return True


@dataclass(frozen=True)
class _Students:
    school: School
    strategy: Growing
    bench: TaskBench

    def student(self, trial: Trial) -> Student:
        size, is_rounded = self.strategy.size_of(trial), trial.level == TRAINED_LEVEL
        return calibrated(self.school, size, is_rounded, self.bench.unseen)

    def make(self, trial: Trial) -> Candidate:
        bench = self.bench
        return candidate_of(
            self.student(trial), trial, bench.data, bench.cfg.gguf_eval, bench.store
        )


def _check_pruning_will_do(cfg: Config, reason: NoFrame) -> None:
    is_taught = cfg.objective.teacher
    for is_set, remedy in (
        (cfg.shrink.method == "scratch", "Pass shrink.method=prune"),
        (cfg.fallback.reply, "Only a task model has a fallback, so leave fallback.reply out"),
        (cfg.data.unlabelled and not is_taught, "For data.unlabelled, name an objective.teacher"),
    ):
        if is_set:
            raise DataError(
                f"{cfg.data.path}: there is no frame for a task model, since {reason}. {remedy}."
            ) from reason


def _tested(
    pick: search.File, source: _Students, bench: TaskBench, folder: RunFolder
) -> search.File:
    """The validation rows have done their job, so the pick learns them before the test."""
    data, school = bench.data, source.school
    is_few = search.has_few_rows(data)
    records = bench.held_back if is_few else bench.held_back[: len(data.eval.records)]
    has_test_rows = len(records) <= len(data.eval.records)
    if not has_test_rows:
        folder.examples += bench.score_unseen(pick.candidate, pick.quant)
    if rows := bench.rows(records):
        console.say(
            f"\nThe pick is {pick.quant.shape}. Last, it learns the {len(rows):,} rows that were "
            "held back, which takes about a third as long as the first size did."
        )
        spared = bench.unseen.requests
        more = spared if len(spared) < ENOUGH_FOR_A_RATE and not bench.frame.written else ()
        further = replace(source, school=school.with_rows(rows, more))
        pick = search.retaken(pick, further, has_test_rows, bench, folder)
        if has_test_rows and pick.source is further:
            bench.school = further.school
    if not pick.quant.test:
        folder.examples += bench.score_unseen(pick.candidate, pick.quant)
    if data.test:
        bench.score_rivals(pick.quant, "test")
    return pick


def _give_way(bench: TaskBench, folder: RunFolder) -> None:
    ranking, result, frame = (
        search.ranking(bench, folder, any_size=True),
        folder.result,
        bench.frame,
    )
    best, names = min(ranking.scored, key=ranking.merit), frame.names(frame.written)
    console.warn(
        f"No task model learnt to write {', '.join(names)} well enough (the best has "
        f"{ranking.metric.show(ranking.value(best))}), so the search goes on to pruning."
    )
    vars(result).update(vars(RunResult(warnings=result.warnings)))
    folder.examples.clear()
