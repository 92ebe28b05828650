"""A run's held-out, test and general rows, on which its files are scored."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cogexp.core import console
from cogexp.core.config.data import DataConfig
from cogexp.core.config.rules import check_choice
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import ConfigError, DataError, ScorerError
from cogexp.core.metrics import GRAMMAR, PER_TOKEN, PREFERENCE
from cogexp.core.results import OFF_TOPIC, ExampleResult, Quality, QuantResult, Score, TaskResult
from cogexp.core.store import Store
from cogexp.data.examples import Data, Split
from cogexp.data.prepare import prepare_file
from cogexp.evaluate.cases import Case
from cogexp.evaluate.marking import baseline, constant_answer
from cogexp.evaluate.measure import TEXT_CONTEXT, check_text, chunks, time_replies
from cogexp.evaluate.questions import off_topic_rows
from cogexp.evaluate.rows import (
    MOST_EXAMPLES,
    Row,
    case_rows,
    chat_rows,
    questions_key,
    sample_of,
    text_rows,
)
from cogexp.evaluate.score import Outcome, Paper, score
from cogexp.evaluate.scorers import load_scorers
from cogexp.evaluate.task import task_of
from cogexp.evaluate.tool_calls.suites import load_suite
from cogexp.runtime.chat.renderer import added_bos
from cogexp.runtime.llama.files import GgufFile
from cogexp.runtime.llama.jobs import Runtime

_GENERAL_EXAMPLES = 64


def check_scoring(cfg: ScoringConfig) -> None:
    """Find before training what would stop the scoring after it."""
    if cfg.mcp and not cfg.tools:
        raise ConfigError("gguf_eval.mcp only lists tools. Name the cases in gguf_eval.tools.")
    if cfg.text:
        check_text(Path(cfg.text).expanduser())
    if cfg.tools:
        load_suite(cfg.tools, cfg.mcp, cfg.max_examples or MOST_EXAMPLES).warn_of_unlisted_tools(
            "gguf_eval.mcp"
        )


def check_text_length(cfg: ScoringConfig, tokenizer: Any, context: int | None) -> None:
    length = min(TEXT_CONTEXT, context or TEXT_CONTEXT)
    tokenize = partial(tokenizer.encode, add_special_tokens=False)
    path = Path(str(cfg.text)).expanduser()
    if next(chunks(path, tokenize, length, added_bos(tokenizer)), None) is None:
        raise DataError(
            f"gguf_eval.text={cfg.text} is shorter than one chunk of {length} tokens. "
            "Give a longer text."
        )


class Examiner:
    """Scores a run's files on its held-out, test and general data. Make it before training."""

    def __init__(
        self,
        data: Data,
        tokenizer: Any,
        data_cfg: DataConfig,
        cfg: ScoringConfig,
        store: Store,
        context: int | None = None,
    ) -> None:
        self.cfg, self._store = cfg, store
        self.task = task_of(data.train)
        self.scorers = load_scorers(self.task, cfg, store)
        self.summary = TaskResult(self.task.scorers(cfg), self.task.why)
        self.scorer_error: ScorerError | None = None
        self.grammar: str | None = None  # the one that held every reply of the file last scored
        limit = cfg.max_examples or MOST_EXAMPLES
        suite = load_suite(cfg.tools, cfg.mcp, limit).cases if cfg.tools else []
        if suite:
            console.say(
                f"Judging the calls of {len(suite):,} cases of gguf_eval.tools, and no others."
            )
        # Runs that share a key were asked the same questions, so their scores can be ranked.
        rows, self.key = _sampled(data.eval, cfg.max_examples, tokenizer, suite)
        self.test_key: str | None = None
        alone = replace(cfg, tools=None, mcp=None)
        text = Path(cfg.text).expanduser() if cfg.text else None
        off_topic = off_topic_rows(data.off_topic, limit)
        rows += off_topic if data.test is None else []
        self._papers = {
            "eval": Paper(rows, self.task, self.scorers, cfg, store, text, cfg.text_chunks)
        }
        if data.test is not None:
            rows, self.test_key = _sampled(data.test, cfg.max_examples, tokenizer)
            self._papers["test"] = Paper(rows + off_topic, self.task, self.scorers, alone, store)
        if cfg.general:
            unrelated = replace(data_cfg, system=None, tools=None, columns={})
            own, split = prepare_file(cfg.general, unrelated, tokenizer, store, "general", context)
            rows, _ = _sampled(split, min(limit, _GENERAL_EXAMPLES), own)
            task, auto = task_of(split), replace(alone, scorers="auto", judge=None, grammar=False)
            self._papers["general"] = Paper(
                rows, task, load_scorers(task, auto, store), auto, store
            )

    def rows(self, split: str) -> Sequence[Row]:
        """Of "eval" or "test", with the off-topic ones where they are asked."""
        return self._papers[split].rows

    def check_metric(self, name: str, known: Collection[str] = ()) -> None:
        """The names of a user's own metrics are `known` only once a file has been scored."""
        if not known and not all(scorer.metrics for scorer in self.scorers):
            return
        free = [metric for scorer in self.scorers for metric in scorer.metrics]
        free += [PREFERENCE] * any(row.rejected for row in self._papers["eval"].rows)
        held = [
            scorer.metrics[0] + GRAMMAR
            for scorer in self.scorers
            if scorer.metrics and self.cfg.grammar
        ]
        check_choice("pick.metric", name, ["auto", *PER_TOKEN, *free, *held, *known])

    def score(
        self, file: GgufFile, reference: GgufFile, label: str | None = None, unseen: bool = True
    ) -> tuple[QuantResult, list[ExampleResult]]:
        """Score a file, and compare its predictions with those of `reference`, which may be itself.

        `label` names a file that does not ship, where its level would not tell it from another.
        `unseen` takes in the test and general data.
        """
        outcome = self._take("eval", file, reference, label)
        self._summarize(outcome)
        grammars = {question.grammar for question in outcome.questions}
        self.grammar = grammars.pop() if len(grammars) == 1 else None
        others = self.score_unseen(file, reference, label, outcome.result) if unseen else []
        return outcome.result, outcome.lines + others

    def score_unseen(
        self, file: GgufFile, reference: GgufFile, label: str | None, result: QuantResult
    ) -> list[ExampleResult]:
        lines = []
        for name in list(self._papers)[1:]:
            outcome = self._take(name, file, reference, label)
            setattr(result, name, outcome.result.quality())
            lines += outcome.lines
            if name == "test" and not self.summary.test_baseline:
                self.summary.test_baseline = self._baseline(outcome)[1]
        return lines

    def score_replies(self, file: GgufFile, label: str) -> Quality:
        paper = self._papers["eval"]
        rows = [Row(row.line, row.case) for row in paper.rows if row.case]
        return score(file, replace(paper, rows=rows, text=None), None, label).result.quality()

    def replies_per_s(self, file: GgufFile) -> float | None:
        """One at a time, as an app asks."""
        jobs = [job for _, x in self._papers["eval"].for_file(file) if x and (job := x.job())]
        runtime = Runtime(self.cfg.threads, gpu_layers=self.cfg.gpu_layers)
        return time_replies(file.path, runtime, jobs) if jobs else None

    def _take(self, name: str, file: GgufFile, reference: GgufFile, label: str | None) -> Outcome:
        paper = self._papers[name]
        if label and file.key == reference.key:  # nothing is compared with it
            outcome = score(file, replace(paper, text=None), None, label)
        else:
            outcome = score(file, paper, reference, label)
        self.scorer_error = self.scorer_error or outcome.scorer_error
        for line in outcome.lines:
            line.split = OFF_TOPIC if line.split == OFF_TOPIC else name
        return outcome

    def _summarize(self, outcome: Outcome) -> None:
        summary = self.summary
        summary.metric = summary.metric or next(iter(outcome.result.scores), None)
        summary.lower_is_better = [x for scorer in self.scorers for x in scorer.lower_is_better]
        if not summary.baseline:
            summary.commonest, summary.baseline = self._baseline(outcome)

    def _baseline(self, outcome: Outcome) -> tuple[str | None, dict[str, Score]]:
        """The commonest answer of these rows, and the scores of always giving it."""
        answer = constant_answer(outcome.answered, self.task)
        return answer, {} if answer is None else baseline(outcome.answered, self.scorers, answer)


def _sampled(
    split: Split, limit: int | None, tokenizer: Any, suite: Sequence[Case] = ()
) -> tuple[list[Row], str]:
    """The rows to score, and their key. A suite's calls are judged in place of the split's."""
    sample = sample_of(split, limit)
    if split.answers is None:
        rows = text_rows(split, sample, tokenizer.decode)
    else:
        rows = chat_rows(split, sample, with_calls=not suite)
    return rows + case_rows(suite, "tools:"), questions_key(split, sample, suite)
