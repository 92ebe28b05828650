"""What the search for a task model works with: the rows, their frame, the school and the rivals."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np

from cogexp.core import console
from cogexp.core.config.experiment import Config
from cogexp.core.console import counted
from cogexp.core.errors import ConfigError, DataError
from cogexp.core.metrics import ANSWERED
from cogexp.core.results import OFF_TOPIC, TEACHER, TF_IDF, ExampleResult, Quality, QuantResult
from cogexp.core.store import Store
from cogexp.data.examples import TRAINING, Record, sample_indices
from cogexp.data.framing import CALL, Frame, NoFrame, Row, request_of
from cogexp.data.prepare import Needs, divide, requests_in, untokenized
from cogexp.data.read.rows import whole_request
from cogexp.data.records.shapes import lacks_answer
from cogexp.data.records.stage import Records, read_records
from cogexp.evaluate.marking import field_scores, mark, scores_of
from cogexp.evaluate.questions import Answered
from cogexp.evaluate.scorers import Attempt
from cogexp.evaluate.tool_calls.calls import CallFormat
from cogexp.flows.bench import Scoring
from cogexp.flows.examiner import check_scoring
from cogexp.flows.run_folder import RunFolder
from cogexp.making.remote_teacher.teacher import RemoteTeacher, taught_rows
from cogexp.making.task_model.baseline import least_alike, tf_idf_answers
from cogexp.making.task_model.encoder import encoder_for
from cogexp.making.task_model.stage import Unseen
from cogexp.making.task_model.teaching import Fallback, School
from cogexp.making.task_model.tokens import opens_like_an_answer
from cogexp.models.compute.device import choose_hardware

_ROWS_LOOKED_AT, _MOST_UNLABELLED = 50_000, 50_000
_MOST_SPARED, _SPARED_SHARE = 600, 0.2
_CALLS = CallFormat(opening=CALL[0].strip(), closing=CALL[1].strip(), padding="\n")

# Each answer, and a number that is larger where it is surer.
Answers = Callable[[Sequence[Record]], list[tuple[str, float]]]


class TaskBench(Scoring):
    """Raises NoFrame before the encoder is fetched, where it can."""

    def __init__(self, cfg: Config, store: Store, folder: RunFolder) -> None:
        self._folder = folder
        _check_keys(cfg)
        check_scoring(cfg.gguf_eval)
        read = _framed_rows(cfg, store)
        parts = divide(cfg.data, store, Needs(validation=True, unanswered=True))
        data, training = untokenized(parts, cfg.data), parts.rows[TRAINING]
        # Those that were drawn from data.path, validation rows first.
        drawn = [*data.eval.records, *(data.test.records if data.test else ())]
        self.held_back, records = drawn[: data.held_back], list(data.train.records)
        self.frame = Frame([*records, *self.held_back], data.train.labelled)
        tested = len(data.test.records) if data.test else 0
        console.say(
            f"The answers share a form: {self.frame}.\nMaking a task model, which model.* and "
            "optimizer.* do not steer (shrink.method=prune shrinks a language model).\n"
            f"It learns {counted(len(records), 'row')}. {len(data.eval.records):,} others choose "
            f"its size (layers x width x MLP width), and {tested:,} test it."
        )
        self.sources = {
            request_of(record): source
            for part in parts.rows.values()
            for record, source in part.stream()
        }
        if any(x.member and len(x.path) == 1 for x in self.frame.fields) and read.unanswered.any():
            _check_blanks(read, records)
        asked = {request_of(record) for record in (*records, *drawn)}
        fallback, off_topic = self._fallback(cfg, training, asked, store)
        super().__init__(cfg, replace(data, off_topic=off_topic), store)
        self.school = self._school_of(self.rows(records))
        asked.update(map(request_of, off_topic), fallback.off_topic if fallback else ())
        pile = training.where(training.unanswered).mapped()
        unanswered = [record for record in pile if request_of(record) not in asked]
        spared = _spared(unanswered) if fallback else {}
        unanswered = [record for record in unanswered if request_of(record) not in spared]
        if cfg.objective.asks_a_server:
            unanswered = self._ask_the_server(records, unanswered, drawn)
        self.school = replace(self.school, unlabelled=self._usable(unanswered), fallback=fallback)
        self.unseen = Unseen(data.eval.records, list(spared))

    def rows(self, records: Sequence[Record]) -> list[Row]:
        rows = list(map(self.frame.read, records))
        if None in rows:
            console.warn(
                f"{counted(rows.count(None), 'row')} left out of training, as the answer does not "
                f"fit the frame (first: {request_of(records[rows.index(None)])[:80]!r})."
            )
        return [row for row in rows if row]

    def score_rivals(self, quant: QuantResult, split: str) -> None:
        """The teacher, which the files are held to, and TF-IDF where that can give the answers."""
        school, folder = self.school, self._folder
        answered = ((split == "test" and quant.test) or quant).scores.get(ANSWERED)
        rivals: dict[str, Answers] = {TEACHER: school.answers}
        if not self.frame.spells:
            rivals[TF_IDF] = self._tf_idf
        folder.examples = [x for x in folder.examples if x.level not in rivals or x.split != split]
        for at, (level, answers) in enumerate(rivals.items()):
            quality, lines = self._scored(answers, level, split, answered.value if answered else 1)
            folder.examples += lines
            if split == "test":
                folder.result.rivals[at].test = quality
                continue
            folder.result.rivals[at : at + 1] = [QuantResult(**vars(quality), level=level)]
            if level == TEACHER:
                folder.result.rivals[at].bytes = school.encoder.bytes
                known, asked = [x.request for x in school.rows], [x.prompt or "" for x in lines]
                for place in least_alike(known, asked):
                    lines[place].unlike = True

    def _school_of(self, own: list[Row]) -> School:
        cfg = self.cfg
        hardware = choose_hardware(cfg.trainer.device, cfg.precision.name)
        if hardware.precision == "fp16":  # loss scaling would miss the optimizer's own numbers
            hardware = replace(hardware, precision="fp32")
        encoder = encoder_for(cfg.shrink.encoder, [" ".join(row.parts[::2]) for row in own])
        return School(self.frame, own, encoder, hardware, self.store, cfg.seed, cfg.shrink.effort)

    def _tf_idf(self, records: Sequence[Record]) -> list[tuple[str, float]]:
        requests = list(map(request_of, records))
        answer = partial(tf_idf_answers, self.frame, self.school.distinct, requests)
        return list(map(tuple, self.school.kept("TF-IDF's replies", requests, answer)))

    def _scored(
        self, answers: Answers, level: str, split: str, share: float
    ) -> tuple[Quality, list[ExampleResult]]:
        """On the rows that the files are asked. It answers the `share` that it is surest of."""
        fallback, answered = self.school.fallback, []
        rows = [x for x in self.examiner.rows(split) if x.case and x.line.split != OFF_TOPIC]
        cases = [row.case for row in rows if row.case]
        given = answers([case.record for case in cases])
        least_sure = np.argsort([sure for _, sure in given], kind="stable")
        if fallback:
            for at in least_sure[: round((1 - share) * len(given))]:
                given[at] = fallback.reply, given[at][1]
        for row, case, (reply, sure) in zip(rows, cases, given, strict=True):
            form = None if case.expected is None else case.format or _CALLS
            line = replace(row.line, level=level, split=split, reply=reply, scores={})
            line.prompt, line.confidence = (
                request_of(case.record),
                sure if level == TEACHER else None,
            )
            answered.append(Answered(line, Attempt(case, case.answer, reply, True, form)))
        scorers, lines = self.examiner.scorers, [x.line for x in answered]
        failures = mark(answered, scorers, level, self.school.fallback_reply)
        scores = scores_of(lines, scorers)
        return Quality(scores=scores, failures=failures, fields=field_scores(lines)), lines

    def _ask_the_server(
        self, own: list[Record], unanswered: Sequence[Record], scored: list[Record]
    ) -> list[Record]:
        """Its rows join the school's. Gives those that are still without an answer."""

        def bar(learnt: Sequence[Record], asked: Sequence[Record]) -> list[str]:
            return [x for x, _ in replace(self.school, rows=self.rows(learnt)).answers(asked)]

        teacher = RemoteTeacher(self.cfg.objective, self.store, own, self.frame, bar)
        rows = self.rows(taught_rows(teacher, unanswered, scored, self._folder.path))
        self.school = replace(self.school, rows=[*self.school.rows, *rows])
        taken = {row.request for row in rows}
        self.sources = {x: source for x, source in self.sources.items() if x not in taken}
        return [x for x in unanswered if request_of(x) not in taken]

    def _usable(self, unanswered: Sequence[Record]) -> list[str]:
        """Their requests, each once, in an order that says nothing."""
        requests = list(dict.fromkeys(map(request_of, unanswered)))
        if requests and self.frame.written:
            names = ", ".join(self.frame.names(self.frame.written))
            advice = " A language model can: give its URL in objective.teacher."
            console.warn(
                f"{counted(len(requests), 'unlabelled row')} left out, as an encoder cannot write "
                f"{names}." + advice * (not self.cfg.objective.asks_a_server)
            )
            return []
        if len(requests) > _MOST_UNLABELLED:
            console.say(f"Taking {_MOST_UNLABELLED:,} of the {len(requests):,} unlabelled rows.")
        return Random(0).sample(requests, min(len(requests), _MOST_UNLABELLED))

    def _fallback(
        self, cfg: Config, training: Records, asked: set[str], store: Store
    ) -> tuple[Fallback | None, list[Record]]:
        """And the off-topic rows that are scored. `asked` are the requests that have answers."""
        if not (reply := cfg.fallback.reply):
            return None, []
        is_an_answer = any(
            x["messages"][-1]["content"] == reply for x in training.mapped() if not lacks_answer(x)
        )
        # A sign alone is a token that copies need.
        if (
            is_an_answer
            or opens_like_an_answer(reply, self.frame)
            or (self.frame.spells and not reply[1:])
        ):
            raise ConfigError(
                f"fallback.reply={reply} is, or could begin, one of the task's own answers, so a "
                "client could not tell them apart. Choose another, such as unsure."
            )
        if not cfg.data.off_topic:
            return Fallback(reply, cfg.fallback.rate), []
        read = requests_in(cfg.data.off_topic, cfg.data, training, store)
        rows = list({request_of(x): x for x in read.mapped()}.values())
        if both := [x for x in map(request_of, rows) if x in asked]:
            console.warn(
                f"{counted(len(both), 'row')} of data.off_topic left out, as the task's rows ask "
                f"the same (first: {self.sources[both[0]]})."
            )
        rows = [x for x in Random(0).sample(rows, len(rows)) if request_of(x) not in asked]
        return Fallback(reply, cfg.fallback.rate, list(map(request_of, rows[::2]))), rows[1::2]


