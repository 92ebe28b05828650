import math

import pytest
import torch

from cogexp.core.config.training import EarlyStoppingConfig, OptimizerConfig, SamplesConfig
from cogexp.core.loggers import Logger
from cogexp.models.memory import MemoryLanguageModel
from cogexp.training.callbacks.cognitive import CognitiveStateCallback
from cogexp.training.callbacks.recording import EarlyStopping, EpochLoss, HeldOutLoss
from cogexp.training.callbacks.samples import Samples
from cogexp.training.setup import summarize
from tests.tiny import tiny_tokenizer
from tests.training.helpers import (
    VOCABULARY,
    AtStep,
    make_loop,
    random_examples,
    random_model,
    reference_loss,
    same_weights,
)

EXAMPLES = random_examples(0, count=8, longest=40)
HELD_OUT = random_examples(1, count=5, shared=True, longest=40)
TOKENIZER = tiny_tokenizer()


def test_held_out_loss_is_that_of_transformers_before_during_and_after(tmp_path):
    model = random_model("gpt2")
    before = reference_loss(model, HELD_OUT).item()
    loop = make_loop(model, EXAMPLES, tmp_path, steps=5, callbacks=[HeldOutLoss(HELD_OUT, 2)])
    loop.run()
    lines = {line["step"]: line for line in loop.progress.history if "eval/loss" in line}
    assert list(lines) == [0, 2, 4, 5]
    assert lines[0]["eval/loss"] == pytest.approx(before, rel=1e-5)
    after = reference_loss(model.eval(), HELD_OUT).item()
    assert lines[5]["eval/perplexity"] == pytest.approx(math.exp(after), rel=1e-4)


def test_early_stopping_ends_on_the_best_weights(tmp_path):
    # Random tokens can only be learnt by heart, so the held-out loss soon turns upwards.
    callbacks = [HeldOutLoss(HELD_OUT, 1), EarlyStopping(EarlyStoppingConfig(patience=3))]
    fast = OptimizerConfig(lr=0.02, schedule="constant", warmup_steps=0)
    loop = make_loop(random_model(), EXAMPLES, tmp_path, 100, callbacks, optimizer=fast)
    loop.run()
    losses = loop.progress.series("eval/loss")[1:]
    assert losses.index(min(losses)) == len(losses) - 4
    assert reference_loss(loop.learner.model, HELD_OUT).item() == pytest.approx(min(losses))
    assert summarize(loop.progress, loop.learner.hardware, 0).eval_loss == min(losses)


class AlwaysWriting(MemoryLanguageModel):
    """Its state changes in evaluation too."""

    def forward(self, input_ids, attention_mask=None):
        self.memory.values = self.memory.values + 0.1
        return super().forward(input_ids, attention_mask)


@pytest.mark.parametrize(
    "build",
    [
        lambda: random_model("gpt2", vocab_size=len(TOKENIZER)),
        lambda: AlwaysWriting(len(TOKENIZER), width=16, dropout=0.1),
    ],
)
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3}],
)
def test_watching_changes_nothing_and_replies_stay_text(tmp_path, build, options):
    cfg = SamplesConfig(["<script>alert(1)</script>"], every=2, max_new_tokens=4, **options)
    watchers = [HeldOutLoss(HELD_OUT, 1), Samples(cfg, TOKENIZER, True, tmp_path, Logger())]
    models = []
    for callbacks in ([], watchers):
        torch.manual_seed(0)
        models.append(build())
        make_loop(models[-1], EXAMPLES, tmp_path, steps=3, callbacks=callbacks).run()
    assert same_weights(*models)
    assert sorted(path.name for path in tmp_path.glob("*.html")) == ["step-2.html", "step-3.html"]
    page = (tmp_path / "step-3.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_a_sample_is_the_models_own_reply(tmp_path):
    model = random_model(vocab_size=len(TOKENIZER))
    cfg = SamplesConfig(["the answer"], max_new_tokens=1)
    samples = Samples(cfg, TOKENIZER, False, tmp_path, Logger())
    ids = TOKENIZER("the answer").input_ids
    likeliest = model(torch.tensor([ids])).logits[0, -1].argmax()
    assert samples._reply(model, ids, model.device) == TOKENIZER.decode(likeliest)


def test_epoch_loss(tmp_path):
    loop = make_loop(random_model(), EXAMPLES, tmp_path, steps=5, callbacks=[EpochLoss()])
    loop.run()
    losses = loop.progress.series("train/loss")
    expected = [sum(losses[:3]) / 3, sum(losses[3:]) / 2]
    assert loop.progress.series("train/epoch_loss") == pytest.approx(expected)


def test_cognitive_state_figures_worked_out_by_hand(tmp_path, capsys):
    def set_usage(*values):
        return lambda loop: setattr(loop.learner.model.memory, "usage", torch.tensor(values))

    callbacks = [
        AtStep(2, set_usage(3.0, 4.0)),
        AtStep(4, set_usage(3.0, math.nan)),
        CognitiveStateCallback(log_every=2),
    ]
    model = MemoryLanguageModel(VOCABULARY, width=16, slots=2)
    loop = make_loop(model, EXAMPLES, tmp_path, steps=4, callbacks=callbacks)
    loop.run()
    assert loop.progress.series("cognitive/memory/usage/norm") == [5, 3]
    assert loop.progress.series("cognitive/memory/usage/change") == [5, 4]
    assert loop.progress.series("cognitive/memory/usage/non_finite") == [0, 1]
    assert all(change > 0 for change in loop.progress.series("cognitive/memory/values/change"))
    assert "at step 4, 1 values of memory/usage are not finite" in capsys.readouterr().err


def test_a_model_with_state_meets_its_examples_one_by_one_whatever_the_budget(tmp_path):
    models = []
    for micro_tokens in (1, 10_000):
        torch.manual_seed(0)
        models.append(MemoryLanguageModel(VOCABULARY, width=16))
        make_loop(models[-1], EXAMPLES, tmp_path, steps=2, micro_tokens=micro_tokens).run()
    assert same_weights(*models)
