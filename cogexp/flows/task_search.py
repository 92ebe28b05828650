"""The search for a task model: sizes from small to large, until one is as good as its teacher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.console import counted
from cogexp.core.errors import ConfigError, DataError
from cogexp.core.results import (
    TEACHER,
    TF_IDF,
    ExampleResult,
    Origin,
    Quality,
    QuantResult,
    RunResult,
    read_metrics,
)
from cogexp.core.store import Store
from cogexp.data.examples import Record, sample_indices
from cogexp.data.framing import CALL, Frame, NoFrame, Row, request_of
from cogexp.data.prepare import Needs, divide, untokenized
from cogexp.data.read.rows import whole_request
from cogexp.data.records.stage import read_records
from cogexp.evaluate.marking import field_scores, mark, scores_of
from cogexp.evaluate.questions import Answered
from cogexp.evaluate.rows import chat_rows, sample_of
from cogexp.evaluate.scorers import Attempt
from cogexp.evaluate.tool_calls.calls import CallFormat
from cogexp.flows import search
from cogexp.flows.bench import Scoring
from cogexp.flows.examiner import check_scoring
from cogexp.flows.planning import effort_within
from cogexp.flows.run_folder import RunFolder
from cogexp.making.candidate import Candidate
from cogexp.making.prune.strategy import Trial
from cogexp.making.task_model.baseline import least_alike, tf_idf_answers
from cogexp.making.task_model.encoder import Encoder
from cogexp.making.task_model.files import candidate_of
from cogexp.making.task_model.stage import School, Student
from cogexp.making.task_model.strategy import TRAINED_LEVEL, Growing, sizes_for
from cogexp.models.compute.device import choose_hardware
from cogexp.runtime.chat.probe import render, say
from cogexp.training import processes
from cogexp.training.callbacks.recording import record

_ROWS_LOOKED_AT = 50_000
_CALLS = CallFormat(opening=CALL[0].strip(), closing=CALL[1].strip(), padding="\n")

Answers = Callable[[Sequence[Record]], list[str]]


def run_task_search(cfg: Config, store: Store, folder: RunFolder, started: float) -> bool:
    """False where the search is left to pruning. `started` is on the monotonic clock."""
    if not cfg.shrink.search or cfg.shrink.method == "prune":
        return False
    try:
        bench = _TaskBench(cfg, store)
    except NoFrame as reason:
        if cfg.shrink.method == "scratch":
            raise DataError(
                f"{cfg.data.path}: there is no frame for a task model, since {reason}. "
                "Pass shrink.method=prune."
            ) from reason
        console.say(f"Pruning, as there is no frame for a task model: {reason}.")
        return False
    search.check(bench)
    result, frame, school = folder.result, bench.frame, bench.school
    bench.describe(result)
    strategy = Growing(sizes_for(frame, school.words), cfg.gguf_eval.levels[0], cfg.shrink.minutes)
    if cfg.shrink.minutes:
        share = effort_within(
            cfg.shrink.minutes, school.work(strategy.sizes[0]), school.hardware, store
        )
        school, result.out_of_time = replace(school, effort=school.effort * share), share < 1
    source = _Students(school, strategy, bench)
    _score_rivals(school, "eval", bench, folder)
    files = search.walk(strategy, source, [], bench, folder, started)
    if frame.written and cfg.shrink.method == "auto" and not files[-1].tried.holds:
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
    record(read_metrics(student.folder), folder.path, folder.logger)
    search.keep(pick, [pick], pick.candidate.model.folder, bench, folder)
    return True


class _TaskBench(Scoring):
    """Raises NoFrame before the encoder is fetched, where it can."""

    def __init__(self, cfg: Config, store: Store) -> None:
        _check_keys(cfg)
        check_scoring(cfg.gguf_eval)
        read = read_records(cfg.data.path, whole_request(cfg.data.path, cfg.data), store)
        rows = read.mapped()
        Frame((rows[at] for at in sample_indices(len(rows), _ROWS_LOOKED_AT)), read.counts.labelled)
        encoder = Encoder(cfg.shrink.encoder)
        data = untokenized(divide(cfg.data, store, Needs(validation=True)), cfg.data)
        self.splits = {"eval": data.eval} | ({"test": data.test} if data.test else {})
        # Those that were drawn from data.path, validation rows first.
        drawn = [*data.eval.records, *(data.test.records if data.test else ())]
        self.held_back, records = drawn[: data.held_back], list(data.train.records)
        self.frame = Frame([*records, *self.held_back], data.train.labelled)
        console.say(
            f"The answers have a frame: {self.frame}.\nMaking a task model, in which model.*, "
            "optimizer.* and the trainer's steps play no part (shrink.method=prune shrinks one)."
        )
        hardware = choose_hardware(cfg.trainer.device, cfg.precision.name)
        if hardware.precision == "fp16":  # loss scaling would miss the optimizer's own numbers
            hardware = replace(hardware, precision="fp32")
        self.school = School(
            self.frame, self.rows(records), encoder, hardware, store, cfg.seed, cfg.shrink.effort
        )
        super().__init__(cfg, data, store)

    def rows(self, records: Sequence[Record]) -> list[Row]:
        rows = list(map(self.frame.read, records))
        if None in rows:
            console.warn(
                f"{counted(rows.count(None), 'row')} left out of training, as the answer does not "
                f"fit the frame (first: {request_of(records[rows.index(None)])[:80]!r})."
            )
        return [row for row in rows if row]

    def score_answers(
        self, answers: Answers, level: str, split: str
    ) -> tuple[Quality, list[ExampleResult]]:
        """Of something that is no file, on the rows that the files are asked."""
        part = getattr(self.data, split)
        rows = chat_rows(part, sample_of(part, self.cfg.gguf_eval.max_examples), with_calls=True)
        cases, answered = [(row.line, row.case) for row in rows if row.case], []
        asked = [case.record for _, case in cases]
        for (line, case), reply in zip(cases, answers(asked), strict=True):
            form = None if case.expected is None else case.format or _CALLS
            line = replace(
                line, level=level, split=split, prompt=request_of(case.record), reply=reply
            )
            answered.append(Answered(line, Attempt(case, case.answer, reply, True, form)))
        failures, lines = mark(answered, self.examiner.scorers, level), [x.line for x in answered]
        scores = scores_of(lines, self.examiner.scorers)
        return Quality(scores=scores, failures=failures, fields=field_scores(lines)), lines


@dataclass(frozen=True)
class _Students:
    school: School
    strategy: Growing
    bench: _TaskBench

    def student(self, trial: Trial) -> Student:
        return self.school.student(self.strategy.size_of(trial), trial.level == TRAINED_LEVEL)

    def make(self, trial: Trial) -> Candidate:
        bench = self.bench
        return candidate_of(
            self.student(trial), trial, bench.data, bench.cfg.gguf_eval, bench.store
        )


def _check_keys(cfg: Config) -> None:
    """Keys that only pruning can follow."""
    for key, is_set in {
        f"objective={cfg.objective.name}": cfg.objective.name != "sft",
        "trainer.max_steps=0": cfg.trainer.max_steps == 0,
        "shrink.effort=0": not cfg.shrink.effort,
        "gguf_eval.tools": cfg.gguf_eval.tools,
        "gguf_eval.text": cfg.gguf_eval.text,
        "gguf_eval.general": cfg.gguf_eval.general,
        "gguf_eval.target_mb": cfg.gguf_eval.target_mb,
    }.items():
        if is_set and cfg.shrink.method == "scratch":
            raise ConfigError(f"shrink.method=scratch cannot follow {key}. Leave one of them out.")
        if is_set:
            raise NoFrame(f"{key} asks for a language model")


def _score_rivals(school: School, split: str, bench: _TaskBench, folder: RunFolder) -> None:
    """The teacher, which the files are held to, and TF-IDF where that can give the answers."""
    rivals: dict[str, Answers] = {TEACHER: school.answers}
    if not school.frame.spells:
        rivals[TF_IDF] = partial(_tf_idf, school)
    for at, (level, answers) in enumerate(rivals.items()):
        quality, lines = bench.score_answers(answers, level, split)
        folder.examples += lines
        if split == "test":
            folder.result.rivals[at].test = quality
            continue
        folder.result.rivals.append(QuantResult(**vars(quality), level=level))
        if level == TEACHER:
            folder.result.rivals[at].bytes = school.encoder.bytes
            for place in least_alike(
                [x.request for x in school.rows], [x.prompt or "" for x in lines]
            ):
                lines[place].unlike = True


def _tf_idf(school: School, records: Sequence[Record]) -> list[str]:
    rows = list(dict.fromkeys(school.rows))
    return tf_idf_answers(school.frame, rows, list(map(request_of, records)))


def _tested(
    pick: search.File, source: _Students, bench: _TaskBench, folder: RunFolder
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
            f"\nTraining the pick further, with the {len(rows):,} rows that were held back."
        )
        further = replace(source, school=school.with_rows(rows))
        pick = search.retaken(pick, further, has_test_rows, bench, folder)
        school = further.school if has_test_rows and pick.source is further else school
    if not pick.quant.test:
        folder.examples += bench.score_unseen(pick.candidate, pick.quant)
    if data.test:
        _score_rivals(school, "test", bench, folder)
    return pick


def _give_way(bench: _TaskBench, folder: RunFolder) -> None:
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