def _framed_rows(cfg: Config, store: Store) -> Records:
    """All of data.path. Raises NoFrame before a word is said of how they are divided."""
    request = replace(whole_request(cfg.data.path, cfg.data), may_lack_answer=True)
    read = read_records(cfg.data.path, request, store)
    rows = read.mapped()
    some = (rows[at] for at in sample_indices(len(rows), _ROWS_LOOKED_AT))
    if not (answered := [x for x in some if not lacks_answer(x)]):
        raise NoFrame("no row has an answer")
    Frame(answered, read.counts.labelled)
    return read


def _spared(unanswered: Sequence[Record]) -> dict[str, None]:
    """The requests that are not learnt, so that the fallback's rate can be set on them."""
    requests = list(dict.fromkeys(map(request_of, unanswered)))
    count = min(round(_SPARED_SHARE * len(requests)), _MOST_SPARED)
    return dict.fromkeys(Random(0).sample(requests, count))


def _check_blanks(read: Records, answered: Sequence[Record]) -> None:
    """Where a row may have no label at all, a blank could mean that too."""
    if not any(record["messages"][-1]["content"] == "[]" for record in answered):
        raise DataError(
            f"{next(read.where(read.unanswered).stream())[1]}: the labels are blank, which may "
            "mean that there are none, or that nobody has looked. Write [] where there are none, "
            "and move the other rows to data.unlabelled."
        )


def _check_keys(cfg: Config) -> None:
    """Keys that only pruning can follow."""
    objective = cfg.objective
    is_answered = objective.name == "distill" and objective.asks_a_server
    for key, is_set in {
        f"objective={objective.name}": objective.name != "sft" and not is_answered,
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
