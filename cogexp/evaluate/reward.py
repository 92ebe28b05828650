"""A scorer as the reward of `objective=grpo`. Training asks and marks just as scoring does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from cogexp.core import console
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.console import counted
from cogexp.core.errors import ConfigError, DataError, suggest
from cogexp.core.store import Store, fingerprint
from cogexp.data.examples import Split
from cogexp.evaluate.cases import cases_of, to_ask
from cogexp.evaluate.questions import Asking, Question, pose
from cogexp.evaluate.scorers import SCORERS, load_scorers
from cogexp.evaluate.task import task_of
from cogexp.evaluate.tool_calls.suites import DESCRIBED
from cogexp.runtime.chat.probe import end_of_turn
from cogexp.runtime.llama.jobs import Reply

REPLY_TOKENS = 256  # where no answer says how long a reply should be

_Config = TypeVar("_Config", bound=ScoringConfig)


def scorer_of(reward: str) -> str:
    """Its entry in `gguf_eval.scorers`."""
    owners = {metric: name for name, scorer in SCORERS.items() for metric in scorer.metrics}
    if "." not in reward and reward not in owners:
        raise ConfigError(
            f"objective.reward={reward} is not a metric. {suggest(reward, owners)} A function of "
            "your own is named by its import path, as in my_task.score."
        )
    return owners.get(reward, reward)


def needs_answers(reward: str, cfg: ScoringConfig) -> bool:
    """Without a rubric, a judge compares with the answer."""
    scorer = scorer_of(reward)
    return scorer in SCORERS and not (scorer == "judge" and cfg.rubric)


def rewarding(reward: str, cfg: _Config) -> _Config:
    """With the reward's scorer first, since the pick goes by the first metric."""
    limit = cfg.max_reply_tokens or (None if needs_answers(reward, cfg) else REPLY_TOKENS)
    return replace(cfg, scorers=[scorer_of(reward), *cfg.named_scorers], max_reply_tokens=limit)


class ScorerReward:
    def __init__(
        self,
        name: str,
        train: Split,
        tokenizer: Any,
        cfg: ScoringConfig,
        store: Store,
        context: int,
    ) -> None:
        """`cfg` is from `rewarding`. `context` is the most tokens in a prompt and its reply."""
        self.name, self._tokenizer, task = name, tokenizer, task_of(train)
        self._scorer = load_scorers(task, cfg, store)[0]
        self._scorer.serve_as_reward(name)
        chats = cases_of(list(train.records), DESCRIBED)
        cases = [
            replace(case, source=train.sources[at])
            for at in sorted(set(train.record_of))  # the others were said to be left out
            for case in to_ask(chats[at])
        ]
        judges_calls = "tool_calls" in task.scorers(cfg)
        asking = Asking(context, task, cfg.max_reply_tokens, judges_calls=judges_calls)
        self._questions = self._rewarded(pose(cases, tokenizer, asking))
        self.jobs = [job for question in self._questions if (job := question.job())]
        self.sources = [question.case.source for question in self._questions]
        # llama.cpp stops at the end of a text too, whatever ends a turn.
        text_end = tokenizer.get_added_vocab().get("<|endoftext|>")
        ends = tokenizer.eos_token_id, end_of_turn(tokenizer), text_end
        self.ends = {token for token in ends if token is not None}
        limits = fingerprint([[len(job.ids), job.max_tokens] for job in self.jobs])
        self.key = [name, self._scorer.identity(), train.records_key, limits]

    @property
    def sign(self) -> int:
        return -1 if self._scorer.is_a_cost else 1

    def read(self, tokens: list[int]) -> Reply:
        ended = tokens[-1] in self.ends
        said = tokens[: len(tokens) - ended]
        text = self._tokenizer.decode(said, clean_up_tokenization_spaces=False)
        return Reply(said, text, "end" if ended else "length")

    def of(self, replies: Sequence[tuple[int, Reply]]) -> list[float]:
        marks = self._scorer.mark_all([self._questions[at].attempt(x) for at, x in replies])
        return [float(mark.values[self._scorer.reward]) for mark in marks]

    def _rewarded(self, questions: list[Question]) -> list[Question]:
        faults = list(map(self._fault, questions))
        lost = [f"{x.case.source}: {why}" for x, why in zip(questions, faults, strict=True) if why]
        if len(lost) == len(questions):
            raise DataError(
                f"objective.reward={self.name} can be given to no training row ({lost[0]}). "
                "Choose a reward that suits the rows."
            )
        if lost:
            console.warn(f"{counted(len(lost), 'prompt')} left out of training (first: {lost[0]}).")
        return [x for x, why in zip(questions, faults, strict=True) if not why]

    def _fault(self, question: Question) -> str | None:
        scorer, perfect = self._scorer, question.attempt(Reply(text=question.expected, stop="end"))
        if question.prompt.trouble:
            return question.prompt.trouble
        if not scorer.applies(perfect):
            return f"{self.name} does not apply"
        for mark in scorer.mark_all([perfect]) if scorer.is_quick else []:
            if mark.failed or scorer.reward not in mark.values:
                return mark.reason or f"{self.name} does not apply"
        return None
