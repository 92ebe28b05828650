"""What can be asked of a model, and what it answers. The parent process may import this."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from cogexp.sequences import common_length

# A group's last replies are decoded in thin batches, so a prefix must save more than that costs.
_TOKENS_WORTH_A_GROUP = 768


@dataclass(frozen=True)
class Job:
    """Tokens to score, a prompt to reply to, or both in one pass.

    With both, the tokens after the prompt serve as a guess at the reply. For as long as the model
    picks them anyway, its reply costs nothing more.
    """

    ids: Sequence[int]
    scored: Sequence[int] = ()  # ascending positions, from 1, whose tokens are to be predicted
    prompt_length: int | None = None  # None asks for no reply
    max_tokens: int | None = None  # None: as the Sampling says
    grammar: str | None = None
    is_over: Callable[[str, int], bool] | None = None  # given the reply's text and token count

    @property
    def given(self) -> int:
        """How many of `ids` the model must read."""
        return max(self.scored[-1] if self.scored else 0, self.prompt_length or 0)

    @property
    def silent(self) -> int:
        """How many tokens come before the first whose logits are needed."""
        first = self.scored[0] if self.scored else self.given
        return min(first, self.prompt_length or first) - 1


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)  # without the end token
    text: str = ""  # special tokens are spelt out
    # "end": at an end token; "length": at a limit; "stopped": by Job.is_over;
    # "invalid": the logits were not numbers
    stop: str = ""
    end_token: int | None = None


def prefix_groups(jobs: Sequence[Job]) -> Iterator[tuple[int, list[int]]]:
    """Groups of jobs, by index, each with the length of a prefix that need be read only once."""
    starts = [list(job.ids[: job.silent]) for job in jobs]
    waiting = [list(range(len(jobs)))] if jobs else []
    while waiting:
        group = waiting.pop()
        shared = _shared_by(starts, group)
        branches: dict[tuple[int, ...], list[int]] = {}
        for index in group:
            branches.setdefault(tuple(starts[index][shared : shared + 1]), []).append(index)
        rest = []
        for branch in branches.values():
            if (_shared_by(starts, branch) - shared) * (len(branch) - 1) > _TOKENS_WORTH_A_GROUP:
                waiting.append(branch)
            else:
                rest += branch
        if rest:
            yield _shared_by(starts, rest), sorted(rest)


def _shared_by(starts: list[list[int]], group: list[int]) -> int:
    members = [starts[index] for index in group]
    return common_length(min(members), max(members))
