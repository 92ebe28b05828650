from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from cogexp.core.errors import LlamaError
from cogexp.runtime.llama.child import run_in_child
from cogexp.runtime.llama.jobs import Job, Runtime, Sampling, prefix_groups
from tests.runtime import in_child

PREFIX = list(range(20, 60))


def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0].detach().numpy()


def assert_greedy(model, prompt, reply):
    """Each token is the likeliest under transformers too, but for rounding."""
    tokens = reply.tokens + ([] if reply.end_token is None else [reply.end_token])
    rows = logits_of(model, prompt + tokens)[len(prompt) - 1 : -1]
    assert len(reply.tokens) == 12 or reply.stop == "end"
    assert (rows.max(axis=1) - rows[range(len(tokens)), tokens]).max() < 0.05


def mixed_jobs(model):
    """Scoring alone, replying alone, and both with a guess that is right for 0 to 8 tokens."""
    random, jobs = np.random.default_rng(0), []
    for number in range(24):
        ids = PREFIX + random.integers(10, 400, 1 + number * 2).tolist()
        length = len(ids)
        for _ in range(number % 9):
            ids.append(int(logits_of(model, ids)[-1].argmax()))
        ids += random.integers(10, 400, 3).tolist()
        scored = () if number % 4 == 1 else [len(PREFIX), *range(length, len(ids))]
        jobs.append(Job(ids, scored, None if number % 4 == 2 else length))
    return jobs


@pytest.mark.parametrize(
    ("runtime", "can_rewind"),
    [
        (Runtime(context=2048, sequences=32), True),
        (Runtime(context=256, sequences=5, batch=32), True),  # jobs must wait for room
        (Runtime(context=256, sequences=1), True),
        (Runtime(context=1024, sequences=8), False),
    ],
)
def test_jobs_side_by_side_give_what_each_gives_alone_in_transformers(lively, runtime, can_rewind):
    model, path = lively
    jobs = mixed_jobs(model)
    replies, rows, _ = run_in_child(in_child.run, path, jobs, runtime, can_rewind=can_rewind)
    assert set(rows) == {(index, at) for index, job in enumerate(jobs) for at in job.scored}
    for index, (job, reply) in enumerate(zip(jobs, replies, strict=True)):
        expected = logits_of(model, job.ids)
        for at in job.scored:
            np.testing.assert_allclose(rows[index, at], expected[at - 1], atol=0.05)
        if job.prompt_length:
            assert_greedy(model, job.ids[: job.prompt_length], reply)
        else:
            assert reply.tokens == []


def test_a_prefix_is_read_once_and_a_right_guess_costs_nothing(lively):
    prompts = [[*PREFIX, token] for token in (100, 101, 102)]
    asking = [Job(prompt, prompt_length=len(prompt)) for prompt in prompts]
    runtime = Runtime(sequences=4)
    replies, _, decoded = run_in_child(in_child.run, lively[1], asking, runtime)
    assert decoded <= len(PREFIX) + 3 * 12
    # Each reply's last token, or else the end token, is picked but never read.
    picked = [x.tokens + ([] if x.end_token is None else [x.end_token]) for x in replies]
    both = [
        Job(prompt + tokens, range(41, 41 + len(tokens)), 41)
        for prompt, tokens in zip(prompts, picked, strict=True)
    ]
    again, rows, decoded_again = run_in_child(in_child.run, lively[1], both, runtime)
    assert (len(rows), decoded_again) == (sum(map(len, picked)), decoded)
    assert again == [replace(x, probability=pytest.approx(x.probability, 0.1, 0)) for x in replies]


def test_long_prefixes_get_groups_of_their_own(lively):
    model, path = lively
    stems = [PREFIX + [token] * 300 for token in (70, 71)]
    prompts = [[*stem, last, 5] for last in range(100, 104) for stem in stems] + [[*PREFIX, 9, 9]]
    jobs = [Job(prompt, prompt_length=len(prompt)) for prompt in prompts]
    assert sorted(prefix_groups(jobs)) == [(41, [8]), (340, [0, 2, 4, 6]), (340, [1, 3, 5, 7])]
    replies, _, decoded = run_in_child(in_child.run, path, jobs, Runtime(context=512, sequences=4))
    assert decoded <= 40 + 2 * 300 + 9 * 13
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, prompt, reply)


def test_each_way_in_which_a_reply_stops(lively):
    long = [7, 8] * 125
    jobs = [
        Job(PREFIX, prompt_length=40, max_tokens=5),
        Job(PREFIX, prompt_length=40, is_over=in_child.three_tokens),
        Job(PREFIX, prompt_length=40, grammar='root ::= "é世"'),
        Job(long, prompt_length=250),
    ]
    replies, _, _ = run_in_child(in_child.run, lively[1], jobs, Runtime(context=256, sequences=2))
    assert [reply.stop for reply in replies] == ["length", "stopped", "end", "length"]
    assert [len(replies[at].tokens) for at in (0, 1, 3)] == [5, 3, 7]
    assert replies[2].text == "é世"


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (Job([5] * 300, prompt_length=300), "cannot read 300 tokens in a context of 256"),
        (Job([5], prompt_length=1, grammar="root ::= missing"), "refuses the grammar"),
    ],
)
def test_an_impossible_job_is_refused(lively, job, message):
    with pytest.raises(LlamaError, match=message):
        run_in_child(in_child.run, lively[1], [job], Runtime(context=256))


def test_sampling_draws_from_the_distributions_worked_out_by_hand(lively):
    cases = {
        Sampling(): [0, 1, 0, 0],
        Sampling(temperature=1): [0.1, 0.4, 0.2, 0.3],
        Sampling(temperature=0.5): np.array([1, 16, 4, 9]) / 30,
        Sampling(temperature=1, top_k=2): np.array([0, 4, 0, 3]) / 7,
        Sampling(temperature=1, top_p=0.8): np.array([0, 4, 2, 3]) / 9,
    }
    logits = np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32))
    samplings = [*cases, Sampling(temperature=1), Sampling(temperature=1, seed=1)]
    draws = run_in_child(in_child.draw, lively[1], logits, samplings, 3000)
    for tokens, expected in zip(draws, cases.values(), strict=False):
        counts = Counter(tokens)
        assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert draws[1] == draws[-2] != draws[-1]
