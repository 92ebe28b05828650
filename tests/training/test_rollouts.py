from dataclasses import replace

import numpy as np
import pytest
import torch

from cogexp.core.config.training import ModelConfig, OptimizerConfig
from cogexp.core.errors import TrainingError
from cogexp.models.compute.device import Hardware
from cogexp.models.lora import add_adapter
from cogexp.models.parts import trainable
from cogexp.runtime.llama.jobs import Job, Reply
from cogexp.training.fast.objective import PackedObjective
from cogexp.training.losses import GRPO
from cogexp.training.objective import Objective
from cogexp.training.rollouts import Group, Rollouts, prompts_of
from cogexp.training.sampling import Rollout, Sampler
from tests.tiny import tiny_tokenizer
from tests.training.helpers import CPU, FAMILIES, VOCABULARY, make_loop, random_model

ENDS = set(range(2, 8))
FP32 = Hardware(CPU, "fp32")


class Even:
    """Rewards the share of even tokens. The first two prompts start alike."""

    name, key, sign, ends = "even", "key", 1, ENDS

    def __init__(self, prompts=None, limit=40):
        prompts = prompts or [[9, 8, 30, 31, 12], [9, 8, 30, 40], [50], list(range(10, 25))]
        self.jobs = [Job(ids, max_tokens=limit - at) for at, ids in enumerate(prompts)]
        self.sources = [f"rows.txt, line {at + 1}" for at in range(len(prompts))]

    def read(self, tokens):
        return Reply(tokens, str(tokens))

    def of(self, replies):
        return [float(np.mean([x % 2 == 0 for x in reply.tokens])) for _, reply in replies]


def sampled(objective, prompts, size=5, hardware=FP32, budget=1000):
    lots = np.random.default_rng(0).random((len(prompts), size, 40))
    lots[:, 1, :6] = lots[:, 0, :6]  # these two fork late
    return lots, Sampler(objective, ENDS, budget).sample(prompts, lots, hardware)


@torch.no_grad()
def assert_drawn_from(model, prompts, lots, groups, slack):
    """Each token is where its lot falls in transformers' own distribution, given all before it."""
    for prompt, own, group in zip(prompts, lots, groups, strict=True):
        for lot, rollout in zip(own, group, strict=True):
            tokens, start = torch.tensor(rollout.tokens), len(prompt.ids) - 1
            ids = torch.cat([torch.tensor(prompt.ids[:-1]), tokens])
            probs = model(ids[None]).logits[0, start - 1 : -1].double().softmax(-1)
            top, chance = (x.gather(1, tokens[:, None])[:, 0] for x in (probs.cumsum(-1), probs))
            aim = torch.tensor(1 - lot[: len(tokens)])
            assert ((top - chance - slack <= aim) & (aim <= top + slack)).all()
            entropy = torch.special.entr(probs).sum().item()
            assert rollout.entropy == pytest.approx(entropy, rel=slack)
            assert ENDS.isdisjoint(rollout.tokens[:-1])
            assert rollout.tokens[-1] in ENDS or len(tokens) == prompt.max_tokens


@pytest.mark.parametrize("kind", [Objective, PackedObjective])
@pytest.mark.parametrize("family", FAMILIES)
def test_replies_are_drawn_from_the_models_own_distribution(family, kind):
    model, prompts = random_model(family), prompts_of(Even())
    lots, groups = sampled(kind(model, CPU), prompts)
    assert_drawn_from(model, prompts, lots, groups, 1e-4)


def test_an_adapter_in_bf16_samples_too_and_keeps_its_weights():
    model = add_adapter(random_model(head_dim=32), ModelConfig(name="random", lora_rank=4))
    for weight in trainable(model).values():
        weight.data.normal_(std=0.1)
    before, prompts = trainable(model), prompts_of(Even())
    lots, groups = sampled(PackedObjective(model, CPU), prompts, hardware=Hardware(CPU, "bf16"))
    assert_drawn_from(model, prompts, lots, groups, 0.05)
    assert all(x is before[name] for name, x in trainable(model).items()) and before


def test_a_small_budget_and_a_growing_cache_change_no_reply(monkeypatch):
    objective, prompts = PackedObjective(random_model(), CPU), prompts_of(Even())
    _, whole = sampled(objective, prompts)
    monkeypatch.setattr("cogexp.training.fast.decoding._GROWTH", 1)
    _, parts = sampled(objective, prompts, budget=30)
    assert [[x.tokens for x in group] for group in parts] == [
        [x.tokens for x in group] for group in whole
    ]


