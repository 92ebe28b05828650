import json
import sys

import pytest

from cogexp.core.config.data import DataConfig
from cogexp.core.config.shipping import ScoringConfig
from cogexp.core.errors import DataError
from cogexp.core.store import Store
from cogexp.data.prepare import Needs, prepare
from cogexp.evaluate.reward import ScorerReward, needs_answers, rewarding
from tests.evaluate.test_judge import server  # noqa: F401
from tests.tiny import tiny_tokenizer

LABELLED = [{"prompt": f"Note {n}", "label": ["farm", "attack"][n % 2]} for n in range(8)]
PROMPTS = [{"prompt": row["prompt"]} for row in LABELLED]


def length(reply, expected, record):
    return len(reply)


length.higher_is_better = False


@pytest.fixture
def rewards(tmp_path):
    """Gives the reward, and its values for replies to the first row."""

    def of(name, rows, replies, **keys):
        (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        cfg, store = rewarding(name, ScoringConfig(**keys)), Store(tmp_path / "store")
        needs = Needs(rewarded=not needs_answers(name, cfg))
        data = prepare(DataConfig(str(path), eval_fraction=0), tiny_tokenizer(), store, None, needs)
        reward = ScorerReward(name, data.train, data.tokenizer, cfg, store, 1000)
        written = [data.tokenizer.encode(f"{reply}<|im_end|>") for reply in replies]
        return reward, reward.of([(0, reward.read(tokens)) for tokens in written])

    return of


@pytest.mark.parametrize(
    ("name", "values"), [("label_accuracy", [1, 0, 0]), ("label_valid", [1, 1, 0])]
)
def test_any_metric_of_a_scorer_can_be_the_reward(rewards, name, values):
    reward, given = rewards(name, LABELLED, ["farm", "attack", "flee"])
    assert (given, reward.sign) == (values, 1)


def test_a_cost_keeps_its_values_and_labels_do_not_limit_its_replies(rewards):
    reward, given = rewards(f"{__name__}.length", LABELLED, ["a", " a b "])
    assert (given, reward.sign, reward.jobs[0].max_tokens) == ([1, 3], -1, 256)


def test_a_judge_with_a_rubric_needs_no_answers(rewards, server):  # noqa: F811
    judged = [
        rewards("judge_score", PROMPTS, ["5", "2"], judge=server.url, rubric=rubric)
        for rubric in ("Is it kind?", "Is it short?")
    ]
    assert judged[0][1] == [1, 0.25] and judged[0][0].key != judged[1][0].key


def test_a_metric_that_suits_no_row_is_refused(rewards):
    with pytest.raises(DataError, match="line 1: tool_accuracy does not apply"):
        rewards("tool_accuracy", LABELLED, [])


def test_an_edit_beside_a_partial_is_another_reward(rewards, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    code = "from functools import partial\ndef f(r, e, x, n): return n\nscore = partial(f, n={})\n"
    keys = []
    for n in (1, 22):
        (tmp_path / "partly.py").write_text(code.format(n))
        monkeypatch.delitem(sys.modules, "partly", raising=False)
        reward, values = rewards("partly.score", PROMPTS, ["a"])
        assert list(values) == [n]
        keys.append(reward.key)
    assert keys[0] != keys[1]
