"""GRPO's source of examples: the model's own replies, each with its advantage in its group."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from cogexp.core.console import counted
from cogexp.core.errors import TrainingError
from cogexp.data.examples import Example
from cogexp.runtime.llama.jobs import Job, Reply
from cogexp.training import processes
from cogexp.training.loop import Loop, Metrics
from cogexp.training.sampling import Prompt, Rollout, Sampler

EQUAL = "train/equal_groups"
_PATIENCE = 128  # groups
_LEAST_SPREAD = 1e-4  # TRL's


class Reward(Protocol):
    name: str
    jobs: list[Job]  # each prompt, with the limit on its replies
    sources: list[str]
    ends: set[int]  # the tokens that end a reply
    key: list[Any]  # for fingerprints

    @property
    def sign(self) -> int:
        """-1 where lower is better."""
        ...

    def read(self, tokens: list[int]) -> Reply: ...

    def of(self, replies: Sequence[tuple[int, Reply]]) -> list[float]:
        """Each reply comes with its prompt's number."""
        ...


def prompts_of(reward: Reward) -> list[Prompt]:
    prompts = []
    for number, (job, source) in enumerate(zip(reward.jobs, reward.sources, strict=True)):
        ids = np.array([*job.ids, 0], np.int32)
        last = np.arange(len(ids)) == len(job.ids)
        prompts.append(Prompt(ids, last, source, max_tokens=job.max_tokens or 1, number=number))
    return prompts


def advantages(rewards: Sequence[float]) -> list[float]:
    values = np.array(rewards, float)
    if values.min() == values.max():  # their mean may be off by a rounding
        return [0.0] * len(values)
    return ((values - values.mean()) / (values.std(ddof=1) + _LEAST_SPREAD)).tolist()


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    rollouts: list[Rollout]
    rewards: list[float]

    def examples(self, sign: int) -> list[Example]:
        given, examples = self.prompt.ids[:-1], []
        for rollout, advantage in zip(self.rollouts, advantages(self.rewards), strict=True):
            ids = np.append(given, rollout.tokens).astype(np.int32)
            trained = np.arange(len(ids)) >= len(given)
            examples.append(Example(ids, trained, self.prompt.source, advantage=sign * advantage))
        return examples


@dataclass(frozen=True)
class Rollouts:
    """Turns a step's prompts into what the step learns from."""

    reward: Reward
    group_size: int

    def __call__(self, loop: Loop, batch: Sequence[Any]) -> tuple[list[Example], Metrics]:
        shares = processes.from_each(self._own_groups(loop, batch))
        groups = [shares[at % len(shares)][at // len(shares)] for at in range(len(batch))]
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        tokens = sum(len(rollout.tokens) for rollout in rollouts)
        metrics = {
            "train/reward": fmean(value for group in groups for value in group.rewards),
            EQUAL: fmean(len(set(group.rewards)) == 1 for group in groups),
            "train/reply_tokens": tokens / len(rollouts),
            "train/cut_off": fmean(x.tokens[-1] not in self.reward.ends for x in rollouts),
            "train/entropy": sum(rollout.entropy for rollout in rollouts) / tokens,
        }
        self._check_something_differs(loop, groups, metrics)
        return [x for group in groups for x in group.examples(self.reward.sign)], metrics

    def _own_groups(self, loop: Loop, prompts: Sequence[Prompt]) -> list[Group]:
        learner, progress, size = loop.learner, loop.progress, self.group_size
        random = np.random.default_rng([progress.seed, progress.step])
        lots = random.random((len(prompts), size, max(x.max_tokens for x in prompts)))
        mine = processes.own_share(range(len(prompts)))
        own = [prompts[at] for at in mine]
        sampler = Sampler(learner.objective, self.reward.ends, learner.micro_tokens)
        sampled = list(zip(own, sampler.sample(own, lots[mine], learner.hardware), strict=True))
        rewards = self.reward.of(
            [(x.number, self.reward.read(one.tokens)) for x, group in sampled for one in group]
        )
        return [Group(*x, rewards[at * size : (at + 1) * size]) for at, x in enumerate(sampled)]

    def _check_something_differs(self, loop: Loop, groups: list[Group], metrics: Metrics) -> None:
        progress, first = loop.progress, groups[0]
        seen = progress.examples + len(groups)
        is_due = seen >= _PATIENCE or progress.step + 1 == loop.steps
        if not is_due or min([metrics[EQUAL], *progress.series(EQUAL)]) < 1:
            return
        if metrics["train/cut_off"] > 0.5:
            advice = "Most replies were cut off: raise gguf_eval.max_reply_tokens, give"
        else:
            advice = "Give"
        reply = self.reward.read(first.rollouts[0].tokens).text
        raise TrainingError(
            f"In each of {counted(seen, 'group')}, all {self.group_size} replies got the same "
            f"{self.reward.name}, so nothing can be learnt. To {first.prompt.source}, "
            f"{reply[:80]!r} got {first.rewards[0]:g}. {advice} partial credit, raise "
            "objective.group_size, or first fine-tune on some answers."
        )