@pytest.mark.parametrize("fast", [False, True])
def test_grpo_has_the_loss_and_gradients_of_trl_on_its_rollouts(fast, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    tokenizer, size, seen = tiny_tokenizer(), 4, {}
    rewards = [0.0, 1.0, 0.25, 1.0, 0.5, 0.5, 0.5, 0.5, -3.0, 2.0, 7.0, 7.0]
    rows = [
        {"prompt": x} for x in ("what is the capital", "what is", "The answer") for _ in range(4)
    ]

    def model():
        made = random_model(vocab_size=len(tokenizer), tie_word_embeddings=False)
        made.lm_head.weight.data[tokenizer.eos_token_id] *= 8  # so that lengths differ
        return made

    def reward(completion_ids, **_):
        seen["replies"] = completion_ids
        return rewards

    settings = {"num_generations": size, "max_completion_length": 12, "report_to": "none"}
    settings |= {"per_device_train_batch_size": len(rows), "use_cpu": True, "bf16": False}
    trainer = trl.GRPOTrainer(
        model(),
        reward,
        trl.GRPOConfig(tmp_path, **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    theirs = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(rows))
    theirs.backward()
    assert len(set(map(len, seen["replies"]))) > 2

    prompts = prompts_of(Even([tokenizer.encode(row["prompt"]) for row in rows[::size]]))
    examples = []
    for at, prompt in enumerate(prompts):
        own = slice(at * size, (at + 1) * size)
        examples += Group(prompt, list(map(Rollout, seen["replies"][own])), rewards[own]).examples(
            1
        )
    plain = OptimizerConfig("torch.optim.SGD", 1.0, 0.0, "constant", warmup_steps=0)
    options = {"optimizer": plain, "fast": fast, "max_grad_norm": 0, "micro_tokens": 30}
    learner = make_loop(model(), examples, tmp_path, **options).learner
    learner.loss, passed = GRPO, []
    learner.objective.register_forward_pre_hook(lambda _, given: passed.extend(given[0]))
    assert learner.learn(examples)["train/loss"] == pytest.approx(theirs.item(), rel=1e-4)
    steps = zip(model().parameters(), learner.model.parameters(), strict=True)
    torch.testing.assert_close(
        [before - after for before, after in steps],
        [weight.grad for weight in trainer.model.parameters()],
        atol=2e-5,
        rtol=1e-3,
    )
    assert {x.source for x in passed} == {"rows.txt, line 1", "rows.txt, line 3"}


def trained(reward, folder, steps, **options):
    loop = make_loop(random_model(), prompts_of(reward), folder, steps, **options)
    loop.learner.loss, loop.source = GRPO, Rollouts(reward, 8)
    loop.run()
    return loop.progress


@pytest.mark.parametrize("sign", [1, -1])
def test_a_reward_rises_and_a_cost_falls(sign, tmp_path):
    reward = Even(limit=8)
    reward.sign = sign
    optimizer = OptimizerConfig(lr=2e-2, schedule="constant", warmup_steps=0)
    rewards = trained(reward, tmp_path, 25, optimizer=optimizer).series("train/reward")
    assert sign * (np.mean(rewards[-3:]) - np.mean(rewards[:3])) > 0.25


def test_the_figures_of_a_step(tmp_path):
    reward, seen = Even(limit=12), []

    def alternating(replies):
        seen.extend(replies)
        return [at % 2 * (number > 0) for at, (number, _) in enumerate(replies)]

    reward.of = alternating
    (line,) = trained(reward, tmp_path, 1, global_batch_size=4).history
    assert (line["train/reward"], line["train/equal_groups"]) == (0.375, 0.25)
    assert line["train/reply_tokens"] == np.mean([len(x.tokens) for _, x in seen])
    assert line["train/cut_off"] == np.mean([x.tokens[-1] not in ENDS for _, x in seen])
    assert 0 < line["train/entropy"] < np.log(VOCABULARY)


@pytest.mark.parametrize(("steps", "groups"), [(3, 12), (1000, 128)])
def test_where_no_group_ever_differs_the_run_stops(steps, groups, tmp_path):
    reward = Even(limit=4)
    reward.of = lambda replies: [0.1 * number for number, _ in replies]
    with pytest.raises(TrainingError, match=f"each of {groups} groups.*same even.*cut off"):
        trained(reward, tmp_path, steps, global_batch_size=4)


def test_logits_that_are_no_numbers_stop_the_sampling():
    model, (prompt, *_) = random_model(), prompts_of(Even())
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(TrainingError, match="logits are not finite"):
        sampled(PackedObjective(model, CPU), [replace(prompt, max_tokens=3)])
